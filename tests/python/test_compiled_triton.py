"""The backend of `torch.compile` whose kernels Inductor writes in Triton, and how one is chosen."""

import re

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

from alias_programs import Program
from support import SPECIALS, assert_same_bits, counting, import_triton, on_cpu, on_npu, output_of

import_triton()

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

VARIABLE = "TORCHINDUCTOR_NPU_BACKEND"
FAILED = "CHECK ACCURACY FAILED!"


def with_triton(function, dynamic=False, **options):
    options["npu_backend"] = "default"
    return torch.compile(function, fullgraph=True, dynamic=dynamic, options=options)


def kernels_in(code):
    return re.findall(r"^(\w+) = async_compile\.triton\(", code, re.MULTILINE)


def native_ops_in(code):
    return set(re.findall(r"torch\.ops\.(?:aten|prims)\.(\w+)", code))


def uses_triton(**options):
    torch.compiler.reset()
    x = torch.ones(3, device="npu")
    result, (code,) = run_and_get_code(torch.compile(lambda x: x * 3, options=options), x)
    assert result.tolist() == [3, 3, 3]
    return bool(kernels_in(code))


def test_an_option_beats_the_config_which_beats_the_variable(monkeypatch):
    monkeypatch.setenv(VARIABLE, " Default ")
    assert uses_triton()
    with config.patch(npu_backend="cairn"):
        assert not uses_triton()
        assert uses_triton(npu_backend="default")
    assert not uses_triton(npu_backend="mlir")
    assert not uses_triton(npu_backend="dvm")


def test_a_bad_choice_is_named(monkeypatch):
    with pytest.raises(RuntimeError, match=r"npu_backend should be one of default, cairn.*'fast'"):
        uses_triton(npu_backend="fast")
    monkeypatch.setenv(VARIABLE, "triton")
    with pytest.raises(RuntimeError, match=f"{VARIABLE} should be one of"):
        uses_triton()


def test_with_no_c_compiler_the_other_backend_stands_in(monkeypatch):
    monkeypatch.setenv("CAIRN_CC", "none")
    with pytest.warns(UserWarning, match="needs a C compiler; using 'cairn'"):
        assert not uses_triton(npu_backend="default")


REPORT = """
    from torch._inductor.utils import run_and_get_code

    compiled, x = torch.compile(lambda x: x * 2 + 1), torch.ones(10_000_000, device="npu")
    result, (code,) = run_and_get_code(compiled, x)
    assert result[-1].item() == 3
    print("triton" if "async_compile.triton" in code else "cairn")
"""


def test_torch_npu_starts_with_triton_until_there_is_a_budget(tmp_path):
    start = """
    import os, pathlib, torch, torch._inductor.compile_fx, triton
    import torch_npu, torch_cairn
    """
    budget = """
    torch.npu.placement.configure("24M", spill_dir=os.environ["SPILL"])
    print(compiled(x)[-1].item())
    tasks = pathlib.Path("/proc/self/task").glob("*/children")
    print(sum(len(children.read_text().split()) for children in tasks), "children")
    """
    output = output_of(start + REPORT + budget, SPILL=str(tmp_path), **{VARIABLE: ""})
    assert output.splitlines() == ["triton", "3.0", "0 children"]


@pytest.mark.parametrize(
    "start",
    [
        "import torch, torch_cairn, torch_npu",
        "import sys; sys.modules['triton'] = None; import torch, torch_npu",
    ],
    ids=["torch_cairn first", "no triton"],
)
def test_other_programs_start_with_cairn(start):
    assert output_of(f"\n    {start}{REPORT}", **{VARIABLE: ""}) == "cairn\n"


@pytest.mark.parametrize(("first", "then"), [("default", "cairn"), ("cairn", "default")])
def test_the_backward_graph_keeps_the_forward_graphs_backend(monkeypatch, first, then):
    x = torch.ones(3, device="npu", requires_grad=True)
    monkeypatch.setenv(VARIABLE, first)
    result = torch.compile(lambda x: x * x * 7)(x)
    monkeypatch.setenv(VARIABLE, then)
    codes = []
    monkeypatch.setattr("torch._inductor.graph.GraphLowering.save_output_code", codes.append)
    result.sum().backward()
    assert x.grad.tolist() == [14, 14, 14]
    assert [bool(kernels_in(code)) for code in codes] == [first == "default"]


def test_equal_layers_share_their_kernels_and_products_stay_native():
    def layers(x, weight):
        for _ in range(3):
            x = functional.layer_norm(functional.gelu(x @ weight) / 4, [16])
        return x

    arguments, compiled = (torch.randn(5, 16), torch.randn(16, 16)), with_triton(layers)
    result, (code,) = run_and_get_code(compiled, *on_npu(arguments))
    torch.testing.assert_close(result.cpu(), layers(*arguments), rtol=1e-4, atol=1e-4)
    assert (len(kernels_in(code)), code.count("= Region(")) == (1, 1)
    assert native_ops_in(code) == {"mm"}
    placed = on_npu(arguments)
    with counting() as moved:
        compiled(*placed)
    assert moved == {"launches": 6, "compiled_launches": 3, "host_calls": 0, "compilations": 0}


def test_a_wrong_kernel_runs_and_the_checker_names_it(monkeypatch, capfd):
    def function(x):
        return (x.relu() @ x).exp().sum(0)

    x = torch.linspace(-1, 1, 16).view(4, 4)
    planted = {"triton.inject_relu_bug_TESTING_ONLY": "accuracy"}  # relu becomes x + 1
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY", "1")
    result, (code,) = run_and_get_code(with_triton(function, **planted), x.npu())
    torch.testing.assert_close(result.cpu(), ((x + 1) @ x).exp().sum(0))
    wrong, _ = kernels_in(code)
    kernel, region = capfd.readouterr().out.splitlines()
    assert kernel.startswith(f"{FAILED} Kernel: {wrong}, whose result 0 differs")
    assert_same_bits(torch.load(kernel.partition("Its inputs are in ")[2]), [x])
    assert region.startswith(f"{FAILED} Kernel: region_1")


def test_the_checker_adds_each_kernels_graph_and_changes_no_kernel(monkeypatch, capfd):
    def function(x):
        y = torch.cat([x / 4, x.half().sin().float()]).log_softmax(0)
        return y, y.abs().mean(), torch.var_mean(x, 1)

    def code_and_results():
        torch.compiler.reset()
        results, (code,) = run_and_get_code(with_triton(function, dynamic=True), x)
        return code, on_cpu(results)

    x = torch.randn(300, 200, device="npu")
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL", "rtol=1e-3,atol=1e-3")
    plain, expected = code_and_results()
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY", "1")
    checked, actual = code_and_results()
    assert_same_bits(actual, expected)
    assert capfd.readouterr().out == ""
    assert re.findall(r"'''.*?'''", checked, re.S) == re.findall(r"'''.*?'''", plain, re.S)
    assert {"mul", "sin", "var_mean"} <= native_ops_in(checked) - native_ops_in(plain)
    named = " ".join(re.findall(r"check_kernel\('(.*?)'", checked)).split()
    assert set(kernels_in(checked)) <= set(named)


UNARY = """
    abs ceil floor isinf isnan logical_not neg relu round sign signbit trunc
    acos acosh asin asinh atan atanh cos cosh erf erfc exp exp2 expm1 lgamma log log10 log1p log2
    reciprocal rsqrt sigmoid sin sinh sqrt tan tanh
"""
BINARY = """
    add eq ge gt le logical_and logical_or logical_xor lt maximum minimum mul ne sub
    atan2 copysign div
"""


def pointwise(x, y):
    results = {name: getattr(torch, name)(x) for name in UNARY.split()}
    results |= {name: getattr(torch, name)(x, y) for name in BINARY.split()}
    results |= {"clamp": x.clamp(1, 3), "alpha": x.add(y, alpha=2), "where": x.where(y > 1, 2)}
    results |= {"scalars": (x * 3 + 1) * 0.3, "bool": x.bool(), "narrowed": x.bfloat16().double()}
    if x.is_floating_point():
        results |= {f"power {power}": x**power for power in (2, 3, 0.5, -1, 1.7)}
        results |= {"pow": x**y, "base": 2**x, "hypot": x.hypot(y)}
        results |= {"fmod": x.fmod(y), "remainder": x % y, "by a constant": x % 3}
    else:
        results |= {"and": x & y, "or": x | y, "xor": x ^ y, "not": ~x}
    return results


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_pointwise_ops_are_eager_modes(dtype):
    values = torch.tensor([0, 1, 2, 3, 7, 100, -1, -2, -100, 127, -128])
    if dtype.is_floating_point:
        values = torch.cat([values, torch.tensor([*SPECIALS[:5], 0.5, -0.5, 1.5, 2.5, 1e-3, 0.3])])
    x, y = torch.cartesian_prod(values, values).to(dtype).npu().unbind(1)
    actual, (code,) = run_and_get_code(with_triton(pointwise), x, y)
    torch.testing.assert_close(on_cpu(actual), on_cpu(pointwise(x, y)), equal_nan=True)
    assert native_ops_in(code) == set()


def test_numbers_are_rounded_to_16_bits_only_where_eager_mode_rounds_them():
    def function(x, scale):
        filled = torch.full_like(x, 0.1).float() * 2
        return x * scale, x / scale, x + 0.1, x - 2049, filled

    x = torch.tensor([-0.1, 0.5, 2048], dtype=torch.float16)
    scale = torch.tensor(1e5, dtype=torch.float64)
    actual = on_cpu(with_triton(function)(x.npu(), scale))
    torch.testing.assert_close(actual, function(x, scale), rtol=0, atol=0)


def test_a_size_that_changes_is_not_rounded_to_16_bits():
    x = torch.full((70_000,), 0.25, dtype=torch.float16, device="npu")
    total, mean = with_triton(lambda x: (x * len(x), x.sum() / len(x)), dynamic=True)(x)
    assert (total[0].item(), mean.item()) == (17_504, pytest.approx(0.25, rel=1e-3))


def test_any_of_bytes_and_the_inverse_root_are_eager_modes():
    def function(flags, x):
        return flags.any(1) + flags.any(1), x**-0.5

    flags = torch.tensor([[0, 9], [0, 0]], dtype=torch.uint8)
    x = torch.tensor([-0.0, -torch.inf, 4])
    actual = on_cpu(with_triton(function)(flags.npu(), x.npu()))
    torch.testing.assert_close(actual, function(flags, x), equal_nan=True)


def reductions(x, axis):
    results = [x.sum(axis), x.amax(axis), x.amin(axis), x.argmax(axis), x.argmin(axis), x.any(axis)]
    results += [
        *x.max(axis),
        *x.min(axis),
        x.sign().prod(axis),
        x.sum(),
        x.max(),
        (x > 0).sum(axis),
    ]
    return [*results, x.mean(axis), *torch.var_mean(x, axis)] if x.is_floating_point() else results


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((37, 100), 1, torch.float32),
        ((3, 70001), 1, torch.float64),
        ((5000, 130), 0, torch.float32),
        ((5, 300, 7), 1, torch.bfloat16),
        ((40, 1100), 0, torch.int32),
    ],
)
def test_reductions_along_rows_and_across_them(shape, axis, dtype):
    x = torch.randint(-50, 50, shape).to(dtype)
    actual, (code,) = run_and_get_code(with_triton(reductions), x.npu(), axis)
    torch.testing.assert_close(on_cpu(actual), reductions(x, axis))
    assert native_ops_in(code) == set()


def test_sizes_may_change_under_the_same_kernels():
    def function(x, bias):
        y = functional.pad((x.transpose(0, 1) + bias).flip(0), (1, 0)) * x.shape[0]
        sums = x[..., 1:].cumsum(-1).sin()  # the strides have the greater of 1 and a size
        return y.softmax(-1), y.sum((0, 1)), torch.cat([y, y + 1], 1)[:, 1::2].sin(), sums

    compiled = with_triton(function, dynamic=True)
    compiled(torch.randn(3, 4, 5, device="npu"), torch.randn(5, device="npu"))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in ((2, 3, 7), (9, 70, 41), (3, 2, 1101)):
            arguments = torch.randn(shape), torch.randn(shape[-1])
            actual = on_cpu(compiled(*on_npu(arguments)))
            torch.testing.assert_close(actual, function(*arguments), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("shape", [(70, 130), (3, 5000), (5000, 3)])
def test_a_transposed_operand_is_read_in_tiles(shape):
    x, y = torch.randn(shape), torch.randn(shape[::-1])
    actual, (code,) = run_and_get_code(with_triton(lambda x, y: x + y.t()), x.npu(), y.npu())
    assert_same_bits(actual, x + y.t())
    assert "YBLOCK" in code


@pytest.mark.parametrize("seed", range(24, 34))
def test_random_programs_of_views_copies_and_writes(monkeypatch, seed):
    monkeypatch.setenv(VARIABLE, "default")
    Program(seed).check()


def test_sizes_and_indices_are_rounded_and_wrapped_like_other_values():
    def function(x):
        at = torch.arange(len(x), device=x.device)
        narrowed = [at.to(dtype) for dtype in (torch.bfloat16, torch.int8, torch.bool)]
        narrowed.append(torch.full_like(x, len(x), dtype=torch.bfloat16))
        return [value.float() + x for value in narrowed]

    x = torch.zeros(1001)
    assert_same_bits(with_triton(function, dynamic=True)(x.npu()), function(x))


def test_interpolation_becomes_kernels():
    def function(x):
        return functional.interpolate(x, scale_factor=1.5, mode="bilinear")

    x = torch.randn(2, 3, 8, 10)
    actual, (code,) = run_and_get_code(with_triton(function), x.npu())
    torch.testing.assert_close(actual.cpu(), function(x))
    assert native_ops_in(code) == set()


def test_results_do_not_depend_on_the_number_of_threads():
    source = """
        import torch, torch_npu
        torch.manual_seed(0)
        x = torch.randn(3000, 300, device="npu")
        print([y.tolist() for y in torch.compile(lambda x: (x.sum(), x.sum(0)))(x)])
    """
    settings = {VARIABLE: "default", "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"}
    outputs = {output_of(source, CAIRN_NUM_THREADS=count, **settings) for count in ("1", "5")}
    assert len(outputs) == 1
