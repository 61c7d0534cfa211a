"""The caching allocator's statistics and limit."""

from typing import Any

import torch

from torch_cairn import _C
from torch_cairn._ignored import say_once
from torch_cairn.npu import streams
from torch_cairn.npu._device import DeviceLike, index_of, init
from torch_cairn.npu._pools import MemPool as MemPool
from torch_cairn.npu._pools import NPUPluggableAllocator as NPUPluggableAllocator
from torch_cairn.npu._pools import _dump_snapshot as _dump_snapshot
from torch_cairn.npu._pools import _snapshot as _snapshot
from torch_cairn.npu._pools import change_current_allocator as change_current_allocator
from torch_cairn.npu._pools import memory_snapshot as memory_snapshot
from torch_cairn.npu._pools import use_mem_pool as use_mem_pool

_GAUGES = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "reserved_bytes": "NPU reserved memory",
    "allocation": "Allocations",
    "segment": "NPU reserved segments",
}
_FIGURES = {
    "current": "Cur Usage",
    "peak": "Peak Usage",
    "allocated": "Tot Alloc",
    "freed": "Tot Freed",
}
_COUNTS = ("num_alloc_retries", "num_ooms", "num_device_alloc", "num_device_free")

# What caching_allocator_alloc has handed out, by address.
_raw_blocks: dict[int, torch.Tensor] = {}


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    """Those of `torch.cuda.memory_stats`'s figures that Cairn keeps, under the same keys."""
    kept = {f"{gauge}.all" for gauge in _GAUGES}
    return {
        key: value
        for key, value in torch.accelerator.memory_stats(index_of(device)).items()
        if key in _COUNTS or key.rpartition(".")[0] in kept
    }


def _nested(stats: dict[str, int]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in stats.items():
        *path, last = key.split(".")
        branch = tree
        for name in path:
            branch = branch.setdefault(name, {})
        branch[last] = value
    return tree


def memory_stats_as_nested_dict(device: DeviceLike = None) -> dict[str, Any]:
    return _nested(memory_stats(device))


def _size_text(size: int) -> str:
    """In the smallest unit that needs at most six digits."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 10**6:
            return f"{size} {unit}"
        size >>= 10
    return f"{size} TiB"


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    """`memory_stats` as a table. It has no rows for each size of block, so it is always short."""
    stats = memory_stats(device)
    rows = [["Metric", *_FIGURES.values()]]
    for gauge, label in _GAUGES.items():
        text = _size_text if gauge.endswith("_bytes") else str
        rows.append([label, *(text(stats[f"{gauge}.all.{figure}"]) for figure in _FIGURES)])
    table = [" | ".join([f"{row[0]:21}", *(f"{cell:>10}" for cell in row[1:])]) for row in rows]
    width = max(map(len, table))
    lines = [
        f"PyTorch NPU memory summary, device ID {index_of(device)}",
        f"NPU OOMs: {stats['num_ooms']}, allocation retries: {stats['num_alloc_retries']}",
        "=" * width,
        table[0],
        "-" * width,
        *table[1:],
    ]
    return "".join(f"| {line:^{width}} |\n" for line in ["=" * width, *lines, "=" * width])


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


reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
memory_cached, max_memory_cached = memory_reserved, max_memory_reserved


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


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    # The limit is in whole bytes, so the last digits are noise.
    return min(1.0, round(_C.memory_limit(index_of(device)) / _C.memory_total(), 8))


def get_allocator_backend() -> str:
    return "native"


def caching_allocator_alloc(
    size: int, device: DeviceLike = None, stream: torch.Stream | int | None = None
) -> int:
    """The address of new device memory. `stream` may be the current stream's `npu_stream`."""
    current = streams.current_stream(device)
    if not isinstance(stream, torch.Stream | None) and stream != current.npu_stream:
        raise ValueError(f"Expected a stream, or the current one's handle, but got {stream!r}")
    own = stream if isinstance(stream, torch.Stream) else current
    with streams.stream(own):
        block = torch.empty(size, dtype=torch.uint8, device=own.device)
    _raw_blocks[block.data_ptr()] = block
    return block.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if _raw_blocks.pop(mem_ptr, None) is None and mem_ptr != 0:
        raise RuntimeError(f"invalid device pointer: {mem_ptr!r} is not caching_allocator_alloc's")


def ipc_collect() -> None:
    """No tensor can be shared with another process, so none ever waits to be collected."""
    init()


def host_empty_cache() -> None:
    """Wait for queued work, and give cached pinned memory back to the system."""
    _C.empty_pinned_cache()


def host_memory_stats() -> dict[str, int]:
    """Of pinned memory: "active" is in live tensors, and "allocated" includes the cache."""
    stats = {
        f"{gauge}.{figure}": value
        for gauge, figures in _C.pinned_gauges().items()
        for figure, value in figures.items()
    }
    return stats | {
        "num_host_alloc": stats["allocations.allocated"],
        "num_host_free": stats["allocations.freed"],
    }


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    return _nested(host_memory_stats())


def reset_peak_host_memory_stats() -> None:
    _C.reset_pinned_peaks()


def reset_accumulated_host_memory_stats() -> None:
    _C.reset_pinned_totals()


def _set_allocator_settings(settings: str) -> None:
    say_once("_set_allocator_settings", "its allocator has none")


def _record_memory_history(enabled: object = "all", *args: object, **kwargs: object) -> None:
    if enabled:
        say_once("_record_memory_history", "its snapshots have blocks, but no stacks or history")
