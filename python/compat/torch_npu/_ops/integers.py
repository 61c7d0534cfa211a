"""The steps that quantised ops are made of. Each is one native op, or on the CPU its formula."""

from typing import Any

import torch
from torch import Tensor

from torch_cairn._quantization.foreign.encodings import INT4, decode_offset, decode_scale
from torch_cairn._quantization.foreign.layouts import to_nibbles
from torch_npu._ops.programs import needs_formula, ops, widened

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

# Finding an overload costs as much as a small kernel.
_int8_matmul = ops.int8_matmul.default
_rescale = ops.rescale.default
_quantize_rows = ops.quantize_rows.default


def integer_range(dtype: torch.dtype) -> tuple[int, int]:
    return (-8, 7) if dtype == INT4 else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _saturated(y: Tensor, dtype: torch.dtype) -> Tensor:
    y = y.double() if dtype == torch.int32 else y  # float32 cannot hold the largest
    y = y.nan_to_num().round().clamp(*integer_range(dtype))
    return y.to(torch.int8 if dtype == INT4 else dtype)


def _stored(y: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != INT4:
        return y
    if y.dim() == 0 or y.shape[-1] % 8:
        raise RuntimeError(f"int4 needs a last axis that is a multiple of 8, not {list(y.shape)}")
    return to_nibbles(y)


def is_tracked(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(own is not None and own.requires_grad for own in tensors)


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """The exact int32 product. Leading axes broadcast."""
    if b.dim() == 2 and a.dim() > 2:  # so that the weight is read once
        return int8_matmul(a.flatten(0, -2), b).view(*a.shape[:-1], b.shape[1])
    if not needs_formula(a, b):
        sums: Tensor = _int8_matmul(a, b)
        return sums
    return (a.double() @ b.double()).long().int()


def rescale(
    x: Tensor,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    row_scale: Tensor | None = None,
    shift: Tensor | None = None,
    divides: bool = False,
) -> Tensor:
    """`(x + bias) * scale * row_scale + shift`. Integers are rounded to even, and clamped."""
    tensors = x, bias, scale, row_scale, shift
    if not (needs_formula(*tensors) or is_tracked(*tensors) or dtype == torch.int32):
        if dtype == INT4:
            return _stored(_rescale(*tensors, torch.int8, 4, divides), dtype)
        result: Tensor = _rescale(*tensors, dtype, 8, divides)
        return result
    y = widened(x if bias is None else x + bias)
    if scale is not None:
        y = y / scale.to(y.dtype) if divides else y * scale.to(y.dtype)
    y = y if row_scale is None else y * row_scale.to(y.dtype)
    y = y if shift is None else y + shift.to(y.dtype)
    y = y.contiguous()
    return y.to(dtype) if dtype.is_floating_point else _stored(_saturated(y, dtype), dtype)


def scale_sums(
    sums: Tensor,
    dtype: torch.dtype,
    scale: Tensor | None,
    row_scale: Tensor | None,
    bias: Tensor | None,
    offset: Tensor | None = None,
) -> Tensor:
    """Finishes an int8 product. An int32 bias is added before the scales, and a float one after.

    An int32 result is not scaled, and only an int8 one takes the offset in an int64 scale.
    """
    for name, own, known in (("scale", scale, torch.int64), ("bias", bias, torch.int32)):
        if own is not None and own.dtype != known and own.dtype not in FLOATS:
            raise NotImplementedError(f"Cairn takes a float or {known} {name}, not {own.dtype}")
    if dtype == torch.int32:
        if offset is not None or (bias is not None and bias.dtype != torch.int32):
            raise RuntimeError("an int32 product takes no offset, and only an int32 bias")
        return sums if bias is None else sums + bias
    if scale is None:
        raise RuntimeError(f"an int8 product needs a scale to become {dtype}")
    if offset is None and dtype == torch.int8 and scale.dtype == torch.int64:
        offset = decode_offset(scale)
    if bias is not None and bias.dtype != torch.int32:
        offset = bias if offset is None else widened(bias) + offset
        bias = None
    scale = decode_scale(scale)
    return rescale(sums, dtype, bias=bias, scale=scale, row_scale=row_scale, shift=offset)


def quantize_rows(
    x: Tensor, smoothing: Tensor | None = None, dtype: torch.dtype = torch.int8
) -> tuple[Tensor, Tensor]:
    """Quantises each row of `x * smoothing` symmetrically, and also gives the rows' scales."""
    if is_tracked(x, smoothing):
        x, smoothing = x.detach(), None if smoothing is None else smoothing.detach()
    if not needs_formula(x, smoothing):
        y, scales = _quantize_rows(x, smoothing, 4 if dtype == INT4 else 8)
        return _stored(y, dtype), scales
    wide = widened(x)
    wide = wide if smoothing is None else wide * smoothing.to(wide.dtype)
    scales = wide.abs().amax(-1, keepdim=True) / integer_range(dtype)[1]
    y = rescale(wide, dtype, scale=scales.masked_fill(scales == 0, 1), divides=True)
    return y, scales.squeeze(-1).float()


def _product_shape(a: Tensor, b: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty(*batch, a.shape[-2], b.shape[-1], dtype=torch.int32)


def _rescaled_shape(x: Tensor, *others: Any) -> Tensor:
    dtype, _, _ = others[-3:]
    return x.new_empty(x.shape, dtype=dtype)


def _quantized_shapes(x: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)


torch.library.register_fake("cairn::int8_matmul", _product_shape)
torch.library.register_fake("cairn::rescale", _rescaled_shape)
torch.library.register_fake("cairn::quantize_rows", _quantized_shapes)
