"""Users' own memory pools, and snapshots of all pools."""

import contextlib
import os
import pickle
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from torch_cairn import _C
from torch_cairn.npu._device import DeviceLike, device_count, index_of

Segment = dict[str, Any]

# In the order of cairn_block_state.
_STATES = ("active_allocated", "active_pending_free", "inactive")

_this_thread = threading.local()


def _refuse_allocator() -> NoReturn:
    raise NotImplementedError(
        "Cairn has no pluggable allocators: it pages and checks memory that its own has mapped"
    )


class NPUPluggableAllocator:
    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None:
        _refuse_allocator()


def change_current_allocator(allocator: object) -> None:
    _refuse_allocator()


def memory_snapshot(mempool_id: tuple[int, int] | None = None) -> list[Segment]:
    """The segments of all devices, or of one pool, each with its blocks, by address."""
    segments: list[Segment] = []
    for address, size, requested, state, first in _C.memory_blocks():
        if first:
            device, stream, pool, is_large = first
            segments.append(
                {
                    "device": device,
                    "address": address,
                    "stream": stream,
                    "segment_type": "large" if is_large else "small",
                    "segment_pool_id": (0, pool),
                    "is_expandable": False,
                    "frames": [],
                    "blocks": [],
                }
            )
        block = {"address": address, "size": size, "requested_size": requested}
        segments[-1]["blocks"].append(block | {"state": _STATES[state], "frames": []})
    for segment in segments:
        for key, figure, states in (
            ("total_size", "size", _STATES),
            ("active_size", "size", _STATES[:2]),
            ("allocated_size", "size", _STATES[:1]),
            ("requested_size", "requested_size", _STATES[:1]),
        ):
            segment[key] = sum(own[figure] for own in segment["blocks"] if own["state"] in states)
    wanted = [own for own in segments if mempool_id in (None, (0, 0), own["segment_pool_id"])]
    return sorted(wanted, key=lambda segment: (segment["device"], segment["address"]))


def _snapshot(device: DeviceLike = None) -> dict[str, Any]:
    """As PyTorch's memory visualiser reads it, with no history."""
    return {"segments": memory_snapshot(), "device_traces": [[] for _ in range(device_count())]}


def _dump_snapshot(filename: str | os.PathLike[str] = "dump_snapshot.pickle") -> None:
    snapshot = _snapshot()
    with open(filename, "wb") as file:
        pickle.dump(snapshot, file)


class MemPool:
    """What is allocated under `use_mem_pool` shares no segment with other tensors.

    Its idle memory goes back to the system when it is deleted. Its tensors stay valid.
    """

    def __init__(self, allocator: object = None, use_on_oom: bool = False) -> None:
        """Any pool's idle segments are given up when memory runs out, so `use_on_oom` holds."""
        if allocator is not None:
            _refuse_allocator()
        self.allocator = None
        self.id = (0, _C.new_graph_pool())
        self._pool = _C.UserPool(self.id[1])
        self._contexts: list[object] = []

    def use_count(self) -> int:
        """One for this object, and one for each `use_mem_pool` that is open."""
        return 1 + len(self._contexts)

    def snapshot(self) -> list[Segment]:
        return memory_snapshot(self.id)


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: DeviceLike = None) -> Iterator[None]:
    """This thread's tensors on the device come from the pool. A capture keeps to its own."""
    if not isinstance(pool, MemPool):
        raise TypeError(f"Expected a MemPool, but got {pool!r}")
    index, context = index_of(device), object()
    # Generators may leave their contexts in any order, and the newest that is open counts.
    opened: dict[object, _C.UserPool] = vars(_this_thread).setdefault(f"device {index}", {})
    _C.select_user_pool(index, pool._pool)
    opened[context] = pool._pool
    pool._contexts.append(context)
    try:
        yield
    finally:
        pool._contexts.remove(context)
        del opened[context]
        _C.select_user_pool(index, next(reversed(opened.values()), None))
