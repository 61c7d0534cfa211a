"""The forms of SwiGLU that come between an expert's two matmuls."""

import torch
from torch import Tensor

from torch_cairn._quantization.foreign.encodings import Dtype, dtype_in
from torch_npu._missing import refuse_given
from torch_npu._ops.activations import npu_swiglu
from torch_npu._ops.checks import check_even, check_floats, check_indices, check_shape
from torch_npu._ops.grouped_matmul import npu_grouped_matmul
from torch_npu._ops.groups import RowGroups
from torch_npu._ops.integers import quantize_rows, rescale, scale_sums
from torch_npu._ops.library import operator
from torch_npu._ops.programs import widened

_DEQUANT = "npu_dequant_swiglu_quant"


def _groups(name: str, counts: Tensor, rows: int) -> RowGroups:
    check_indices(name, "group_index", counts, 1)
    return RowGroups(counts.cumsum(0), rows)


@operator(
    "(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, float limit=7.0,"
    " float bias=1.0, bool interleaved=True) -> Tensor"
)
def npu_clipped_swiglu(
    x: Tensor,
    *,
    group_index: Tensor | None = None,
    dim: int = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor:
    """gpt-oss's `gate * sigmoid(alpha * gate) * (value + bias)`, with both clipped to `limit`.

    A row is the axes from `dim` on. Its gates are the even elements, or its first half.
    """
    name = "npu_clipped_swiglu"
    check_floats(name, x)
    check_even(name, x, dim)
    dim %= x.dim()
    rows = x[None].flatten(dim + 1).flatten(0, dim)
    half = rows.shape[1] // 2
    gate, value = (
        (rows[:, 0::2], rows[:, 1::2]) if interleaved else (rows[:, :half], rows[:, half:])
    )
    gate, value = widened(gate).clamp(max=limit), widened(value).clamp(-limit, limit)
    y = (gate * (alpha * gate).sigmoid() * (value + bias)).to(x.dtype)
    if group_index is not None:
        y = _groups(name, group_index, y.shape[0]).fill_rest(y)
    return y.reshape(*x.shape[:dim], x.shape[dim] // 2, *x.shape[dim + 1 :]).contiguous()


def _by_row(
    name: str, table: Tensor | None, width: int, counts: Tensor | None, groups: RowGroups | None
) -> Tensor | None:
    """For each group, or for all rows, it has one value or one for each column."""
    if table is None:
        return None
    count = 1 if counts is None else counts.shape[0]
    if table.shape not in ((count, 1), (count,)) and not (count == 1 and table.shape == (width,)):
        check_shape(_DEQUANT, name, table, [count, width])
    table = table.reshape(count, -1)
    return table if groups is None else groups.spread(table)


@operator(
    "(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None, Tensor? bias=None,"
    " Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None,"
    " bool activate_left=False, int quant_mode=0, int? dst_type=None, int? round_mode=None,"
    " int? activate_dim=None, int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702,"
    " float glu_bias=1.0) -> (Tensor, Tensor)"
)
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: Dtype | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Scales an int32 product, applies SwiGLU, and gives int8 rows with their scales.

    `quant_mode` 1 is `npu_dynamic_quant` with `quant_scale` as its smoothing, and 0 is
    `npu_quantize`. `swiglu_mode` 1 is `npu_clipped_swiglu`. `group_index` holds counts of rows.
    """
    dtype = dtype_in(_DEQUANT, "dst_type", dst_type, torch.int8)
    refuse_given(
        _DEQUANT,
        round_mode=round_mode,
        activate_dim=activate_dim not in (None, -1, x.dim() - 1),
        swiglu_mode=swiglu_mode not in (0, 1),
        quant_mode=quant_mode not in (0, 1),
        quant_offset=quant_offset if quant_mode else None,
    )
    check_even(_DEQUANT, x, -1)
    rows, width = x[None].flatten(0, -2), x.shape[-1]
    groups = None if group_index is None else _groups(_DEQUANT, group_index, rows.shape[0])
    if x.dtype == torch.int32:
        if activation_scale is not None:
            activation_scale = activation_scale.reshape(-1, 1)
            check_shape(_DEQUANT, "activation_scale", activation_scale, [rows.shape[0], 1])
        weight_scale = _by_row("weight_scale", weight_scale, width, group_index, groups)
        bias = _by_row("bias", bias, width, group_index, groups)
        rows = scale_sums(rows, torch.float32, weight_scale, activation_scale, bias)
    elif any(own is not None for own in (weight_scale, activation_scale, bias)):
        raise RuntimeError(f"{_DEQUANT}: weight_scale, activation_scale and bias are for int32")
    else:
        check_floats(_DEQUANT, x)

    rows = widened(rows)
    if swiglu_mode:
        y = npu_clipped_swiglu(rows, alpha=glu_alpha, limit=clamp_limit, bias=glu_bias)
    else:
        y = npu_swiglu(rows if activate_left else rows.roll(width // 2, 1))
    quant_scale = _by_row("quant_scale", quant_scale, width // 2, group_index, groups)
    if quant_mode:
        y, scales = quantize_rows(y, quant_scale)
    else:
        shift = _by_row("quant_offset", quant_offset, width // 2, group_index, groups)
        y = rescale(y, dtype, scale=quant_scale, shift=shift, divides=True)
        scales = y.new_zeros(y.shape[0], dtype=torch.float32)
    if groups is not None:
        y, scales = groups.fill_rest(y), groups.fill_rest(scales)
    return y.view(*x.shape[:-1], width // 2), scales.view(x.shape[:-1])


@operator(
    "(Tensor x, Tensor weight, Tensor group_list, Tensor weight_scale, Tensor x_scale, *,"
    " Tensor? bias=None, Tensor? offset=None) -> (Tensor, Tensor, Tensor)"
)
def npu_grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    *,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_grouped_matmul` by the groups' ends, `npu_swiglu`, and `npu_dynamic_quant`.

    The third result is an offset of zero.
    """
    refuse_given("npu_grouped_matmul_swiglu_quant", bias=bias, offset=offset)
    (product,) = npu_grouped_matmul(
        [x],
        [weight],
        scale=[weight_scale],
        per_token_scale=[x_scale],
        group_list=group_list,
        split_item=2,
        output_dtype=torch.float32,
    )
    y, scales = quantize_rows(npu_swiglu(product))
    return y, scales, scales.new_zeros(())
