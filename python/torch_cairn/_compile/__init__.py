"""`torch.compile` on npu. Inductor prepares and caches each graph, and Cairn's compiler runs it."""

import importlib
import warnings
from functools import partial
from typing import Any

import torch

from torch_cairn._compile import choice
from torch_cairn._import_hooks import after_import

# The backend leans on Inductor's insides, which differ in earlier releases.
IS_SUPPORTED = torch.__version__ >= "2.14"


def _load_backend() -> None:
    if IS_SUPPORTED:
        importlib.import_module("torch_cairn._compile.backend")
    else:
        warnings.warn("torch.compile takes npu tensors from PyTorch 2.14 on", stacklevel=2)


def _add_options() -> None:
    if IS_SUPPORTED:
        choice.add_options()


def _extend_dynamo() -> None:
    if IS_SUPPORTED:
        importlib.import_module("torch_cairn._compile.interface")
        importlib.import_module("torch_cairn._compile.trace_rules")


def _run_decomposition(op: Any, *arguments: Any, **options: Any) -> Any:
    return op.py_kernels[torch._C.DispatchKey.Autograd](*arguments, **options)


def _keep_recurrent_decompositions() -> None:
    """PyTorch traces recurrent layers by Python code that keeps sizes symbolic. The device's own
    kernels would take its place."""
    aten = torch.ops.aten
    for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
        for op in (layer.input, layer.data):
            op.py_impl(torch._C.DispatchKey.AutogradPrivateUse1)(partial(_run_decomposition, op))


def register() -> None:
    """Dynamo and Inductor take seconds to import, so each is extended only once it is there."""
    _keep_recurrent_decompositions()
    after_import("torch._inductor.config", _add_options)
    after_import("torch._dynamo", _extend_dynamo)
    after_import("torch._inductor.compile_fx", _load_backend)
