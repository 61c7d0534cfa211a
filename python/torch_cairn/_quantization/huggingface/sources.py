"""Reads parts of a checkpoint's tensors, and keeps none of the file in memory."""

import json
import mmap
import os
import struct
import zlib
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

_PASS_BYTES = 1 << 20  # that a checksum reads at a time
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U8": torch.uint8,
}


class FileTensor:
    """A tensor in a safetensors file, which is read by indexing it.

    The library's own slices either read the whole tensor or leave its pages mapped, and both count
    as the process's memory. Here each read has a mapping of its own, which ends with it.
    """

    def __init__(self, path: str, start: int, entry: dict[str, Any]) -> None:
        self.path, self.shape = path, torch.Size(entry["shape"])
        self.dtype = _DTYPES[entry["dtype"]]
        self.start, self.end = (start + offset for offset in entry["data_offsets"])

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __getitem__(self, index: Any) -> Tensor:
        lead = self.start % mmap.ALLOCATIONGRANULARITY
        with open(self.path, "rb") as file:
            size, offset = self.end - self.start + lead, self.start - lead
            mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=offset)
        whole = torch.frombuffer(mapping, dtype=self.dtype, offset=lead).view(self.shape)
        # Old files do not align their tensors.
        return whole[index].clone() if self.start % self.dtype.itemsize else whole[index]

    def crc(self) -> int:
        """The CRC-32 of its bytes, by a pass that leaves none of them in the page cache."""
        crc, band = 0, memoryview(bytearray(min(_PASS_BYTES, self.end - self.start)))
        with open(self.path, "rb", buffering=0) as file:
            for start in range(self.start, self.end, _PASS_BYTES):
                size = os.preadv(file.fileno(), [band[: self.end - start]], start)
                crc = zlib.crc32(band[:size], crc)
                # Linux drops only whole folios, so each call covers the earlier bands too.
                done = start + size - self.start
                os.posix_fadvise(file.fileno(), self.start, done, os.POSIX_FADV_DONTNEED)
        return crc


def open_safetensors(path: str) -> dict[str, Any]:
    """Each tensor as something to index. Nothing is read yet."""
    try:
        checked = safe_open(path, framework="pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short ({error})") from None
    with open(path, "rb") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(size))
    return {
        key: FileTensor(path, 8 + size, header[key])
        if header[key]["dtype"] in _DTYPES and 0 not in header[key]["shape"]
        else checked.get_slice(key)
        for key in checked.keys()  # noqa: SIM118  (not a dict)
    }
