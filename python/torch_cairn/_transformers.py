"""Tells transformers about npu captures, which it would otherwise break with `.item()`."""

import sys
from collections.abc import Callable

import torch

from torch_cairn import _C


class _AlsoForNpu:
    def __init__(self, original: Callable[[], bool]) -> None:
        self.original = original

    def __call__(self) -> bool:
        return self.original() or (not torch.compiler.is_compiling() and _C.is_capturing())


def report_captures() -> None:
    """Called as each capture begins. Only transformers' own question changes, not `torch.cuda`."""
    module = sys.modules.get("transformers.utils.import_utils")
    question = getattr(module, "is_cuda_stream_capturing", None)
    if question is not None and not isinstance(question, _AlsoForNpu):
        vars(module)["is_cuda_stream_capturing"] = _AlsoForNpu(question)
