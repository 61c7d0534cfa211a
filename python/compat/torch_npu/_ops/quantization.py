"""Ops that round activations to integers. None has a gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_cairn._quantization.foreign.encodings import INT4, Dtype, dtype_in, encode_scale
from torch_npu._missing import refuse_given
from torch_npu._ops.checks import check_floats, check_indices, check_shape
from torch_npu._ops.groups import RowGroups
from torch_npu._ops.integers import integer_range, quantize_rows, rescale
from torch_npu._ops.library import operator, self_operator
from torch_npu._ops.norms import npu_rms_norm
from torch_npu._ops.programs import widened

_LEAST_SCALE = 1e-12  # of an asymmetric row whose values are all the same

_DYNAMIC = (
    "(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None,"
    ' str quant_mode="pertoken", float dst_type_max=0.0)'
)


def _smoothing(name: str, x: Tensor, scales: Tensor | None, ends: Tensor | None) -> Tensor | None:
    """Checks a dynamic quantisation's tensors, and gives the factors that broadcast to `x`."""
    check_floats(name, x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise RuntimeError(f"{name}: the rows of {list(x.shape)} have no values")
    if scales is None:
        if ends is not None:
            raise RuntimeError(f"{name}: group_index needs smooth_scales")
        return None
    if ends is None:
        check_shape(name, "smooth_scales", scales, x.shape[-1:])
        return scales
    check_indices(name, "group_index", ends, 1)
    check_shape(name, "smooth_scales", scales, [ends.shape[0], x.shape[-1]])
    return RowGroups(ends, x.numel() // x.shape[-1]).spread(scales).view(x.shape)


def _is_per_tensor(name: str, quant_mode: str, dst_type_max: float) -> bool:
    if quant_mode not in ("pertoken", "pertensor"):
        raise NotImplementedError(f"Cairn's {name} does not take quant_mode={quant_mode!r}")
    refuse_given(name, dst_type_max=bool(dst_type_max))
    return quant_mode == "pertensor"


@operator(_DYNAMIC + " -> (Tensor, Tensor)")
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: Dtype | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Integers `y`, and a scale for each row, with `y * scale` close to `input * smooth_scales`."""
    name = "npu_dynamic_quant"
    dtype = dtype_in(name, "dst_type", dst_type, torch.int8, INT4)
    smoothing = _smoothing(name, input, smooth_scales, group_index)
    if not _is_per_tensor(name, quant_mode, dst_type_max):
        return quantize_rows(input, smoothing, dtype)
    x = input if smoothing is None else widened(input) * smoothing
    y, scale = quantize_rows(x.reshape(1, -1), None, dtype)
    return y.view(*x.shape[:-1], -1), scale


@operator(_DYNAMIC + " -> (Tensor, Tensor, Tensor)")
def npu_dynamic_quant_asymmetric(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: Dtype | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `npu_dynamic_quant`, with an offset too: `(y - offset) * scale` is close to the input."""
    name = "npu_dynamic_quant_asymmetric"
    dtype = dtype_in(name, "dst_type", dst_type, torch.int8, INT4)
    smoothing = _smoothing(name, input, smooth_scales, group_index)
    x = (widened(input) if smoothing is None else widened(input) * smoothing).detach()
    rows = x.reshape(1, -1) if _is_per_tensor(name, quant_mode, dst_type_max) else x
    (least, most), peak = integer_range(dtype), rows.amax(-1)
    scale = ((peak - rows.amin(-1)) / (most - least)).clamp(min=_LEAST_SCALE)
    offset = most - peak / scale
    spread = (*scale.shape, 1) if rows is x else (1,)
    y = rescale(x, dtype, scale=scale.view(spread), shift=offset.view(spread), divides=True)
    return y, scale.float(), offset.float()


def _along(name: str, argument: str, factor: Tensor, x: Tensor, axis: int) -> Tensor:
    """One value, a vector along `axis`, or a tensor of x's rank, as one that broadcasts to `x`."""
    if factor.numel() == 1:
        return factor.view(())
    if factor.dim() == 1:
        check_shape(name, argument, factor, [x.size(axis)])
        return factor.view(factor.shape[0], *[1] * (x.dim() - 1 - axis % x.dim()))
    sizes = zip(factor.shape, x.shape, strict=False)
    if factor.dim() != x.dim() or any(own not in (1, size) for own, size in sizes):
        raise RuntimeError(
            f"{name}: {argument} {list(factor.shape)} does not broadcast to {list(x.shape)}"
        )
    return factor


@self_operator(
    "(Tensor input, Tensor scales, Tensor? zero_points, int dtype, int axis=1, bool div_mode=True)"
    " -> Tensor"
)
def npu_quantize(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: Dtype,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    """`input / scales + zero_points` as integers. Without `div_mode` the scales multiply."""
    name = "npu_quantize"
    check_floats(name, input, scales)
    dtype = dtype_in(name, "dtype", dtype, torch.int8, torch.uint8, torch.int32, INT4)
    if not div_mode and axis > -2:  # a card's kernel for this mode knows only the last two axes
        axis = -1
    scales = _along(name, "scales", scales, input, axis)
    if zero_points is not None:
        zero_points = _along(name, "zero_points", zero_points, input, axis)
    return rescale(input, dtype, scale=scales, shift=zero_points, divides=div_mode)


@operator("(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor")
def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0
) -> Tensor:
    """The int64 form of a product's scale and offset. It keeps the scale's top 19 bits."""
    check_floats("npu_trans_quant_param", scale)
    if round_mode not in (None, 0, 1):
        raise RuntimeError(f"npu_trans_quant_param: round_mode is 0 or 1, not {round_mode}")
    return encode_scale(scale.detach().float(), offset, bool(round_mode))


def _add_and_normalize(
    name: str, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float, **vectors: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The norm in float32 with any `beta`, and the sum. A vector is like `gamma`, or [1]."""
    check_floats(name, x1, x2)
    check_shape(name, "x2", x2, x1.shape)
    for argument, own in vectors.items():
        if own is not None and own.shape != (1,):
            check_shape(name, argument, own, gamma.shape)
    total = (x1 + x2).to(x1.dtype).contiguous()
    y, beta = npu_rms_norm(widened(total.detach()), gamma.detach(), epsilon)[0], vectors["beta"]
    return y if beta is None else y + beta, total


@operator(
    "(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1, Tensor? zero_points1, Tensor? beta=None,"
    " Tensor? scales2=None, Tensor? zero_points2=None, *, int axis=-1, float epsilon=1e-06,"
    " bool div_mode=True, int? dst_type=None) -> (Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None = None,
    beta: Tensor | None = None,
    scales2: Tensor | None = None,
    zero_points2: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-6,
    div_mode: bool = True,
    dst_type: Dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The RMS norm of `x1 + x2` as `npu_quantize` rounds it with each scale, and then that sum."""
    name = "npu_add_rms_norm_quant"
    dtype = dtype_in(name, "dst_type", dst_type, torch.int8)
    refuse_given(name, axis=axis not in (-1, x1.dim() - 1))
    scales = {"scales1": scales1, "scales2": scales2}
    zero_points = {"zero_points1": zero_points1, "zero_points2": zero_points2}
    y, total = _add_and_normalize(name, x1, x2, gamma, epsilon, beta=beta, **scales, **zero_points)
    y1 = rescale(y, dtype, scale=scales1, shift=zero_points1, divides=div_mode)
    if scales2 is None:
        return y1, torch.zeros_like(y1), total
    return y1, rescale(y, dtype, scale=scales2, shift=zero_points2, divides=div_mode), total


@operator(
    "(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? smooth_scale1=None,"
    " Tensor? smooth_scale2=None, Tensor? beta=None, float epsilon=1e-6, bool[2] output_mask=[],"
    " ScalarType? y_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: Sequence[bool] = (),
    y_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`y1, y2, x1 + x2, scale1, scale2`: two `npu_dynamic_quant`s of that sum's RMS norm.

    One that `output_mask` leaves out is empty. By default the second needs a `smooth_scale2`.
    """
    name = "npu_add_rms_norm_dynamic_quant"
    dtype = dtype_in(name, "y_dtype", y_dtype, torch.int8, INT4)
    wanted = output_mask or (True, smooth_scale2 is not None)
    if len(wanted) != 2:
        raise RuntimeError(f"{name}: output_mask should have two values, not {len(wanted)}")
    smoothing = {"smooth_scale1": smooth_scale1, "smooth_scale2": smooth_scale2}
    y, total = _add_and_normalize(name, x1, x2, gamma, epsilon, beta=beta, **smoothing)
    stored = torch.int32 if dtype == INT4 else dtype
    (y1, scale1), (y2, scale2) = [
        quantize_rows(y, own, dtype)
        if is_wanted
        else (y.new_empty(0, dtype=stored), y.new_empty(0, dtype=torch.float32))
        for own, is_wanted in zip(smoothing.values(), wanted, strict=True)
    ]
    return y1, y2, total, scale1, scale2
