"""A storage in PyTorch's legacy format, which `pickle` uses too: a count, and then the elements."""

import struct
from functools import partial
from typing import IO, Any

from torch import UntypedStorage

from torch_cairn._serialization.slices import Staging, bytes_of, write_all
from torch_cairn._serialization.wrapping import Function, wrap

_COUNT = struct.Struct("<q")
_SMALL_BYTES = 64 << 10  # PyTorch's own copy of this much costs less than a new mapping


def _is_sliced(storage: UntypedStorage, file: object) -> bool:
    is_large = storage.nbytes() > _SMALL_BYTES
    return is_large and storage.device.type == "npu" and not isinstance(file, int)


def _write(
    stock: Function, storage: UntypedStorage, file: Any, has_fd: bool, counts: bool, item_size: int
) -> None:
    if not _is_sliced(storage, file):
        stock(storage, file, has_fd, counts, item_size)
        return
    if counts:
        write_all(file, _COUNT.pack(storage.nbytes() // item_size))
    for data in Staging().read(bytes_of(storage)):
        write_all(file, data)
    if has_fd:
        file.flush()  # PyTorch writes other storages straight to the descriptor


def _read_into(file: IO[bytes], target: memoryview) -> None:
    while target:
        data = file.read(min(len(target), _SMALL_BYTES))
        if not data:
            raise RuntimeError("the file ends inside a tensor, so it is damaged or incomplete")
        target[: len(data)] = data
        target = target[len(data) :]


def _read(
    stock: Function,
    storage: UntypedStorage,
    file: Any,
    offset: int | None,
    has_fd: bool,
    item_size: int,
) -> Any:
    if not _is_sliced(storage, file):
        return stock(storage, file, offset, has_fd, item_size)
    if offset is not None:
        file.seek(offset)
    count = memoryview(bytearray(_COUNT.size))
    _read_into(file, count)
    if (size := _COUNT.unpack(count)[0] * item_size) != storage.nbytes():
        raise RuntimeError(
            f"the file has {size} bytes for a storage of {storage.nbytes()}, so it is damaged"
        )
    Staging().fill(bytes_of(storage), partial(_read_into, file))
    return storage


def register() -> None:
    wrap(UntypedStorage, "_write_file", _write)
    wrap(UntypedStorage, "_set_from_file", _read)
