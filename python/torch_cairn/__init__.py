"""Importing this package adds the `npu` device to PyTorch, with `torch.npu` as its module."""

import atexit
import importlib
import sys
from typing import TYPE_CHECKING

import torch
from torch.utils import backend_registration

from torch_cairn import _built_for, _foreign_hooks, _quantizer_hook

_built_for.check()

from torch_cairn import (  # noqa: E402  (another PyTorch may not even load it)
    _C,
    _compile,
    _cuda_ops,
    _dlpack,
    _extensions,
    _hccl,
    _serialization,
    _sharing,
    _storages,
    _sync_batch_norm,
)

if TYPE_CHECKING:
    from torch_cairn._export import export
    from torch_cairn._export.loading import load
    from torch_cairn._optimize import optimize
    from torch_cairn._quantization import quantize
    from torch_cairn._quantization.huggingface.config import (
        QuantizationConfig as QuantizationConfig,
    )

# Imported at first use, since every `import torch` runs this file.
_LAZY = {
    "export": "_export",
    "load": "_export.loading",
    "optimize": "_optimize",
    "quantize": "_quantization",
    "QuantizationConfig": "_quantization.huggingface.config",
}

__version__: str = _C.version


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def _check_pytorch() -> None:
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        raise ImportError(
            f"PyTorch has room for one added device, and another package has added '{owner}'"
        )


def _wait_for_autograd() -> None:
    if npu.is_initialized():
        _C.wait_for_autograd()


def _report_last_error() -> None:
    """Exit drains the queue. An error that it finds there has no caller left to raise in."""
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        return  # Python then ends by that signal, and nothing drains
    if not npu.is_initialized():
        return
    try:
        _C.synchronize_streams()  # not collectives, which another rank may never join
    except (RuntimeError, IndexError) as error:
        print(f"torch_cairn: {error}", file=sys.stderr)


_check_pytorch()
backend_registration.rename_privateuse1_backend("npu")
_C.register()

from torch_cairn import npu  # noqa: E402  (it needs the device to exist)

torch._register_device_module("npu", npu)
for _name, _module in list(sys.modules.items()):
    if _name.startswith(f"{npu.__name__}."):
        sys.modules[_name.replace(__name__, "torch", 1)] = _module
vars(torch.version)["cann"] = "9.0.0+cairn"
for _part in (_cuda_ops, _dlpack, _hccl, _serialization, _sharing, _storages, _sync_batch_norm):
    _part.register()
backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
_compile.register()
_quantizer_hook.register()
_foreign_hooks.register()
_extensions.register()
# A lazy module's parameters refuse every method but these until they have a shape.
vars(torch.nn.parameter)["UninitializedTensorMixin"]._allowed_methods.append(
    vars(torch.Tensor)["npu"]
)
atexit.register(_report_last_error)
atexit.register(_wait_for_autograd)  # runs first

# Not QuantizationConfig, which needs transformers.
__all__ = ["export", "load", "npu", "optimize", "quantize"]
