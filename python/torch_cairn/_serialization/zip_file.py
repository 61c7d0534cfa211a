"""`torch.save` in its default format. PyTorch pickles, and hands each record to `_Writer`."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from torch import UntypedStorage, serialization

from torch_cairn._serialization.archive import Archive
from torch_cairn._serialization.slices import Staging, bytes_of
from torch_cairn._serialization.wrapping import Function, wrap

_NO_NAME = "archive"  # PyTorch's folder inside a file that it has no name for


class _Thread(threading.local):
    awaits_record = False  # PyTorch's next `storage.cpu()` is for a `_Writer`


_thread = _Thread()


def _to_cpu(stock: Function, storage: UntypedStorage) -> Any:
    return storage if _thread.awaits_record and storage.device.type == "npu" else stock(storage)


class _Writer:
    def __init__(self, archive: Archive) -> None:
        self._archive, self._staging = archive, Staging()

    def write_record(self, name: str, data: str | bytes | UntypedStorage, size: int) -> None:
        _thread.awaits_record = False
        if isinstance(data, UntypedStorage):
            self._archive.add(name, size, self._staging.read(bytes_of(data)))
        else:
            self._archive.add(name, size, [data.encode() if isinstance(data, str) else data])
        _thread.awaits_record = True  # the first record is the pickle, so no user's code follows


@contextmanager
def _write_to_file(file: IO[bytes], folder: str) -> Iterator[_Writer]:
    from torch.utils.serialization import config

    options = serialization.get_crc32_options(), config.save.storage_alignment
    archive = Archive(file, folder, *options)
    try:
        with config.patch({"save.use_pinned_memory_for_d2h": False}):  # type: ignore[attr-defined]
            yield _Writer(archive)
    finally:
        _thread.awaits_record = False
    archive.finish()


@contextmanager
def _write_to_path(file: IO[bytes], path: str, folder: str) -> Iterator[_Writer]:
    try:
        with file, _write_to_file(file, folder) as writer:
            yield writer
    except OSError as error:  # PyTorch's writer gives this type
        raise RuntimeError(f"cannot write {path}: {error}") from error


def _folder_in(path: str) -> str:
    if not path.isascii():
        return _NO_NAME
    name = os.path.basename(path.replace("\\", "/"))
    return name.rpartition(".")[0] if "." in name else name


def _open_writer(stock: Function, target: Any) -> Any:
    """Whatever cannot be written is left to PyTorch, for its own error."""
    has_data = not serialization._serialization_tls.skip_data
    if not isinstance(target, str):
        can_write = callable(getattr(target, "write", None))
        return _write_to_file(target, _NO_NAME) if has_data and can_write else stock(target)
    folder = _folder_in(target)
    if not (has_data and folder):
        return stock(target)
    try:
        file = open(target, "wb")  # noqa: SIM115  (`_write_to_path` closes it)
    except OSError:
        return stock(target)
    return _write_to_path(file, target, folder)


def register() -> None:
    wrap(serialization, "_open_zipfile_writer", _open_writer)
    wrap(UntypedStorage, "cpu", _to_cpu)
