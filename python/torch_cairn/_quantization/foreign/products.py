"""Linear layers whose weight is `(integer + offset) * scale`, in plain row-major tensors.

int8 weights with a scale a row are read where they lie. Any others need a packed copy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_cairn._quantization.foreign.layouts import Layout

_LARGEST = 127


def through_int8(x: Tensor, product: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a product of int8 rows to float32 ones, each of which it gets as two. Activations
    have outliers, and one int8 under a scale for the whole row would lose the other values, so a
    second int8 holds what the first rounds away."""
    step = (x.abs().amax(-1, keepdim=True) / _LARGEST).clamp(min=torch.finfo(x.dtype).tiny)
    steps = x / step
    high = steps.round()
    low = ((steps - high) * (2 * _LARGEST)).round()
    sums = product(torch.stack([high, low], 1).flatten(0, 1).to(torch.int8)).float()
    return torch.add(sums[0::2], sums[1::2], alpha=1 / (2 * _LARGEST)) * step


def _multiply(x: Tensor, integers: Tensor) -> Tensor:
    return through_int8(x, lambda rows: torch._int_mm(rows, integers))


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, integers: Tensor) -> Tensor:
        return _multiply(x, integers)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Multiply.apply(grad, ctx.saved_tensors[0].t()), None


def finish(y: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """The float32 product of x's rows, as the layer's result."""
    y = y if bias is None else y + bias
    return y.to(x.dtype).view(*x.shape[:-1], y.shape[-1])


def per_row_linear(
    x: Tensor, weight: Tensor, scale: Tensor, offset: Tensor | None, bias: Tensor | None
) -> Tensor:
    """`weight` is int8 [N, K]. `scale` and `offset` have N elements, or one."""
    rows = x.reshape(-1, x.shape[-1]).float()
    y = _Multiply.apply(rows, weight.t()) if rows.requires_grad else _multiply(rows, weight.t())
    if offset is not None:
        y = y + rows.sum(-1, keepdim=True) * offset.flatten()
    return finish(y * scale.flatten(), x, bias)


def per_group_linear(
    x: Tensor,
    layout: Layout,
    parts: tuple[Tensor, ...],
    bias: Tensor | None,
    ends: Tensor | None = None,
) -> Tensor:
    """`parts` are the weight, its scale and any offset, as `layout` describes them.

    A stack of experts takes the `ends` of their rows, and no bias.
    """
    packed = torch.ops.cairn.packed_copy.default([own.detach() for own in parts], *layout)
    rows, bias = layout.shape(parts[0])[0], None if bias is None else bias.to(x.dtype)
    packing = layout.format(*parts[1:])
    y: Tensor = torch.ops.cairn.quantized_linear(x, packed, packing, rows, bias, ends)
    return y.to(x.dtype)  # under autocast too
