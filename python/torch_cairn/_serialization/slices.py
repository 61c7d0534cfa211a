"""Moves a storage's bytes to and from a file, a slice at a time."""

import ctypes
import functools
import io
import mmap
from collections.abc import Callable, Iterator
from typing import IO

import torch
from torch import Tensor, UntypedStorage

# Enough for the pager to keep several reads under way, and little beside any budget.
SLICE_BYTES = 8 << 20


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def write_all(file: IO[bytes], data: bytes | memoryview) -> None:
    """An unbuffered file may take only a part, as when its disk fills."""
    while data:
        count = file.write(data)
        if not isinstance(file, io.RawIOBase) or count is None:
            return
        data = data[count:]


class Staging:
    """One slice of host memory. It is a mapping, since the heap would keep what is freed."""

    @functools.cached_property
    def _memory(self) -> memoryview:
        return memoryview(mmap.mmap(-1, SLICE_BYTES, flags=mmap.MAP_PRIVATE))

    @functools.cached_property
    def _tensor(self) -> Tensor:
        return torch.frombuffer(self._memory, dtype=torch.uint8)

    def read(self, source: Tensor) -> Iterator[memoryview]:
        """The slices of a vector of bytes. Each lasts until the next is asked for."""
        for start in range(0, len(source), SLICE_BYTES):
            part = source[start : start + SLICE_BYTES]
            if part.is_cpu:
                yield memoryview((ctypes.c_char * len(part)).from_address(part.data_ptr())).cast(
                    "B"
                )
            else:
                self._tensor[: len(part)].copy_(part)
                yield self._memory[: len(part)]

    def fill(self, target: Tensor, read_into: Callable[[memoryview], object]) -> None:
        """`read_into` must fill each slice that it is given."""
        for start in range(0, len(target), SLICE_BYTES):
            part = target[start : start + SLICE_BYTES]
            read_into(self._memory[: len(part)])
            part.copy_(self._tensor[: len(part)])
