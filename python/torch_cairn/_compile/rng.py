"""Activation checkpointing's pair of higher-order ops, which know only PyTorch's own devices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_cairn import npu


def _device_in(arguments: object) -> torch.device:
    given = (getattr(leaf, "device", leaf) for leaf in tree_leaves(arguments))
    on_npu = (device for device in given if getattr(device, "type", None) == "npu")
    return next(on_npu, torch.device("npu"))


def run_and_save_rng_state(op: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    return npu.get_rng_state(_device_in((kwargs, args))), op(*args, **kwargs)


def run_with_rng_state(state: Tensor, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    device = _device_in((kwargs, args))
    with torch.random.fork_rng([device], device_type="npu"):
        npu.set_rng_state(state, device)
        return op(*args, **kwargs)
