"""Writes a zip archive with the layout of PyTorch's, from records that come in slices.

PyTorch's own writer needs each record whole in memory. Its reader can work offsets out from sizes,
so every field here has the length that it has there.
"""

import io
import struct
import zlib
from collections.abc import Iterable
from typing import IO

import torch

from torch_cairn._serialization.slices import write_all

_MAX_32 = 0xFFFFFFFF  # in a field, it says that the value is in a ZIP64 field
_UTF8_NAME, _HAS_DESCRIPTOR = 0x800, 0x8
_LOCAL_HEADER = struct.Struct("<4s2xH18xHH")  # its checksum and sizes follow the data instead
_CENTRAL_HEADER = struct.Struct("<4s4xH6xIIIHH10xI")
_ID_RECORD = ".data/serialization_id"
_ID_DIGITS = 20  # in each half: a hash of the records' names, and one of their checksums


def _zip64_field(values: list[int]) -> bytes:
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values) if values else b""


class Archive:
    """Until `finish` succeeds the file has no directory, so no reader takes it for an archive."""

    def __init__(self, file: IO[bytes], folder: str, has_checksums: bool, alignment: int) -> None:
        self._file, self._folder = file, folder
        self._has_checksums, self._alignment = has_checksums, alignment
        self._size = 0
        self._directory: dict[str, bytes] = {}
        self._hash_of_checksums = 0

    def _put(self, data: bytes | memoryview) -> None:
        write_all(self._file, data)
        self._size += len(data)

    def add(self, name: str, size: int, slices: Iterable[bytes | memoryview]) -> None:
        path, start = f"{self._folder}/{name}".encode(), self._size
        flags = _UTF8_NAME | (_HAS_DESCRIPTOR if size else 0)
        is_large, far = size >= _MAX_32, [start] * (start >= _MAX_32)
        extra = _zip64_field([size, 0] * is_large + far)
        padding = -(start + _LOCAL_HEADER.size + len(path) + len(extra) + 4) % self._alignment
        extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding
        self._put(_LOCAL_HEADER.pack(b"PK\3\4", flags, len(path), len(extra)) + path + extra)
        crc = 0
        for data in slices:
            self._put(data)
            crc = zlib.crc32(data, crc) if self._has_checksums else 0
        if size:
            layout = "<4sIQQ" if is_large or far else "<4sIII"
            self._put(struct.pack(layout, b"PK\7\10", crc, size, size))
            seed = self._hash_of_checksums
            self._hash_of_checksums ^= (crc + 0x9E3779B9 + (seed << 6) + (seed >> 2)) % 2**64
        extra = _zip64_field([size, size] * is_large + far)
        size, start = min(size, _MAX_32), min(start, _MAX_32)
        fields = (flags, crc, size, size, len(path), len(extra), start)
        self._directory[name] = _CENTRAL_HEADER.pack(b"PK\1\2", *fields) + path + extra

    def _add_closing_records(self) -> None:
        """PyTorch says what they are, by closing an archive of empty records with these names."""
        sample = io.BytesIO()
        writer = torch._C.PyTorchFileWriter(sample)
        for name in self._directory:
            writer.write_record(name, b"", 0)
        writer.write_end_of_file()
        sample.seek(0)
        reader = torch._C.PyTorchFileReader(sample)
        for name in reader.get_all_records():
            if name not in self._directory:
                data = reader.get_record(name)
                if name == _ID_RECORD:
                    data = data[:_ID_DIGITS] + b"%0*d" % (_ID_DIGITS, self._hash_of_checksums)
                self.add(name, len(data), [data])

    def finish(self) -> None:
        self._add_closing_records()
        start, count = self._size, len(self._directory)
        self._put(b"".join(self._directory.values()))
        end, size = self._size, self._size - start
        made_by, needs = 0x31E, 45  # version 3.0 on Unix, and ZIP64's 4.5
        self._put(
            struct.pack("<4sQHH8x4Q", b"PK\6\6", 44, made_by, needs, count, count, size, start)
        )
        self._put(struct.pack("<4s4xQI", b"PK\6\7", end, 1))
        count, size, start = min(count, 0xFFFF), min(size, _MAX_32), min(start, _MAX_32)
        self._put(struct.pack("<4s4xHHII2x", b"PK\5\6", count, count, size, start))
        self._file.flush()
