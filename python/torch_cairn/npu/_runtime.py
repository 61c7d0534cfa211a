"""The runtime's switches and counts."""

import operator

import torch

from torch_cairn import _C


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
    return _C.runtime_counts()


def host_call_stats() -> dict[str, int]:
    """How often each op has been run by PyTorch's CPU kernels, the most frequent first."""
    return dict(sorted(_C.host_call_counts().items(), key=lambda item: -item[1]))
