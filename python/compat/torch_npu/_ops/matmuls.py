"""Matmuls of integers, and of transposed batches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_cairn._quantization.foreign.encodings import Dtype, check_stored_as, dtype_in
from torch_cairn._quantization.foreign.layouts import from_nibbles, unpacked_weight
from torch_npu._missing import refuse_given
from torch_npu._ops.checks import check_floats, check_shape
from torch_npu._ops.integers import FLOATS, int8_matmul, scale_sums
from torch_npu._ops.library import operator
from torch_npu._ops.programs import widened

_QUANT = "npu_quant_matmul"


def _int8_factors(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    if x1.dtype != x2.dtype or x1.dtype not in (torch.int8, torch.int32):
        raise NotImplementedError(
            f"Cairn's {_QUANT} takes two int8 factors, or two of int4 in int32, not {x1.dtype} "
            f"and {x2.dtype}"
        )
    if x1.dim() < 2 or x2.dim() < 2:
        raise RuntimeError(f"{_QUANT}: the factors need two axes or more")
    if x1.dtype == torch.int32:
        x1 = from_nibbles(x1, -1)
    return x1, unpacked_weight(_QUANT, x2, x1.shape[-1])


def _check_columns(argument: str, own: Tensor | None, sums: Tensor) -> None:
    """It has one value, one for each column, or one for each column of each matrix."""
    if own is None:
        return
    shape, width = own.shape, sums.shape[-1]
    if shape != (width,) and shape not in ((), (1,), (1, 1), (1, width)):
        check_shape(
            _QUANT, argument, own, (*sums.shape[:-2], 1, width) if own.dim() > 2 else (width,)
        )


def _by_token(scale: Tensor, sums: Tensor) -> Tensor:
    """It has one value, one for each row of a matrix, or one for each row of all of them."""
    check_floats(_QUANT, scale)
    if scale.dim() == 1 and (scale.shape[0] == sums.shape[-2] or scale.shape[0] == 1):
        return scale.unsqueeze(1)
    rows = sums.shape[:-1]
    if scale.shape not in ((rows.numel(),), (*rows, 1)):
        check_shape(_QUANT, "pertoken_scale", scale, rows)
    return scale.reshape(*rows, 1)


@operator(
    "(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None,"
    " Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None,"
    " int? pertoken_scale_dtype=None, int? scale_dtype=None, int[]? group_sizes=None,"
    " Tensor? y_scale=None) -> Tensor"
)
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: Dtype | None = None,
    x1_dtype: Dtype | None = None,
    x2_dtype: Dtype | None = None,
    pertoken_scale_dtype: Dtype | None = None,
    scale_dtype: Dtype | None = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    """`(x1 @ x2 + bias) * scale * pertoken_scale + offset`. A float bias is added last instead."""
    refuse_given(_QUANT, group_sizes=any(group_sizes or ()), y_scale=y_scale)
    check_stored_as(_QUANT, "x1_dtype", x1_dtype, x1)
    check_stored_as(_QUANT, "x2_dtype", x2_dtype, x2)
    check_stored_as(_QUANT, "scale_dtype", scale_dtype, scale)
    dtype = dtype_in(_QUANT, "output_dtype", output_dtype, torch.int8, torch.int32, *FLOATS)
    sums = int8_matmul(*_int8_factors(x1, x2))
    _check_columns("scale", scale, sums)
    _check_columns("offset", offset, sums)
    _check_columns("bias", bias, sums)
    if pertoken_scale is not None:
        check_stored_as(_QUANT, "pertoken_scale_dtype", pertoken_scale_dtype, pertoken_scale)
        pertoken_scale = _by_token(pertoken_scale, sums)
    return scale_sums(sums, dtype, scale, pertoken_scale, bias, offset)


@operator(
    "(Tensor input, Tensor weight, *, Tensor? bias=None, Tensor? scale=None, int[]? perm_x1=None,"
    " int[]? perm_x2=None, int[]? perm_y=None, int? batch_split_factor=1) -> Tensor"
)
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
    batch_split_factor: int | None = 1,
) -> Tensor:
    """`bmm` of the permuted factors, itself permuted: to [M, B, N] by default.

    `scale` gives int8 [M, 1, B * N], and a `batch_split_factor` f gives [f, M, B * N / f].
    """
    name, parts = (
        "npu_transpose_batchmatmul",
        1 if batch_split_factor is None else batch_split_factor,
    )
    refuse_given(name, bias=bias)
    check_floats(name, input, weight)
    if scale is not None:
        input, weight = widened(input), widened(weight)
    y = input.permute(*perm_x1 or (0, 1, 2)).bmm(weight.permute(*perm_x2 or (0, 1, 2)))
    y = y.permute(*perm_y or (1, 0, 2))
    if parts < 1 or y.shape[1] % parts or (scale is not None and parts > 1):
        raise RuntimeError(
            f"{name}: batch_split_factor should divide {y.shape[1]}, and be 1 with a scale, not "
            f"{parts}"
        )
    if scale is not None:
        check_shape(name, "scale", scale, [y.shape[1] * y.shape[2]])
        return scale_sums(y, torch.int8, scale.view(y.shape[1:]), None, None).flatten(1)[:, None]
    if parts > 1:
        return torch.stack(y.chunk(parts, 1)).flatten(2).contiguous()
    return y.contiguous()
