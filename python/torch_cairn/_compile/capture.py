"""Lets a function be compiled while the current stream is capturing."""

import contextlib
import functools
from collections.abc import Iterator

from torch_cairn import _C, npu

_side_stream = functools.cache(npu.Stream)


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Compiling copies constants to and from the device, which a capturing stream would refuse."""
    is_capturing = npu.is_initialized() and _C.is_capturing()
    with npu.stream(_side_stream(npu.current_device()) if is_capturing else None):
        yield
