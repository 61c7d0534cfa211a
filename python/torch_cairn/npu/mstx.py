"""Marks and ranges, which show in the timeline and in `torch.profiler`."""

import contextlib
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_cairn import _C

_ids = itertools.count(1)
_open_ranges: dict[int, tuple[int, Any]] = {}
_this_thread = threading.local()

# A profile that records only some domains puts its test here while it runs.
domain_filters: list[Callable[[str], bool]] = []


def _pushed() -> list[int]:
    ids: list[int] = vars(_this_thread).setdefault("pushed", [])
    return ids


def _is_valid(message: object, stream: object) -> bool:
    """A bad mark is no reason to stop a program."""
    if not (isinstance(message, str) and message):
        problem = f"Invalid message for mstx: expected some text, but got {message!r}"
    elif stream is not None and not (
        isinstance(stream, torch.Stream) and stream.device.type == "npu"
    ):
        problem = f"Invalid stream for mstx: expected an npu stream, but got {stream!r}"
    else:
        return True
    warnings.warn(problem, stacklevel=3)
    return False


class mstx:
    """With a stream, a range also spans the work that is queued there meanwhile."""

    @staticmethod
    def range_start(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> int:
        """The range's id, which any thread may end; or 0 for bad arguments."""
        if not _is_valid(message, stream):
            return 0
        range_id = next(_ids)
        if all(is_wanted(domain) for is_wanted in domain_filters):
            name = message.encode(errors="replace")
            recorded = None
            if torch._C._autograd._profiler_enabled():
                recorded = torch.profiler.record_function(name.decode()).__enter__()
            _open_ranges[range_id] = _C.begin_range(name, stream), recorded
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if not isinstance(range_id, int):
            warnings.warn(f"Invalid id for mstx.range_end: {range_id!r}", stacklevel=2)
            return
        handle, recorded = _open_ranges.pop(range_id, (0, None))
        if recorded is not None:
            recorded.__exit__(None, None, None)
        _C.end_range(handle)

    @staticmethod
    def mark(message: str, stream: torch.Stream | None = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message, stream, domain))

    @staticmethod
    def range_push(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> int:
        """How many of this thread's pushed ranges enclose the new one."""
        _pushed().append(mstx.range_start(message, stream, domain))
        return len(_pushed()) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """The same for the range that it ends, or -1 if there is none."""
        if not _pushed():
            return -1
        mstx.range_end(_pushed().pop())
        return len(_pushed())

    @staticmethod
    @contextlib.contextmanager
    def mstx_range(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> Iterator[None]:
        """A decorator, or a context."""
        range_id = mstx.range_start(message, stream, domain)
        try:
            yield
        finally:
            mstx.range_end(range_id)
