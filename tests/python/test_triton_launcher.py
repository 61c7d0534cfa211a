"""What the adapter's launcher takes as a kernel's arguments, and what it refuses."""

import functools

import numpy as np
import pytest
import torch

import torch_cairn
from optimized import module_calls
from support import output_of_file
from torch_cairn import _C
from triton_support import tl, triton


@triton.jit(do_not_specialize=["first"])
def shifted(source, target, first: tl.int64, shift: tl.float64):
    i = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(target + i, tl.load(source + first + i) + shift.to(tl.float32))


@functools.cache
def kernel():
    x = torch.empty(4, device="npu")
    return _C.TritonKernel(shifted.warmup(x, x, 0, 0.0, grid=(1,)).asm["ttir"])


def launch(*arguments, grid=(1, 1, 1), **options):
    kernel().launcher(range(4), **options)(*grid, *arguments)


def counted(n=4):
    return torch.arange(float(n), device="npu")


def read_through(source, first=0, shift=0.0):
    target = torch.empty(4, device="npu")
    launch(source, target, first, shift)
    return target.tolist()


def test_a_kernel_describes_its_parameters():
    assert (kernel().name, kernel().has_pointer_tables) == ("shifted", False)
    assert kernel().parameters == [
        ("source", "pointer", False),
        ("target", "pointer", True),
        ("first", "integer", False),
        ("shift", "float", False),
    ]


class Pointer:
    def __init__(self, base, skipped):
        self.base, self.skipped = base, skipped

    def data_ptr(self):
        return self.base.data_ptr() + 4 * self.skipped


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: torch.nn.Parameter(x[2:]),
        lambda x: x[2:].view(torch.complex64),
        lambda x: x[2:].view(torch.uint16),
        lambda x: x[2:].view([1] * 20 + [4]),
        lambda x: x[2::3],
        lambda x: x[2:].expand(7, 4),
        lambda x: x[2:].cpu().pin_memory(),
        lambda x: triton.reinterpret(x[2:].view(torch.int8), tl.float32),
        lambda x: x[2:].data_ptr(),
        lambda x: Pointer(x, 2),
    ],
)
def test_a_pointer_is_any_tensor_or_wrapper_or_address(wrap):
    x = counted(6)
    assert read_through(wrap(x)) == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("first", "shift"), [(True, 1), (np.int32(1), np.float32(1)), (3, -1.0), (0, 2)]
)
def test_numbers_may_be_any_of_pythons_or_numpys(first, shift):
    assert read_through(counted(8), first, shift) == [2, 3, 4, 5]


@pytest.mark.parametrize("null", [None, 0, "empty"])
def test_nothing_can_be_written_through_a_null_pointer(null):
    null = counted()[:0] if null == "empty" else null
    launch(counted(), null, 0, 0.0, grid=(5, 0, 1))
    torch.npu.synchronize()
    launch(counted(), null, 0, 0.0)
    with pytest.raises(RuntimeError, match=r"shifted.*target"):
        torch.npu.synchronize()


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, lambda: -1, ValueError, "grid should be 0 to"),
        (1, lambda: 1 << 70, ValueError, "grid should be 0 to"),
        (2, lambda: 1.0, TypeError, "grid should hold integers"),
        (3, lambda: torch.ones(4), ValueError, "'source' should be a tensor on the npu.*cpu"),
        (3, lambda: torch.ones(4).to_sparse(), ValueError, "'source' should be a tensor on"),
        (3, lambda: torch.ones(4, device="meta"), ValueError, "'source' should be.*meta"),
        (3, lambda: np.ones(4), TypeError, "'source' should be a tensor, not numpy.ndarray"),
        (3, lambda: 4096, ValueError, "'source' is an address in no live"),
        (5, lambda: 1.5, TypeError, "'first' should be an integer, not float"),
        (5, lambda: counted(1).long(), TypeError, "'first' should be an integer, not Tensor"),
        (5, lambda: 1 << 64, ValueError, "'first' does not fit"),
        (5, lambda: -(1 << 63) - 1, ValueError, "'first' does not fit"),
        (6, lambda: "1", TypeError, "'shift' should be a float, not str"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_runs(position, value, error, message):
    target = counted()
    given = [1, 1, 1, counted(), target, 0, 1.0]
    given[position] = value()
    with pytest.raises(error, match=f"shifted: .*{message}"):
        kernel().launcher(range(4))(*given)
    assert target.tolist() == [0, 1, 2, 3]


def test_a_quantised_weight_is_refused():
    layer = torch.nn.Linear(64, 32, device="npu")
    torch_cairn.quantize(torch.nn.Sequential(layer), "int8")
    with pytest.raises(ValueError, match="'source' has no strided memory"):
        read_through(layer.weight)


def test_slots_lead_into_tuples_and_must_be_there():
    target = torch.empty(4, device="npu")
    nested = kernel().launcher([(1, 1, 0), 0, (1, 0), 3])
    nested(1, 1, 1, target, (1, [counted(5)]), "a constant", 0.5)
    assert target.tolist() == [1.5, 2.5, 3.5, 4.5]
    with pytest.raises(TypeError, match="'source' is missing"):
        nested(1, 1, 1, target, (1, 2), None, 0.5)
    with pytest.raises(TypeError, match="at least 3 arguments"):
        nested(1)
    with pytest.raises(ValueError, match="4 parameters, not 3"):
        kernel().launcher(range(3))
    with pytest.raises(ValueError, match="parameter 2 is not a pointer"):
        kernel().launcher(range(4), [2])


def test_only_a_launch_that_overwrites_a_tensor_makes_it_valid_again():
    target = counted()
    launch(counted(8), target, 0, 0.0, grid=(2, 1, 1))
    with pytest.raises(RuntimeError, match=r"instance \(1, 0, 0\)"):
        torch.npu.synchronize()
    launch(counted(), target, 0, 1.0)
    with pytest.raises(RuntimeError, match="invalid until it is overwritten"):
        target.cpu()
    launch(counted(), target, 0, 1.0, written_only=[1])
    assert target.tolist() == [1, 2, 3, 4]


def test_tritons_hooks_hear_of_each_launch():
    heard, x, knobs = [], counted(), triton.knobs.runtime
    hooks = {
        knobs.launch_enter_hook: lambda about: heard.append(("enter", about.get()["name"])),
        knobs.launch_exit_hook: lambda about: heard.append(("exit", about.get()["name"])),
    }
    for chain, hook in hooks.items():
        chain.add(hook)
    try:
        shifted[(1,)](x, x, 0, 1.0)
    finally:
        for chain, hook in hooks.items():
            chain.remove(hook)
    assert heard == [("enter", "shifted"), ("exit", "shifted")]
    assert x.tolist() == [1, 2, 3, 4]


def test_a_launch_goes_to_the_stream_that_it_is_given():
    """An error stays with its stream, which shows where the launch went."""
    side, x = torch.npu.Stream(), counted()
    compiled = shifted.warmup(x, x, 0, 0.0, grid=(1,))
    for stream in (side, side.stream_id):
        target = torch.empty(1, device="npu")
        side.wait_stream(torch.npu.current_stream())
        compiled[1, 1, 1](x, target, 0, 0.0, stream=stream)
        torch.npu.current_stream().synchronize()
        with pytest.raises(RuntimeError, match="shifted"):
            side.synchronize()
    with pytest.raises(RuntimeError, match="no npu stream with id"):
        compiled[1, 1, 1](x, x, 0, 0.0, stream=1 << 40)


class Shifting(torch.nn.Module):
    def forward(self, x):
        result = torch.empty_like(x)
        shifted[(x.numel() // 4,)](x * 2, result, 0, 1.0)
        return result.neg()


def test_optimize_replays_a_launch_on_each_calls_tensors(monkeypatch):
    model = torch_cairn.optimize(torch.nn.Sequential(Shifting()))
    with torch.no_grad():
        for step in range(4):
            x = counted(8) + step
            monkeypatch.setitem(globals(), "STEP", step)  # as a script's own loop does
            with module_calls() as calls:
                result = model(x)
            assert result.tolist() == [-2 * (i + step) - 1 for i in range(8)]
    assert "Shifting" not in calls


TWO_DEVICES = """
import torch, torch_cairn, triton, triton.language as tl

@triton.jit
def copy(source, target):
    tl.store(target, tl.load(source))

source, target = torch.full((1,), 7, device="npu:1"), torch.zeros(1, dtype=int, device="npu:1")
copy[(1,)](source, target)
print(target.item())
try:
    copy[(1,)](source, target.to("npu:0"))
except RuntimeError as error:
    print(error)
"""


def test_a_launch_runs_on_its_tensors_one_device(tmp_path):
    result, error = output_of_file(tmp_path, TWO_DEVICES, ASCEND_RT_VISIBLE_DEVICES="0,1").split(
        "\n"
    )[:2]
    assert result == "7"
    assert "npu:1 and npu:0! copy: the argument 'target'" in error
