"""safetensors' `save_file`, which would first copy every tensor to the CPU."""

import json
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import torch
from torch import Tensor

from torch_cairn import _C
from torch_cairn._serialization.slices import Staging, bytes_of
from torch_cairn._serialization.wrapping import Function, wrap_in_place

_LENGTH = struct.Struct("<Q")  # of the header, which is padded to a multiple of this size
_METADATA = "__metadata__"
_FIRST_TO_RENAME = (0, 8)  # earlier releases write a file in place, from outside Python


def _library() -> Any:
    return sys.modules["safetensors.torch"]


def _is_plain(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and value.layout == torch.strided
        and value.device.type in ("cpu", "npu")
    )


def _header(tensors: dict[str, Tensor], metadata: object) -> dict[str, Any]:
    """safetensors gives the order and the dtypes' names, for tensors of one element."""
    samples = {
        name: torch.empty([1] * tensor.dim(), dtype=tensor.dtype, device="cpu")
        for name, tensor in tensors.items()
    }
    sample = _library().save(samples, metadata)
    header: dict[str, Any] = json.loads(sample[_LENGTH.size :][: _LENGTH.unpack_from(sample)[0]])
    end = 0
    for name, entry in header.items():
        if name != _METADATA:
            tensor = tensors[name]
            # An element that packs several values counts as that many.
            entry["shape"] = [a * b for a, b in zip(entry["shape"], tensor.shape, strict=True)]
            entry["data_offsets"] = [end, end + tensor.nbytes]
            end += tensor.nbytes
    return header


def _write(file: IO[bytes], header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH.size)
    file.write(_LENGTH.pack(len(text)) + text)
    staging = Staging()
    for name in header:
        if name != _METADATA:
            tensor = tensors[name].detach()
            if not tensor.is_cpu:
                tensor = tensor.resolve_conj().resolve_neg()
            start = int(tensor.storage_offset()) * tensor.itemsize
            for data in staging.read(bytes_of(tensor.untyped_storage())[start:][: tensor.nbytes]):
                file.write(data)


@contextmanager
def _replacing(stock: Function, path: str) -> Iterator[IO[bytes]]:
    """The old file stays whole until the new one is, and lives on for tensors that read it."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as file:
            yield file
        return
    draft = os.path.join(os.path.dirname(path), f".tmp{os.urandom(8).hex()}")
    try:
        stock({}, draft)  # which gives it the permissions that safetensors chooses
        with open(draft, "wb") as file:
            yield file
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.remove(draft)


def _save_whole(stock: Function, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
    release = tuple(map(int, sys.modules["safetensors"].__version__.split(".")[:2]))
    if release < _FIRST_TO_RENAME:
        _C.release_file(os.fsencode(filename))
    return stock(tensors, filename, *args, **kwargs)


def _save_file(
    stock: Function, tensors: Any, filename: Any, metadata: Any = None, **others: Any
) -> Any:
    """What safetensors would refuse is left to it, for its own error."""
    is_known = not others and isinstance(tensors, dict) and all(map(_is_plain, tensors.values()))
    if not is_known or _METADATA in tensors or all(value.is_cpu for value in tensors.values()):
        return _save_whole(stock, tensors, filename, metadata, **others)
    if strided := {name: value for name, value in tensors.items() if not value.is_contiguous()}:
        return _save_whole(stock, strided | tensors, filename, metadata)  # before it copies any
    if any(len(names) > 1 for names in _library()._find_shared_tensors(tensors)):
        return _save_whole(stock, tensors, filename, metadata)
    header, path = _header(tensors, metadata), os.fsdecode(filename)
    try:
        with _replacing(stock, path) as file:
            _write(file, header, tensors)
    except OSError as error:
        raise sys.modules["safetensors"].SafetensorError(f"cannot write {path}: {error}") from error
    return None


def register() -> None:
    wrap_in_place(_library().save_file, _save_file)
