"""Lightning's accelerator for npu."""

import functools
import importlib
from typing import Any

import torch

from torch_cairn import npu


def indices_of(devices: object) -> list[int]:
    """Reads `devices`: a count, -1 or "auto" for all, a list, or one of those as text."""
    given = devices
    if isinstance(devices, str) and devices != "auto":
        numbers = [int(part) for part in devices.split(",") if part.strip()]
        devices = numbers if "," in devices or not numbers else numbers[0]
    if devices in ("auto", -1):
        return list(range(npu.device_count()))
    if type(devices) is int:
        return list(range(devices))
    if hasattr(devices, "__iter__") and all(type(index) is int for index in devices):
        return list(devices)
    raise TypeError(f"devices should be a count, a list of indices, -1 or 'auto', not {given!r}")


def are_there(indices: list[int]) -> bool:
    return bool(indices) and all(0 <= index < npu.device_count() for index in indices)


class _Methods:
    """Lightning's packages each have a base class of their own."""

    package: str

    def setup_device(self, device: torch.device) -> None:
        npu.set_device(device)

    def teardown(self) -> None:
        if npu.is_initialized():
            npu.empty_cache()

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, int]:
        return npu.memory_stats(device)

    @staticmethod
    def parse_devices(devices: object) -> list[int]:
        indices = indices_of(devices)
        if not are_there(indices) or len(set(indices)) < len(indices):
            raise ValueError(
                f"devices={devices!r}: expected different npu devices, of which there are "
                f"{npu.device_count()}. ASCEND_RT_VISIBLE_DEVICES=0,1 gives two"
            )
        return indices

    @staticmethod
    def get_parallel_devices(devices: object) -> list[torch.device]:
        return [torch.device("npu", index) for index in indices_of(devices)]

    @staticmethod
    def auto_device_count() -> int:
        return npu.device_count()

    @staticmethod
    def is_available() -> bool:
        return npu.is_available()

    @staticmethod
    def name() -> str:
        return "npu"

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that ddp_spawn starts gets the device by unpickling this."""
        return _create, (self.package,)


@functools.cache
def accelerator_class(package: str) -> type:
    base = importlib.import_module(f"{package}.accelerators").Accelerator
    members = {"package": package, "__module__": __name__}
    return type("NPUAccelerator", (_Methods, base), members)


def _create(package: str) -> object:
    return accelerator_class(package)()


def is_npu(accelerator: object) -> bool:
    return isinstance(accelerator, _Methods)
