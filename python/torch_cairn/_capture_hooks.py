"""Tells libraries about npu captures, where they ask only about CUDA's."""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_pre_hook,
)

from torch_cairn import _C

# Set by a trace that follows the optimisers' numbers by itself.
optimizer_check: ContextVar[Callable[[torch.optim.Optimizer], None] | None] = ContextVar(
    "optimizer_check", default=None
)


def _is_capturing() -> bool:
    return not torch.compiler.is_compiling() and _C.is_capturing()


class _AlsoForNpu:
    def __init__(self, original: Callable[[], bool]) -> None:
        self.original = original

    def __call__(self) -> bool:
        return self.original() or _is_capturing()


def _tell_transformers() -> None:
    """It then avoids `.item()`. Only its own question changes, and `torch.cuda` is left alone."""
    module = sys.modules.get("transformers.utils.import_utils")
    question = getattr(module, "is_cuda_stream_capturing", None)
    if question is not None and not isinstance(question, _AlsoForNpu):
        vars(module)["is_cuda_stream_capturing"] = _AlsoForNpu(question)


def _check_optimizer(optimizer: torch.optim.Optimizer, *arguments: object) -> None:
    """Any other optimiser counts its steps on the CPU, so every replay would be the same step."""
    if check := optimizer_check.get():
        check(optimizer)
    elif _is_capturing() and not all(
        group.get("capturable", True) or group.get("fused") for group in optimizer.param_groups
    ):
        raise RuntimeError(
            f"Attempting NPU graph capture of step() for an instance of {type(optimizer).__name__} "
            "but param_groups' capturable is False."
        )


def has_global_optimizer_hooks() -> bool:
    """Other than Cairn's own."""
    hooks = [*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()]
    return hooks not in ([], [_check_optimizer])


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


def before_capture() -> None:
    """The adapter calls this, so a process that never captures is never changed."""
    _tell_transformers()
    _watch_optimizers()
