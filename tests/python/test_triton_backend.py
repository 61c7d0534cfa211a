"""Triton's runtime on npu: choosing the driver, options, arguments, streams and autotuning."""

import collections

import pytest
import torch

from support import counting, import_triton, output_of, output_of_file

triton, tl = import_triton()

from triton.compiler import ASTSource  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_DEFAULT_BACKEND": ""}
INCREMENT = """
        @triton.jit
        def increment(x):
            tl.device_assert(tl.load(x) < 5, "too large")
            tl.store(x, tl.load(x) + 1)
"""


@triton.jit
def scale(x, out, factor, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * factor, at < n)


def vectors(n=100):
    return torch.randn(n, device="npu"), torch.zeros(n, device="npu")


def test_importing_triton_loads_no_device_and_a_gpu_keeps_its_kernels():
    """The GPU is a mock: NVIDIA's driver, made to say that it is active."""
    source = """
        import os, sys
        import triton, triton.language as tl
        from triton.runtime.driver import DriverConfig
        backends = triton.backends.backends
        npu, gpu = backends["npu"].driver, backends["nvidia"].driver
        assert not npu.is_active() and not {"torch", "torch_cairn"} & sys.modules.keys()

        gpu.is_active, gpu.__init__ = staticmethod(lambda: True), lambda self: None
        load, loop = tl.load, tl.range.__init__
        import torch_cairn
        assert isinstance(DriverConfig().active, gpu) and not npu.is_active()
        assert not hasattr(tl.math, "tanh") and not hasattr(tl, "extract_slice")
        try:
            import triton.language.extra.cann
        except ModuleNotFoundError:
            print("no dialect")
        assert (tl.load, tl.range.__init__) == (load, loop)

        os.environ["TRITON_DEFAULT_BACKEND"] = "npu"
        assert DriverConfig().active.get_current_target().backend == "npu"
        assert hasattr(tl.math, "tanh") and not torch_cairn.npu.is_initialized()
        os.environ["TRITON_DEFAULT_BACKEND"] = "nvidia"
        assert not npu.is_active()

        triton.__version__ = "3.7.1"
        try:
            npu()
        except RuntimeError as error:
            print(error)
    """
    assert output_of(source, **NO_GPU).splitlines() == [
        "no dialect",
        "Cairn runs the kernels of Triton 3.8, not 3.7.1; install triton~=3.8.0",
    ]


def test_another_release_of_triton_can_still_import_the_backend():
    source = """
        import abc, importlib, sys, triton
        from triton.backends import BaseBackend, DriverBase, _discover_backends
        for name in [name for name in sys.modules if name.startswith("triton_cairn")]:
            del sys.modules[name]
        triton.__version__ = "4.0.0"
        for base in BaseBackend, DriverBase:
            base.added_later = abc.abstractmethod(lambda self: None)
            abc.update_abstractmethods(base)
        print(_discover_backends()["npu"].driver.is_active())
    """
    assert output_of(source, **NO_GPU) == "False\n"


def test_inductor_on_the_cpu_finds_no_triton_device_and_imports_no_cairn():
    source = """
        import sys, torch
        from torch.utils import _triton
        assert _triton.has_triton_package() and not _triton.has_triton()
        assert not _triton.has_triton_cpu_backend() and not _triton.has_triton_tma()
        try:
            _triton.triton_backend()
        except RuntimeError as error:
            print(str(error)[:16], "torch_cairn" in sys.modules)
    """
    assert output_of(source, **NO_GPU) == "0 active drivers False\n"


def test_naming_the_backend_imports_the_device_and_each_device_runs_kernels(tmp_path):
    source = f"""
        import torch, triton, triton.language as tl
        from triton.language.extra.cann import extract_slice
        {INCREMENT}
        driver = triton.runtime.driver.active
        for index in 1, 0:
            driver.set_current_device(index)
            x = torch.full([1], 3 + index, device=driver.get_active_torch_device())
            increment[(1,)](x)
            print(x.device, x.item())
        try:
            increment[(1,)](x + 1)
            torch.npu.synchronize()
        except RuntimeError as error:
            print("too large" in str(error))
    """
    settings = {"TRITON_DEFAULT_BACKEND": "npu", "ASCEND_RT_VISIBLE_DEVICES": "0,1"}
    output = output_of_file(tmp_path, source, TRITON_DEBUG="1", **settings)
    assert output == "npu:1 5\nnpu:0 4\nTrue\n"


def test_code_written_for_cuda_runs_its_kernels_and_so_does_the_interpreter(tmp_path):
    source = f"""
        import torch, triton, triton.language as tl
        from torch_npu.contrib import transfer_to_npu
        {INCREMENT}
        x = torch.ones(1, device="cuda")
        increment[(1,)](x)
        triton.knobs.runtime.interpret = True
        interpreted = triton.jit(increment.fn)
        interpreted[(1,)](x)
        print(type(interpreted).__name__, x.item())
    """
    assert output_of_file(tmp_path, source, **NO_GPU) == "InterpretedFunction 3.0\n"


@pytest.mark.parametrize("compiler", ["none", "/no/such/cc"])
def test_a_missing_c_compiler_is_named_and_the_kernel_runs_once_there_is_one(monkeypatch, compiler):
    @triton.jit
    def put(out, VALUE: tl.constexpr):
        tl.store(out, VALUE)

    out = torch.zeros(1, device="npu")
    with monkeypatch.context() as patch:
        patch.setenv("CAIRN_CC", compiler)
        with pytest.raises(RuntimeError, match="C compiler"):
            put[(1,)](out, len(compiler))
    put[(1,)](out, len(compiler))
    assert out.item() == len(compiler)


def test_an_unsupported_construct_is_named():
    @triton.jit
    def with_assembly(x):
        y = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.float32, True, 1)
        tl.store(x, y)

    with pytest.raises(RuntimeError, match=r"(?i)inline.as"):
        with_assembly.warmup(torch.float32, grid=(1,))

    @triton.jit
    def narrowed(x):
        tl.store(x, tl.load(x).to(tl.float8e4b15))

    with pytest.raises(triton.CompilationError, match="float8e4b15 is not supported"):
        narrowed.warmup(torch.float32, grid=(1,))


def test_gluon_is_refused_by_name():
    from triton.experimental import gluon

    @gluon.jit
    def idle(x):
        pass

    with pytest.raises(NotImplementedError, match="Gluon kernels"):
        idle.warmup(torch.float32, grid=(1,))


def test_tuning_options_are_accepted_and_share_one_compiled_kernel():
    x, out = vectors()
    scale[(2,)](x, out, 2.0, 100, BLOCK=64)
    all_options = [
        {"num_warps": 32, "num_stages": 5, "num_ctas": 2, "maxnreg": 64},
        {"enable_fp_fusion": False, "sanitize_overflow": False, "launch_pdl": True},
        {"waves_per_eu": 2, "matrix_instr_nonkdim": 16, "kpack": 2},
        {"multibuffer": True, "unit_flag": False, "set_workspace_multibuffer": 1},
    ]
    with counting() as moved:
        for factor, options in enumerate(all_options, 3):
            compiled = scale[(2,)](x, out, float(factor), 100, BLOCK=64, **options)
            assert torch.equal(out, x * factor)
            assert compiled.metadata.num_warps == options.get("num_warps", 4)
    assert moved["compilations"] == 0
    with pytest.raises(KeyError, match="num_wraps"):
        scale[(2,)](x, out, 2.0, 100, BLOCK=64, num_wraps=4)


def test_alignment_makes_no_new_kernel_but_a_stride_of_one_does():
    x, out = vectors()
    usual = scale[(2,)](x, out, 2.0, 96, BLOCK=64)
    assert scale[(2,)](x[1:], out[3:], 3.0, 97, BLOCK=64).hash == usual.hash
    assert torch.equal(out[3:], x[1:98] * 3)
    assert scale.warmup(x, out, 2.0, 1, BLOCK=64, grid=(1,)).hash != usual.hash


def test_assertions_and_overflow_checks_run_only_in_debug_mode():
    @triton.jit
    def double(x):
        value = tl.load(x)
        tl.device_assert(value > 0, "must be positive")
        tl.store(x, value * 2)

    def run(value, **options):
        x = torch.tensor([value], dtype=torch.int32, device="npu")
        double[(1,)](x, **options)
        return x.item()

    assert (run(-3), run(2**30), run(3, debug=True)) == (-6, -(2**31), 6)
    with pytest.raises(RuntimeError, match="must be positive"):
        run(-3, debug=True)
    with pytest.raises(RuntimeError, match="int32 overflow"):
        run(2**30, debug=True)
    assert run(2**30, debug=True, sanitize_overflow=False) == -(2**31)


def test_tuples_none_and_every_kind_of_number_are_arguments():
    @triton.jit
    def gather(absent, nested, named, flag, wide: tl.float64, large, bits, out):
        tl.static_assert(absent is None and nested[1][1] is None)
        tl.store(out, tl.load(nested[0] + nested[1][0]) * nested[1][2])
        tl.store(out + 1, tl.load(named.data + named.step))
        tl.store(out + 2, flag)
        tl.store(out + 3, wide)
        tl.store(out + 4, large >> 32)
        tl.store(out + 5, tl.load(bits))

    x, out = torch.arange(8.0, device="npu"), torch.zeros(6, dtype=torch.float64, device="npu")
    named = collections.namedtuple("Named", "step data")(1, x + 10)
    bits = triton.reinterpret(x[1:], tl.int32)
    gather[(1,)](None, (x, (3, None, 0.5)), named, True, 0.1, 2**64 - 1, bits, out)
    assert out.tolist() == [1.5, 11, 1, 0.1, 2**32 - 1, 0x3F800000]


def test_tensor_descriptors_are_made_on_the_host_or_in_the_kernel():
    @triton.jit
    def transpose(rows, described, out, columns):
        target = tl.make_tensor_descriptor(out, [columns, rows], [rows, 1], [8, 8])
        row, column = tl.program_id(0) * 8, tl.program_id(1) * 8
        target.store([column, row], described[0].load([row, column]).T)

    x, out = torch.randn(12, 20, device="npu"), torch.zeros(20, 12, device="npu")
    transpose[(2, 3)](12, (TensorDescriptor.from_tensor(x, [8, 8]),), out, 20)
    assert torch.equal(out, x.T)


def test_each_8_bit_float_is_read_and_written():
    @triton.jit
    def negate(inputs, wides):
        at = tl.arange(0, 256)
        for index in tl.static_range(len(inputs)):
            wide = tl.load(inputs[index] + at).to(tl.float32)
            tl.store(wides + 256 * index + at, wide)
            tl.store(inputs[index] + at, wide * -1)

    names = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"]
    codes = [torch.arange(256).byte().view(getattr(torch, f"float8_{name}")) for name in names]
    placed, wides = tuple(each.npu() for each in codes), torch.zeros(4, 256, device="npu")
    negate[(1,)](placed, wides)
    expected = torch.stack([each.float() for each in codes])
    torch.testing.assert_close(wides.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    written = torch.stack([each.cpu().float() for each in placed])
    assert torch.equal(written[expected.isfinite()], -expected[expected.isfinite()])


def test_a_product_of_any_size_keeps_all_its_bits_whatever_precision_is_allowed():
    @triton.jit
    def multiply(a, b, out, PRECISIONS: tl.constexpr):
        two, four = tl.arange(0, 2), tl.arange(0, 4)
        left, right = tl.load(a + two[None, :]), tl.load(b + two[:, None] * 4 + four)
        for index in tl.static_range(len(PRECISIONS)):
            product = tl.dot(left, right, input_precision=PRECISIONS[index])
            tl.store(out + index * 4 + four[None, :], product)

    precisions = ("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6", "hf32", None)
    a, b, out = torch.rand(1, 2), torch.rand(2, 4), torch.zeros(7, 4, device="npu")
    multiply[(1,)](a.npu(), b.npu(), out, precisions)
    torch.testing.assert_close(out.cpu(), (a @ b).expand(7, 4), rtol=3e-7, atol=0)


def test_a_warmed_up_kernel_is_built_describes_itself_and_can_be_launched():
    compiled = scale.warmup(torch.float32, torch.float32, 2.0, 100, BLOCK=32, grid=(1,))
    assert "tt.func public @scale" in compiled.asm["ttir"]
    x, out = vectors()
    with counting() as moved:
        compiled[(4, 1, 1)](x, out, 3.0, 100, 32)
    assert (moved["launches"], moved["compilations"]) == (1, 0)
    assert torch.equal(out, x * 3)
    assert compiled.asm["c"] == compiled.function.source

    device = triton.runtime.driver.active.utils.get_device_properties(x.device.index)
    registers = compiled.n_regs * device["warpSize"] * 32
    assert device["max_num_regs"] // registers > 0
    assert device["max_shared_mem"] // compiled.metadata.shared > 0
    threads = torch.npu.get_device_properties().multi_processor_count
    counts = [device[name] for name in ("multiprocessor_count", "num_aicore", "num_vectorcore")]
    assert counts == [threads] * 3


def test_a_kernel_compiled_ahead_is_called_by_its_own_signature():
    signature = {"n": "i32", "out": "*fp32", "x": "*fp32", "factor": "fp32"}
    compiled = triton.compile(ASTSource(scale, signature, {"BLOCK": 64}))
    x, out = vectors()
    compiled[(2, 1, 1)](100, out, x, 4.0)
    assert torch.equal(out, x * 4)


def test_launch_hooks_see_each_launch():
    events = []
    hooks = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook

    def note(metadata):
        events.append((metadata.get()["name"], metadata.get()["stream"]))

    stream = torch.npu.Stream()
    for hook in hooks:
        hook.add(note)
    try:
        with torch.npu.stream(stream):
            scale[(2,)](*vectors(), 2.0, 100, BLOCK=64)
    finally:
        for hook in hooks:
            hook.remove(note)
    assert events == [("scale", stream.stream_id)] * 2


def test_a_launch_goes_to_the_current_stream_or_to_the_one_that_it_names():
    """A capture takes its own stream's launches, and lets those of others run."""
    x, _ = vectors()
    current, named, elsewhere = torch.zeros(3, 100, device="npu")
    launch = scale.warmup(x, x, 2.0, 100, BLOCK=64, grid=(1,))[(2, 1, 1)]
    graph, stream, other = torch.npu.NPUGraph(), torch.npu.Stream(), torch.npu.Stream()
    with torch.npu.graph(graph, stream=stream, capture_error_mode="relaxed"):
        scale[(2,)](x, current, 2.0, 100, BLOCK=64)
        launch(x, elsewhere, 4.0, 100, 64, stream=other.stream_id)
        with torch.npu.stream(other):
            launch(x, named, 3.0, 100, 64, stream=stream)
    torch.npu.synchronize()
    assert torch.equal(elsewhere, x * 4)
    assert not current.any()
    assert not named.any()
    graph.replay()
    assert torch.equal(torch.stack([current, named]), torch.stack([x * 2, x * 3]))


def test_autotuning_prunes_and_leaves_the_arguments_as_one_launch_would():
    def prune(configs, arguments, **options):
        return [config for config in configs if config.kwargs["BLOCK"] <= arguments["n"]]

    def briefly(call, quantiles):
        return triton.testing.do_bench(call, warmup=1, rep=2, quantiles=quantiles)

    @triton.autotune(
        [triton.Config({"BLOCK": size, "multibuffer": True}) for size in (16, 64, 1024)],
        key=["n"],
        prune_configs_by={"early_config_prune": prune},
        reset_to_zero=["total"],
        restore_value=["x"],
        do_bench=briefly,
    )
    @triton.jit
    def double_and_add(x, total, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        doubled = tl.load(x + at, at < n, 0) * 2
        tl.store(x + at, doubled, at < n)
        tl.atomic_add(total, tl.sum(doubled))

    x, total = torch.arange(100.0, device="npu"), torch.zeros(1, device="npu")
    double_and_add[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, total, 100)
    assert (x.tolist(), total.item()) == (list(range(0, 200, 2)), 9900)
    assert [config.kwargs["BLOCK"] for config in double_and_add.configs_timings] == [16, 64]
    assert all(0 < low <= mid <= high for mid, low, high in double_and_add.configs_timings.values())
    assert triton.runtime.driver.active.get_benchmarker() is triton.testing.do_bench
