"""What the tests share."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import triton_cairn
from torch_cairn import _C

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]
SPECIALS = [float("nan"), float("inf"), float("-inf"), 0.0, -0.0, 1.0, -1.0, 0.5, 1e-40, 100.0]


def sample(shape, dtype=torch.float32, special=False):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if not dtype.is_floating_point:
        return torch.randint(0 if dtype == torch.uint8 else -9, 10, shape, dtype=dtype)
    values = torch.randn(shape, dtype=torch.float64) * 2
    if special:
        odd = torch.tensor(SPECIALS, dtype=torch.float64)[torch.randint(len(SPECIALS), shape)]
        values = torch.where(torch.rand(shape) < 0.3, odd, values)
    return values.to(dtype)


def to_npu(tensor):
    """A copy with the same strides and offset, gaps and repeats included."""
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to("npu")
    placed = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return placed.requires_grad_(tensor.requires_grad)


def on_npu(tree):
    return tree_map_only(torch.Tensor, to_npu, tree)


def on_cpu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


@contextmanager
def no_host_calls():
    before = torch.npu.host_call_stats()
    yield
    assert dict(torch.npu.host_call_stats().items() - before.items()) == {}


@contextmanager
def sanitizer(is_on):
    """Switches the stream sanitizer. Off, it lets a test rely on an order that a card lacks."""
    was_on = _C.info()["sanitizer"] == "yes"
    _C.switch_sanitizer(is_on)
    try:
        yield
    finally:
        _C.switch_sanitizer(was_on)


def assert_native_agrees(function, *arguments, **tolerances):
    """The function makes no host call on npu, and gives what it gives on the CPU."""
    placed = on_npu(arguments)
    with no_host_calls():
        actual = function(*placed)
    assert all(leaf.is_npu for leaf in tree_leaves(actual))
    torch.testing.assert_close(on_cpu(actual), function(*arguments), equal_nan=True, **tolerances)


def with_gradients(function):
    """Makes a function give its floating arguments' gradients as well."""

    def run(*arguments):
        leaves = [a.detach().requires_grad_(a.is_floating_point()) for a in arguments]
        out = function(*leaves)
        pull = torch.linspace(-1, 2, out.numel()).view(out.shape).to(out.device, out.dtype)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        return out.detach(), torch.autograd.grad(out, wanted, pull)

    return run


def run_python(source, **settings):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def output_of(source, **settings):
    result = run_python(source, **settings)
    assert result.returncode == 0, result.stderr
    return result.stdout


def output_of_file(folder, source, **settings):
    """Runs the source from a file in `folder`, since Triton reads a kernel's source from there."""
    path = folder / "program.py"
    path.write_text(textwrap.dedent(source))
    enter = f"import os, runpy; os.chdir({str(folder)!r})"
    return output_of(f"{enter}; runpy.run_path({str(path)!r}, run_name='__main__')", **settings)


def import_triton():
    """Gives `triton` and `triton.language`, or skips the test or the module that calls it."""
    if not triton_cairn.is_supported():
        pytest.skip(f"needs Triton {triton_cairn.TRITON_RELEASE}", allow_module_level=True)
    if torch.cuda.is_available():
        os.environ["TRITON_DEFAULT_BACKEND"] = "npu"
    import triton

    return triton, triton.language


def captured(function, *arguments, **options):
    """A graph of one call, and the call's result."""
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        result = function(*arguments)
    return graph, result


def assert_same_bits(actual, expected):
    """A NaN's sign and payload aside."""
    for own, other in zip(tree_leaves(on_cpu(actual)), tree_leaves(on_cpu(expected)), strict=True):
        torch.testing.assert_close(own, other, rtol=0, atol=0, equal_nan=True)
        if isinstance(own, torch.Tensor) and own.is_floating_point():
            assert torch.equal(own.signbit() | own.isnan(), other.signbit() | other.isnan())


def assert_replay_is_eager(function, *arguments):
    """Two replays give what two more calls would, and leave the generator where they would."""
    graph, result = captured(function, *arguments)
    for _ in range(2):
        state = torch.npu.get_rng_state()
        graph.replay()
        after = torch.npu.get_rng_state()
        torch.npu.set_rng_state(state)
        assert_same_bits(result, function(*arguments))
        assert torch.equal(torch.npu.get_rng_state(), after)
    return graph


@contextmanager
def counting():
    """Gives a dict that, at the end, holds how far each of the runtime's counts has moved."""
    torch.npu.synchronize()
    before, moved = torch.npu.runtime_stats(), {}
    yield moved
    torch.npu.synchronize()
    moved.update({name: count - before[name] for name, count in torch.npu.runtime_stats().items()})


def padded_batch():
    mask = (torch.arange(12) < torch.tensor([[12], [7], [3]])).long().npu()
    return {"input_ids": torch.randint(90, (3, 12), device="npu"), "attention_mask": mask}


def small_transformer(transformers, kind, **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 90}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=64, **sizes)
    auto = (
        transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config, **options)
    model.loss_type = "ForCausalLM"  # which GPT-2 would otherwise log that it falls back to
    return model


@contextmanager
def mib_moved():
    """Gives a dict that, at the end, holds the MiB that the pager has "loaded" and "stored"."""
    torch.npu.synchronize()
    before, moved = torch.npu.placement.stats(), {}
    yield moved
    torch.npu.synchronize()
    after = torch.npu.placement.stats()
    for way in ("loaded", "stored"):
        moved[way] = (after[f"bytes_{way}"] - before[f"bytes_{way}"]) / 2**20
