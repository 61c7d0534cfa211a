"""`torch.compile` on npu. Inductor prepares and caches each graph, and Cairn's compiler runs it."""

import importlib
import warnings

import torch

from torch_cairn._import_hooks import after_import

# The backend leans on Inductor's insides, which differ in earlier releases.
IS_SUPPORTED = torch.__version__ >= "2.14"


def _load_backend() -> None:
    if IS_SUPPORTED:
        importlib.import_module("torch_cairn._compile.backend")
    else:
        warnings.warn("torch.compile takes npu tensors from PyTorch 2.14 on", stacklevel=2)


def _load_trace_rules() -> None:
    if IS_SUPPORTED:
        importlib.import_module("torch_cairn._compile.trace_rules")


def register() -> None:
    """Dynamo and Inductor take seconds to import, so each is extended only once it is there."""
    after_import("torch._dynamo", _load_trace_rules)
    after_import("torch._inductor.compile_fx", _load_backend)
