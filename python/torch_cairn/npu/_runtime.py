"""The runtime's switches and counts."""

import operator
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypedDict, overload

import torch

from torch_cairn import _C

_uncounted: Counter[str] = Counter()


def get_task_queue_enable() -> int:
    """The queue mode in force: 0, 1 or 2."""
    return _C.get_queue_mode()


def set_task_queue_enable(mode: int) -> None:
    """Switch the queue mode, from any thread. `ASCEND_LAUNCH_BLOCKING=1` holds it at 0."""
    if not hasattr(mode, "__index__") or mode not in (0, 1, 2):
        raise RuntimeError(f"TASK_QUEUE_ENABLE should be 0, 1 or 2, not {mode!r}")
    _C.set_queue_mode(operator.index(mode))


def get_deterministic_level() -> int:
    return _C.get_deterministic_level()


def set_deterministic_level(level: int) -> None:
    """Set Cairn's level, and turn PyTorch's deterministic algorithms on from level 1."""
    _C.set_deterministic_level(level)
    torch.use_deterministic_algorithms(level >= 1)


def runtime_stats() -> dict[str, int]:
    """Running counts of what has run. Synchronize first to include what is still queued."""
    return {name: count - _uncounted[name] for name, count in _C.runtime_counts().items()}


@contextmanager
def uncounted() -> Iterator[None]:
    """Leaves what runs meanwhile out of `runtime_stats`."""
    stream = torch.accelerator.current_stream()
    stream.synchronize()
    before = Counter(_C.runtime_counts())
    try:
        yield
        stream.synchronize()
    finally:
        _uncounted.update(Counter(_C.runtime_counts()) - before)


class _HostCalls(TypedDict):
    calls: int
    seconds: float
    reasons: dict[str, int]


@overload
def host_call_stats(*, detailed: Literal[False] = False) -> dict[str, int]: ...
@overload
def host_call_stats(*, detailed: Literal[True]) -> dict[str, _HostCalls]: ...
def host_call_stats(*, detailed: bool = False) -> dict[str, int] | dict[str, _HostCalls]:
    """How often each op has been run by PyTorch's CPU kernels, the most frequent first.

    With `detailed`, each op has its `calls`, the `seconds` that its kernel took and the calls for
    each of its `reasons`, and the slowest op comes first.
    """
    ops = {
        op: _HostCalls(
            calls=sum(calls for calls, _ in totals.values()),
            seconds=sum(seconds for _, seconds in totals.values()),
            reasons={reason: calls for reason, (calls, _) in totals.items()},
        )
        for op, totals in _C.host_call_totals().items()
    }
    if detailed:
        return dict(sorted(ops.items(), key=lambda item: -item[1]["seconds"]))
    return dict(Counter({op: record["calls"] for op, record in ops.items()}).most_common())
