"""Depthwise convolution and dropout under the names of CUDA's kernels, and the Kaiser window."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _depthwise(
    x: Tensor,
    weight: Tensor,
    kernel_size: Sequence[int],
    bias: Tensor | None,
    *steps: Sequence[int],
) -> Tensor:
    stride, padding, dilation = steps
    no_padding = [0] * len(kernel_size)
    return torch.convolution(
        x, weight, bias, stride, padding, dilation, False, no_padding, x.shape[1]
    )


def _depthwise_out(*arguments: Any, out: Tensor) -> Tensor:
    result = _depthwise(*arguments)
    return out.resize_(result.shape).copy_(result)


def _masked_scale(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return x * mask * scale


def _fused_dropout(
    x: Tensor, keep: float, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(x, dtype=torch.uint8).bernoulli_(keep, generator=generator)
    return _masked_scale(x, mask, 1 / keep if keep else 0), mask


def _kaiser_window(length: int, periodic: bool = True, beta: float = 12, **options: Any) -> Tensor:
    """PyTorch's has a kernel for the CPU and for CUDA, but takes no device's own."""
    dtype, device = options.get("dtype") or torch.get_default_dtype(), options["device"]
    if length < 0 or not dtype.is_floating_point:
        raise RuntimeError(f"kaiser_window cannot have length {length} and dtype {dtype}")
    half = (length + periodic - 1) / 2
    if length <= 1:
        return torch.ones(length, dtype=dtype, device=device)
    places = torch.arange(length, dtype=torch.float64, device=device) / half - 1
    return ((beta * (1 - places.square()).sqrt()).i0() / places.new_full((), beta).i0()).to(dtype)


COMPOSITE: dict[str, Callable[..., Any]] = {
    "_conv_depthwise2d": _depthwise,
    "conv_depthwise3d": _depthwise,
    "_fused_dropout": _fused_dropout,
    "_masked_scale": _masked_scale,
}
KERNELS: dict[str, Callable[..., Any]] = {"_conv_depthwise2d.out": _depthwise_out}
KERNELS |= {f"kaiser_window{form}": _kaiser_window for form in ("", ".periodic", ".beta")}
