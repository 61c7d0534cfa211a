"""A GGUF file's table of tensors, checked against the file, and reads of their rows.

Rows are read with `pread`, since the pages of a mapping would count as the process's memory.
"""

import math
import mmap
import os
import struct
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

Array = NDArray[Any]

_VERSIONS = (2, 3)
_MAX_RANK = 4
_UINT32, _STRING, _ARRAY = 4, 8, 9
# The bytes in a metadata value of each other type.
_VALUE_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


def damaged(path: str, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged or cut short: {cause}. Download or convert it again")


class Stored(NamedTuple):
    """One tensor of a file."""

    path: str
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in PyTorch's order
    start: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        columns, size = GGML_QUANT_SIZES[self.type]
        return int(self.shape[-1] // columns * size)

    @property
    def end(self) -> int:
        return self.start + self.rows * self.row_bytes

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """The bytes of these rows, counted over all axes but the last."""
        wanted, places = np.unique(rows, return_inverse=True)
        data = np.empty((len(wanted), self.row_bytes), np.uint8)
        gaps = np.flatnonzero(np.diff(wanted) > 1) + 1
        with open(self.path, "rb", buffering=0) as file:
            for first, last in pairwise([0, *gaps, len(wanted)]):
                run, start = data[first:last], self.start + int(wanted[first]) * self.row_bytes
                if os.preadv(file.fileno(), [run.data], start) != run.nbytes:
                    raise damaged(self.path, f"it ends inside the tensor {self.name}")
        return data if np.array_equal(wanted, rows) else data[places]


class _Header:
    def __init__(self, path: str, data: mmap.mmap) -> None:
        self.path, self.data, self.place = path, data, 0

    def skip(self, size: int) -> int:
        start, self.place = self.place, self.place + size
        if self.place > len(self.data):
            raise damaged(self.path, f"its header runs past its end, at byte {len(self.data):,}")
        return start

    def number(self, layout: str) -> Any:
        return struct.unpack_from(layout, self.data, self.skip(struct.calcsize(layout)))[0]

    def string(self) -> str:
        start = self.skip(self.number("<Q"))
        try:
            return self.data[start : self.place].decode()
        except UnicodeDecodeError:
            raise damaged(self.path, f"the text at byte {start:,} is not UTF-8") from None

    def value(self, key: str) -> str | int | None:
        """Only a string or a uint32 is of use here. Any other value is skipped."""
        kind, count = self.number("<I"), 1
        if kind in (_STRING, _UINT32):
            return self.string() if kind == _STRING else int(self.number("<I"))
        if kind == _ARRAY:
            kind, count = self.number("<I"), self.number("<Q")
        if kind == _STRING:
            for _ in range(count):
                self.skip(self.number("<Q"))
        elif kind in _VALUE_SIZES:
            self.skip(count * _VALUE_SIZES[kind])
        else:
            raise damaged(self.path, f"the value of {key} has the unknown type {kind}")
        return None

    def tensor(self) -> Stored:
        """Its start is counted from the end of the header."""
        name, rank = self.string(), self.number("<I")
        if not 1 <= rank <= _MAX_RANK:
            raise damaged(self.path, f"the tensor {name} has {rank} dimensions")
        shape = tuple(reversed([self.number("<Q") for _ in range(rank)]))
        kind = self.number("<I")
        if kind not in GGML_QUANT_SIZES:
            raise ValueError(
                f"{self.path}: the tensor {name} has the unknown type {kind}. The file is "
                "damaged, or newer than the gguf package: pip install --upgrade gguf"
            )
        stored = Stored(self.path, name, GGMLQuantizationType(kind), shape, self.number("<Q"))
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            cause = f"the tensor {name} has the shape {shape}, which {stored.type.name} cannot have"
            raise damaged(self.path, cause)
        return stored


def _check_extents(path: str, tensors: list[Stored], size: int) -> None:
    ordered = sorted(tensors, key=lambda own: own.start)
    for own in ordered:
        if own.end > size:
            cause = f"it has {size:,} bytes, but the tensor {own.name} ends at byte {own.end:,}"
            raise damaged(path, cause)
    for own, following in pairwise(ordered):
        if own.end > following.start:
            raise damaged(path, f"the tensors {own.name} and {following.name} overlap")
    if len({own.name for own in tensors}) < len(tensors):
        raise damaged(path, "two tensors have one name")


def read_table(path: str) -> tuple[str, list[Stored]]:
    """The architecture's name, and the tensors. A ValueError says what is wrong with the file."""
    with open(path, "rb") as file:
        if (magic := file.read(4)) != b"GGUF":
            raise damaged(path, f"it starts with {magic!r}, where a GGUF file has b'GGUF'")
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with data:
        header, size = _Header(path, data), len(data)
        header.skip(len(magic))
        if (version := header.number("<I")) not in _VERSIONS:
            raise ValueError(f"{path} is GGUF version {version}; little-endian 2 and 3 are read")
        tensor_count, key_count = header.number("<Q"), header.number("<Q")
        metadata = {(key := header.string()): header.value(key) for _ in range(key_count)}
        tensors = [header.tensor() for _ in range(tensor_count)]
    architecture = metadata.get("general.architecture")
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(architecture, str):
        raise damaged(path, "it has no general.architecture")
    if not isinstance(alignment, int) or alignment.bit_count() != 1:
        raise damaged(path, f"general.alignment is {alignment}, not a power of two")
    for own in tensors:
        if own.start % alignment:
            raise damaged(path, f"the tensor {own.name} starts at an unaligned byte")
    first = header.place + -header.place % alignment
    tensors = [own._replace(start=first + own.start) for own in tensors]
    _check_extents(path, tensors, size)
    return architecture, tensors
