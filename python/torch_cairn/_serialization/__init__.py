"""Keeps saving and loading within a RAM budget, and keeps the tensors of a file that is saved over.

Nothing is wrapped until there is a budget, and the wrappers step aside when it is lifted.
"""

import functools
import os

from torch_cairn import _C
from torch_cairn._import_hooks import after_import
from torch_cairn._serialization import (
    device_maps,
    legacy,
    loading,
    mapped_bytes,
    overwriting,
    safetensors_file,
    wrapping,
    zip_file,
)


@functools.cache
def _wrap_pytorch() -> None:
    for part in (zip_file, legacy, loading, mapped_bytes, overwriting):
        part.register()


@functools.cache
def _wrap_all() -> None:
    _wrap_pytorch()
    _C.watch_truncations()
    after_import("safetensors.torch", safetensors_file.register)
    after_import("transformers.trainer", loading.wrap_trainer)
    after_import("accelerate.accelerator", loading.wrap_accelerate)
    after_import("accelerate.utils.modeling", device_maps.register)


def follow_budget() -> None:
    """Call this once the runtime has started, whenever its budget may have changed."""
    wrapping.is_on = _C.has_ram_budget()
    if wrapping.is_on:
        _wrap_all()


def register() -> None:
    """The runtime reads the variable only when it starts, which may be inside `torch.load`.

    The other libraries wait until then: one of them may be half imported, and importing PyTorch.
    """
    if os.environ.get("CAIRN_RAM_BUDGET"):
        wrapping.is_on = True
        _wrap_pytorch()
