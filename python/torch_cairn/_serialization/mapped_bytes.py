"""Keeps safetensors from faulting in the start of each tensor of a file that it has mapped.

It makes each with `torch.asarray(storage)`, which reads `storage[0]` to see if that is a number.
"""

from typing import Any

from torch import UntypedStorage

from torch_cairn import _C
from torch_cairn._serialization.wrapping import Function, wrap


def _item(stock: Function, storage: UntypedStorage, index: object) -> Any:
    if type(index) is int and index == 0 and storage.device.type == "cpu" and storage.nbytes():
        return _C.first_byte(storage)
    return stock(storage, index)


def register() -> None:
    wrap(UntypedStorage, "__getitem__", _item)
