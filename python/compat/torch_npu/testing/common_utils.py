"""Makes tests' inputs, and chooses where the tests run. Inputs are drawn by NumPy's generator."""

import contextlib
import copy
import functools
import itertools
import os
import statistics
import sys
import tempfile
import unittest
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

import torch_npu
from torch_cairn import npu

Test = TypeVar("Test", bound=Callable[..., Any])
Pair = tuple[torch.Tensor, torch.Tensor]

IS_WINDOWS = sys.platform == "win32"

_CHIP = "Ascend910B"
_AS_IT_IS = -1  # in place of a format


class SupportedDevices:
    """Skips a test unless it is meant for the chip whose behaviour Cairn follows."""

    def __init__(self, supported_devices: Sequence[str]) -> None:
        self.supported_devices = supported_devices

    def __call__(self, test: Test) -> Test:
        reason = f"Only runs on {self.supported_devices}, and Cairn counts as {_CHIP}"
        return unittest.skipUnless(_CHIP in self.supported_devices, reason)(test)


class SkipIfNoLapack:
    def __call__(self, test: Test) -> Test:
        return unittest.skipUnless(torch._C.has_lapack, "This PyTorch has no LAPACK")(test)


def SkipIfNotRegistered(op_name: str = "", message: str = "") -> Callable[[Test], Test]:
    return unittest.skip(message or f"{op_name} is an op of Caffe2, which PyTorch no longer has")


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def set_npu_device() -> str:
    npu.set_device(get_npu_device())
    return get_npu_device()


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    """Puts the CPU's generator back afterwards, and as on a card, only that one."""
    with torch.random.fork_rng(devices=[], device_type="npu"):
        yield


@contextlib.contextmanager
def TemporaryFileName() -> Iterator[str]:
    with tempfile.NamedTemporaryFile() as file:
        yield file.name


def is_iterable(obj: Any) -> bool:
    with contextlib.suppress(TypeError):
        return iter(obj) is not None
    return False


def iter_indices(tensor: torch.Tensor) -> Iterable[Any]:
    """Numbers for one axis, tuples for more, and nothing for none."""
    if tensor.dim() <= 1:
        return range(len(tensor) if tensor.dim() else 0)
    return itertools.product(*map(range, tensor.shape))


def _on_both(array: Any, npu_format: int, device: Any) -> Pair:
    on_cpu = torch.from_numpy(array)
    moved = on_cpu.to(get_npu_device() if device is None else device)
    if npu_format != _AS_IT_IS:
        moved = torch_npu.npu_format_cast(moved, npu_format)
    return on_cpu, moved


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> Pair:
    """The same uniform values on the CPU and on npu. `item` is a NumPy dtype, a format, a shape."""
    import numpy as np

    dtype, npu_format, shape = item[:3]
    values = np.asarray(np.random.uniform(minValue, maxValue, shape))
    return _on_both(values.astype(dtype), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = _AS_IT_IS,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: Any = None,
) -> Pair:
    """As on a card, any dtype but bool, float16 and float32 gives int32."""
    import numpy as np

    values: Any
    if floats := {torch.float16: "float16", torch.float32: "float32"}.get(dtype):
        values = np.random.uniform(min_value, max_value, shape).astype(floats)
    elif dtype == torch.bool:
        values = np.random.randint(0, 2, shape).astype(bool)
    else:
        values = np.random.randint(min_value, max_value + 1, shape).astype("int32")
    if no_zero:
        values[values == 0] = 1
    return _on_both(values, npu_format if floats else _AS_IT_IS, device)


def test_2args_broadcast(fn: Callable[..., torch.Tensor]) -> list[list[Any]]:
    """The CPU's and the device's results as arrays, for two ways to broadcast."""
    results = []
    for smaller in ((1, 1, 1), (4, 5)):
        shapes = (2, 3, 4, 5), smaller
        pairs = [create_common_tensor(["float32", _AS_IT_IS, shape], 0, 1) for shape in shapes]
        results.append([fn(*operands).cpu().numpy() for operands in zip(*pairs, strict=True)])
    return results


vars(test_2args_broadcast)["__test__"] = False  # or pytest runs it wherever it is imported


def check_operators_in_prof(
    expected_operators: Collection[str],
    prof: Any,
    unexpected_operators: Collection[str] | None = None,
) -> bool:
    seen = {event.key for event in prof.key_averages()}
    return seen.issuperset(expected_operators) and seen.isdisjoint(unexpected_operators or ())


@functools.cache
def get_cycles_per_ms() -> float:
    """How many of `torch.npu._sleep`'s cycles take a millisecond."""
    cycles, rates = 1_000_000, []
    for _ in range(9):
        start, end = (torch.Event("npu", enable_timing=True) for _ in range(2))
        start.record()
        npu._sleep(cycles)
        end.record()
        rates.append(cycles / start.elapsed_time(end))
    return statistics.median(rates)


def _create_scaling_models_optimizers(
    device: Any = "npu",
    optimizer_ctor: Callable[..., Any] = torch.optim.SGD,
    optimizer_kwargs: dict[str, Any] | None = None,
) -> tuple[Any, ...]:
    """Two equal models and an optimiser for each: to train without loss scaling, and with it."""
    control = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2))).to(device)
    models = control, copy.deepcopy(control)
    options = {"lr": 1.0} | (optimizer_kwargs or {})
    return *models, *(optimizer_ctor(model.parameters(), **options) for model in models)


def _create_scaling_case(
    device: Any = "npu",
    dtype: torch.dtype = torch.float32,
    optimizer_ctor: Callable[..., Any] = torch.optim.SGD,
    optimizer_kwargs: dict[str, Any] | None = None,
) -> tuple[Any, ...]:
    """Those four, then the batches, the loss and the number of the step that is to overflow."""
    batches = [
        tuple(torch.randn(8, 8, dtype=dtype, device=device) for _ in range(2)) for _ in range(4)
    ]
    trainers = _create_scaling_models_optimizers(device, optimizer_ctor, optimizer_kwargs)
    return *trainers, batches, torch.nn.MSELoss(), 2
