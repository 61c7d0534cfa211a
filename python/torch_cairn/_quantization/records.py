"""The stored layout: a weight is its packed bytes under its own key, and a record beside them."""

import ctypes
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from torch_cairn import _C
from torch_cairn._quantization.formats import VERSION, Format, packed_shape
from torch_cairn._quantization.weight import QuantizedWeight

SUFFIX = "_format"  # of the record's key
_CHUNK = 1 << 20  # the bytes that are fetched from the device at a time
_crcs = WeakTensorKeyDictionary()  # each with the stamp that its tensor had


def keeps_to_a_budget(device: torch.device) -> bool:
    """Whether a weight on this device may be left in its file. One on meta may yet go to npu."""
    return device.type != "cpu" and not _C.is_forked_child() and _C.has_ram_budget()


def crc_of(packed: Tensor, crc: int = 0, *, through_npu: bool = False) -> int:
    """Continues a CRC-32 over these bytes.

    Under a RAM budget, going `through_npu` reads a mapped tensor from its file, so that none of
    its pages become the process's memory.
    """
    for chunk in packed.reshape(-1).split(_CHUNK):
        on_host = (chunk.to("npu") if through_npu else chunk).cpu().contiguous()
        crc = zlib.crc32((ctypes.c_char * on_host.numel()).from_address(on_host.data_ptr()), crc)
    return crc


def _cached_crc(packed: Tensor) -> int:
    """peft and Trainer ask for the state_dict at every checkpoint, and keep only the adapters.

    Only npu's stamps show every write. A tensor's version misses those through an alias.
    """
    if packed.is_meta:
        return 0
    if packed.device.type != "npu":
        return crc_of(packed)
    stamp = _C.stamp(packed.untyped_storage())
    known, crc = _crcs.get(packed, (None, 0))
    if known != stamp:
        crc = crc_of(packed)
        _crcs[packed] = stamp, crc
    return int(crc)


def remember_crc(packed: Tensor, crc: int) -> None:
    """Spares the first `state_dict()` a pass over a weight that was checked as it loaded."""
    if packed.device.type == "npu":
        _crcs[packed] = _C.stamp(packed.untyped_storage()), crc


def check_version(version: object) -> None:
    if version != VERSION:
        raise ValueError(
            f"the quantised layout has version {version!r}, and this torch_cairn reads version "
            f"{VERSION}; upgrade it, or quantise the float model again"
        )


@contextmanager
def about(key: str) -> Iterator[None]:
    """Names the weight in an error."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {key}: {error}") from None


class Record(NamedTuple):
    format: Format
    rows: int
    columns: int
    transposed: bool
    checksum: int = 0

    @staticmethod
    def of(weight: QuantizedWeight) -> "Record":
        record = Record(weight.format, weight.rows, weight.columns, weight.transposed)
        return record._replace(checksum=record._checksum(_cached_crc(weight.packed)))

    @staticmethod
    def parse(stored: Tensor) -> "Record":
        if stored.dtype != torch.int64 or stored.dim() != 1 or stored.numel() == 0:
            raise ValueError(
                f"its format record is {stored.dtype} of shape {list(stored.shape)}, "
                "where a vector of int64 is expected"
            )
        version, *fields = stored.tolist()
        check_version(version)
        if len(fields) != 10:
            raise ValueError(f"its format record has {len(fields) + 1} numbers, not 11")
        rows, columns, transposed, checksum = fields[6:]
        if transposed not in (0, 1):
            raise ValueError(f"its format record has {transposed} for `transposed`, not 0 or 1")
        record = Record(Format(*fields[:6]), rows, columns, bool(transposed), checksum)
        packed_shape(record.format, rows, columns)
        return record

    def _numbers(self) -> list[int]:
        return [VERSION, *self.format, self.rows, self.columns, int(self.transposed)]

    def _checksum(self, crc: int) -> int:
        return zlib.crc32(struct.pack("<10q", *self._numbers()), crc)

    def as_tensor(self) -> Tensor:
        return torch.tensor([*self._numbers(), self.checksum], dtype=torch.int64, device="cpu")

    def wrap(self, packed: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        """Checks the shape, but not the checksum."""
        return QuantizedWeight(packed, self.format, self.rows, self.columns, dtype, self.transposed)

    def verify(self, crc: int) -> None:
        """Takes the CRC-32 of the packed bytes."""
        if self._checksum(crc) != self.checksum:
            raise ValueError(
                "its bytes or its format do not match its checksum: the file is damaged"
            )
