"""Writers that empty a file from outside Python, where the audit hook does not see them.

Tensors may still be read from their files after the budget is lifted, so these never step aside.
"""

import functools
import os
from typing import Any

import torch

from torch_cairn import _C


def _release_first(owner: type, name: str) -> None:
    """Wraps a method whose first argument may be a path."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def release_and_write(self: object, *args: Any, **kwargs: Any) -> Any:
        target = args[0] if args else kwargs.get("filename", kwargs.get("file_name"))
        if isinstance(target, str | bytes):
            _C.release_file(os.fsencode(target))
        return stock(self, *args, **kwargs)

    setattr(owner, name, release_and_write)


def register() -> None:
    _release_first(torch._C.PyTorchFileWriter, "__init__")
    _release_first(torch._C.ScriptModule, "save")
    _release_first(torch._C.ScriptFunction, "save")
