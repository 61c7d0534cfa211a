"""The caching allocator's statistics and limit."""

import torch

from torch_cairn import _C
from torch_cairn.npu._device import DeviceLike, index_of

_GAUGES = ("allocated_bytes", "active_bytes", "reserved_bytes", "allocation", "segment")
_COUNTS = ("num_alloc_retries", "num_ooms", "num_device_alloc", "num_device_free")


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    """Those of `torch.cuda.memory_stats`'s figures that Cairn keeps, under the same keys."""
    kept = {f"{gauge}.all" for gauge in _GAUGES}
    return {
        key: value
        for key, value in torch.accelerator.memory_stats(index_of(device)).items()
        if key in _COUNTS or key.rpartition(".")[0] in kept
    }


def memory_allocated(device: DeviceLike = None) -> int:
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: DeviceLike = None) -> int:
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: DeviceLike = None) -> int:
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: DeviceLike = None) -> int:
    return memory_stats(device)["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    torch.accelerator.reset_peak_memory_stats(index_of(device))


reset_max_memory_allocated = reset_peak_memory_stats


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The bytes that may still be reserved under the limit, and the machine's total."""
    return torch.accelerator.get_memory_info(index_of(device))


def empty_cache() -> None:
    """Wait for queued work, and give cached memory back to the system."""
    torch.accelerator.empty_cache()


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    """Limit the device's reserved memory to this share of the machine's."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    _C.set_memory_limit(index_of(device), int(fraction * _C.memory_total()))
