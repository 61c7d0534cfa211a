"""`torch.compile` on npu. Inductor prepares and caches each graph, and Cairn's compiler runs it."""

import importlib
import warnings

import torch

# The backend leans on Inductor's insides, which differ in earlier releases.
IS_SUPPORTED = torch.__version__ >= "2.14"


def load() -> None:
    if IS_SUPPORTED:
        importlib.import_module("torch_cairn._compile.backend")
    else:
        warnings.warn("torch.compile takes npu tensors from PyTorch 2.14 on", stacklevel=2)
