"""The device itself."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from torch_cairn import _C, _ignored, _serialization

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
        _ignored.check_environment()
    _started = True


# PyTorch looks these two up by name.
_lazy_init = init
_is_in_bad_fork = _C.is_forked_child


def _lazy_call(callback: Callable[[], object], **options: object) -> None:
    """Nothing has to be put off, since the generators are ready from the start."""
    callback()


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


class device_of(device):
    """A context in which a tensor's or a storage's device is current, if that is an npu."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


def synchronize(device: DeviceLike = None) -> None:
    """Wait for all of the device's streams, and raise the error of any op that failed."""
    torch._C._accelerator_synchronizeDevice(index_of(device))


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    multi_processor_count: int
    cube_core_num: int
    vector_core_num: int


def get_device_name(device: DeviceLike = None) -> str:
    index_of(device)
    return "Cairn"


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    """Each of the device's threads counts as a core of every kind."""
    threads = int(_C.info()["threads"])
    return DeviceProperties(get_device_name(device), _C.memory_total(), threads, threads, threads)


def get_device_capability(device: DeviceLike = None) -> tuple[int, int] | None:
    """None, unless TORCH_NPU_DEVICE_CAPABILITY names one for code that needs CUDA's."""
    index_of(device)
    value = _ignored.variable("TORCH_NPU_DEVICE_CAPABILITY")
    parts = re.fullmatch(r"(\d+)\.(\d+)", value)
    if value and not parts:
        _ignored.say_once(f"TORCH_NPU_DEVICE_CAPABILITY={value!r}", "expected one such as 8.0")
    return (int(parts[1]), int(parts[2])) if parts else None


def can_device_access_peer(device_id: DeviceLike, peer_device_id: DeviceLike) -> bool:
    """All devices share the machine's memory. None is its own peer."""
    return index_of(device_id) != index_of(peer_device_id)
