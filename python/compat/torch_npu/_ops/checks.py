"""Checks of arguments that a formula would otherwise broadcast, truncate or promote."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_floats(name: str, *tensors: Tensor) -> None:
    for own in tensors:
        if not own.is_floating_point():
            raise RuntimeError(f"{name} takes floating-point tensors, not {own.dtype}")


def check_shape(name: str, argument: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if list(tensor.shape) != list(shape):
        raise RuntimeError(
            f"{name}: {argument} should have shape {list(shape)}, not {list(tensor.shape)}"
        )


def check_even(name: str, tensor: Tensor, dim: int) -> None:
    if tensor.size(dim) % 2:
        raise RuntimeError(f"{name}: dimension {dim} should be even, not {tensor.size(dim)}")


def check_rank(name: str, argument: str, tensor: Tensor, rank: int) -> None:
    if tensor.dim() != rank:
        raise RuntimeError(
            f"{name}: {argument} should have {rank} dimensions, not shape {list(tensor.shape)}"
        )


def check_indices(name: str, argument: str, tensor: Tensor, rank: int | None = None) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"{name}: {argument} should be int32 or int64, not {tensor.dtype}")
    if rank is not None:
        check_rank(name, argument, tensor, rank)


def check_one_device(name: str, *tensors: Tensor | None) -> None:
    """Indexing would take indices from the CPU, and a graph would not follow them."""
    devices = [own.device for own in tensors if own is not None]
    for device in devices:
        if device != devices[0]:
            raise RuntimeError(
                f"{name}: expected all tensors to be on the same device, "
                f"but found {devices[0]} and {device}"
            )
