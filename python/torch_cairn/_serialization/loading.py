"""`torch.load` without `mmap`: a record that is bound for the device goes there in slices.

PyTorch reads a record before it asks where that goes. So the read gives a placeholder with no
memory, and the step that places it reads the bytes.
"""

import sys
import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, serialization

from torch_cairn import _C
from torch_cairn._serialization.slices import SLICE_BYTES, Staging, bytes_of
from torch_cairn._serialization.wrapping import Function, wrap

# Smaller records, such as an optimiser's step counts, are left to PyTorch.
_SMALL_BYTES = 1024


class _Thread(threading.local):
    is_resuming = False


_thread = _Thread()


class _Reader:
    """Stands in for PyTorch's reader of an archive."""

    def __init__(self, stock: Any) -> None:
        self._stock, self._staging = stock, Staging()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def get_storage_from_record(self, name: str, size: int, kind: type) -> Any:
        if size <= _SMALL_BYTES or size != _C.record_size(self._stock, name):
            return self._stock.get_storage_from_record(name, size, kind)
        placeholder = torch.empty(size, dtype=torch.uint8, device="meta")
        vars(placeholder.untyped_storage())["_read"] = partial(self._read, name, size)
        return placeholder

    def _read(self, name: str, size: int, device: torch.device) -> UntypedStorage:
        if device.type != "npu":
            whole: Tensor = self._stock.get_storage_from_record(name, size, UntypedStorage)
            return whole.untyped_storage()
        storage = UntypedStorage(size, device=device)
        self._staging.fill(bytes_of(storage), _C.open_record(self._stock, name, SLICE_BYTES))
        return storage


def _load(stock: Function, reader: Any, map_location: Any, *args: Any, **kwargs: Any) -> Any:
    """A user's function must be shown the bytes, and so must PyTorch if it has to swap them."""
    order = sys.byteorder.encode()
    is_native = reader.has_record("byteorder") and reader.get_record("byteorder") == order
    if is_native and not callable(map_location):
        reader = _Reader(reader)
    return stock(reader, map_location, *args, **kwargs)


def _restore(stock: Function, storage: UntypedStorage, saved_on: str) -> Any:
    read = vars(storage).get("_read")
    if read is None:
        return stock(storage, saved_on)
    device = stock(UntypedStorage(0, device="cpu"), saved_on).device
    if _thread.is_resuming and device.type == "cpu" and saved_on.startswith("npu"):
        device = torch.device("npu")
    storage = read(device)
    return storage if device.type == "npu" else stock(storage, saved_on)


def _find_restorer(stock: Function, map_location: Any) -> Function:
    return partial(_restore, stock(map_location))


def _resume(stock: Function, *args: Any, **kwargs: Any) -> Any:
    """These callers load a whole optimiser's state onto the CPU, only to copy it to the device."""
    before, _thread.is_resuming = _thread.is_resuming, True
    try:
        return stock(*args, **kwargs)
    finally:
        _thread.is_resuming = before


def wrap_trainer() -> None:
    wrap(sys.modules["transformers.trainer"].Trainer, "_load_optimizer_and_scheduler", _resume)


def wrap_accelerate() -> None:
    wrap(sys.modules["accelerate.accelerator"], "load_accelerator_state", _resume)


def register() -> None:
    wrap(serialization, "_get_restore_location", _find_restorer)
    wrap(serialization, "_load", _load)
