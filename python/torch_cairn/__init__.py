"""Importing this package adds the `npu` device to PyTorch, with `torch.npu` as its module."""

import atexit
import importlib
import sys

import torch
from torch.utils import backend_registration

from torch_cairn import _C

__version__: str = _C.version


def _check_pytorch() -> None:
    if torch.__version__.partition("+")[0] != _C.torch_version.partition("+")[0]:
        raise ImportError(
            f"torch_cairn was built for PyTorch {_C.torch_version}, not {torch.__version__}; "
            "install it again to rebuild it"
        )
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        raise ImportError(
            f"PyTorch has room for one added device, and another package has added '{owner}'"
        )
    if _C.autograd_has_run():
        raise ImportError(
            "import torch_cairn before the first backward(): "
            "PyTorch's autograd counts the devices once, when it first runs"
        )


def _report_last_error() -> None:
    """Exit drains the queue. An error that it finds there has no caller left to raise in."""
    if not npu.is_initialized():
        return
    try:
        npu.synchronize()
    except (RuntimeError, IndexError) as error:
        print(f"torch_cairn: {error}", file=sys.stderr)


_check_pytorch()
backend_registration.rename_privateuse1_backend("npu")
_C.register()

from torch_cairn import npu  # noqa: E402  (it needs the device to exist)

torch._register_device_module("npu", npu)
sys.modules["torch.npu.random"] = npu.random
sys.modules["torch.npu.graphs"] = npu.graphs
sys.modules["torch.npu.memory"] = npu.memory
sys.modules["torch.npu.placement"] = npu.placement
sys.modules["torch.npu.streams"] = npu.streams
backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
if "torch._inductor.codegen.common" in sys.modules:  # it may have looked for backends already
    importlib.import_module("torch_cairn._compile.backend")
atexit.register(_report_last_error)

__all__ = ["npu"]
