"""Checks of arguments that a formula would otherwise broadcast, truncate or promote."""

from collections.abc import Sequence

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
