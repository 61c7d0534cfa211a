"""The device itself."""

import warnings
from dataclasses import dataclass

import torch

from torch_cairn import _C, _serialization

DeviceLike = torch.device | str | int | None

_started = False


def index_of(device: DeviceLike) -> int:
    """The index of an npu device, however it is written. None means the current one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "npu":
            raise ValueError(f"Expected an npu device, but got {device}")
        device = device.index
    if device is None:
        return current_device()
    if not isinstance(device, int):
        raise TypeError(f"Expected a device, its name or its index, but got {device!r}")
    _C.check_device(device)
    return device


def init() -> None:
    """Read the settings and start the runtime. The first use of the device does this too."""
    global _started
    _C.start()
    if not _started:
        _serialization.follow_budget()
    _started = True


# PyTorch looks these two up by name.
_lazy_init = init
_is_in_bad_fork = _C.is_forked_child


def is_initialized() -> bool:
    return _started and not _C.is_forked_child()


def is_available() -> bool:
    return device_count() > 0


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """bfloat16 always works, and is always widened to float32 for arithmetic."""
    return including_emulation


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def device_count() -> int:
    return _C.device_count()


def current_device() -> int:
    return _C.current_device()


def _is_no_device(device: DeviceLike) -> bool:
    return isinstance(device, int) and device < 0


def set_device(device: DeviceLike) -> None:
    if not _is_no_device(device):
        torch.accelerator.set_device_index(index_of(device))


class device:
    """A context in which the given device is current."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = -1 if _is_no_device(device) else index_of(device)
        self._previous: list[int] = []

    def __enter__(self) -> None:
        self._previous.append(-1 if self.idx < 0 else current_device())
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self._previous.pop())


def synchronize(device: DeviceLike = None) -> None:
    """Wait for all of the device's streams, and raise the error of any op that failed."""
    torch._C._accelerator_synchronizeDevice(index_of(device))


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    multi_processor_count: int


def get_device_name(device: DeviceLike = None) -> str:
    index_of(device)
    return "Cairn"


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    return DeviceProperties(get_device_name(device), _C.memory_total(), int(_C.info()["threads"]))


class _Config:
    """`allow_internal_format` permits private layouts. Cairn has none, so either value holds."""

    __slots__ = ("allow_internal_format",)

    def __init__(self) -> None:
        self.allow_internal_format = False


config = _Config()


def set_compile_mode(jit_compile: bool = False) -> None:
    """Eager ops always run prebuilt kernels, as `jit_compile=False` asks."""
    if jit_compile:
        warnings.warn(
            "Cairn has no jit_compile mode, and runs prebuilt kernels. Graphs and torch.compile "
            "generate code.",
            stacklevel=2,
        )
