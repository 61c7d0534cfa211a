"""Activation checkpointing's pair of higher-order ops, which know only PyTorch's own devices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_cairn import npu


def run_and_save_rng_state(op: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    return npu.get_rng_state(), op(*args, **kwargs)


def run_with_rng_state(state: Tensor, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.random.fork_rng([npu.current_device()], device_type="npu"):
        npu.set_rng_state(state)
        return op(*args, **kwargs)
