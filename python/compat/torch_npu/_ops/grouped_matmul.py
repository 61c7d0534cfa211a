"""`npu_grouped_matmul`: its arguments, and how they divide the rows."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from torch_cairn._quantization.foreign.encodings import Dtype, check_stored_as, dtype_in
from torch_cairn._quantization.foreign.layouts import from_nibbles
from torch_npu._missing import refuse_given
from torch_npu._ops.checks import check_floats, check_indices, check_shape
from torch_npu._ops.grouped_products import (
    NAME,
    FloatProducts,
    IntegerProducts,
    PerGroup,
    Products,
    WeightOnlyProducts,
)
from torch_npu._ops.groups import RowGroups, inverse
from torch_npu._ops.integers import FLOATS
from torch_npu._ops.library import operator
from torch_npu._ops.programs import autocast, is_transformed, ops, widened

_UNGROUPED, _BY_ROWS, _BY_DEPTH = -1, 0, 2
_ENDS, _SIZES, _PAIRS = 0, 1, 2

_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    1: functional.relu,
    2: lambda y: functional.gelu(y, approximate="tanh"),
    4: lambda y: y * (1.702 * y).sigmoid(),
    5: functional.silu,
}

_ARGUMENTS = (
    "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,"
    " Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,"
    " Tensor[]? per_token_scale=None, {}? group_list=None, Tensor[]? activation_input=None,"
    " Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None,"
    " {}) -> Tensor[]"
)

Tensors = Sequence[Tensor] | None


def _slices(ends: Sequence[int], length: int) -> list[slice]:
    bounds = [0, *ends]
    if bounds != sorted(bounds) or bounds[-1] > length:
        raise IndexError(f"groups that end at {ends} are out of bounds for {length} rows")
    return [slice(start, end) for start, end in pairwise(bounds)]


def _multiply_each(
    products: Products, x: Sequence[Tensor], row_scales: Sequence[Tensor | None]
) -> list[Tensor]:
    if len(x) != products.weight.count:
        raise RuntimeError(f"{NAME} has {len(x)} groups and {products.weight.count} weights")
    return [products.of_group(i, own, row_scales[i]) for i, own in enumerate(x)]


def _multiply_by_rows(
    products: Products, x: Tensor, row_scale: Tensor | None, ends: Tensor | list[int], joins: bool
) -> list[Tensor]:
    if isinstance(ends, Tensor) and joins and not (is_transformed() or x.is_cpu):
        return [products.of_all(x, row_scale, ends)]
    groups = _slices(ends.tolist() if isinstance(ends, Tensor) else ends, x.shape[0])
    row_scales = [None if row_scale is None else row_scale[group] for group in groups]
    parts = _multiply_each(products, [x[group] for group in groups], row_scales)
    if not joins:
        return parts
    rest = parts[0].new_zeros(x.shape[0] - groups[-1].stop, parts[0].shape[-1])
    return [torch.cat([*parts, rest])]


def _multiply_by_pairs(
    products: Products, x: Tensor, row_scale: Tensor | None, pairs: Tensor
) -> Tensor:
    """Each pair is a weight's number and its count of rows. They come in any order."""
    numbers, sizes, count = pairs[:, 0], pairs[:, 1], products.weight.count
    groups = RowGroups(sizes.cumsum(0), x.shape[0])
    order = groups.fill_rest(groups.spread(numbers), count).argsort(stable=True)
    ends = sizes.new_zeros(count).index_add(0, numbers, sizes).cumsum(0)
    row_scale = None if row_scale is None else row_scale.index_select(0, order)
    (y,) = _multiply_by_rows(products, x.index_select(0, order), row_scale, ends, True)
    return y.index_select(0, inverse(order))


def _multiply_by_depth(products: Products, x: Tensor, ends: Tensor | list[int]) -> Tensor:
    weights = products.weight.tensors
    if not isinstance(products, FloatProducts) or products.bias.tensors or len(weights) != 1:
        raise NotImplementedError("Cairn's group_type 2 takes one float weight and no bias")
    if isinstance(ends, Tensor) and not (is_transformed() or x.is_cpu):
        stack: Tensor = ops.grouped_matmul_by_depth(x, weights[0], ends)
        return stack
    groups = _slices(ends.tolist() if isinstance(ends, Tensor) else ends, x.shape[1])
    return torch.stack([x[:, group] @ weights[0][group] for group in groups])


def _multiply(
    products: Products,
    x: Sequence[Tensor],
    row_scales: Sequence[Tensor | None],
    group_list: Tensor | Sequence[int] | None,
    group_type: int | None,
    group_list_type: int,
    joins: bool,
) -> list[Tensor]:
    if group_list is None or len(x) > 1:
        if group_list is not None and len(group_list) != len(x):
            raise RuntimeError(f"group_list has {len(group_list)} groups, but x has {len(x)}")
        parts = _multiply_each(products, x, row_scales)
        join = torch.stack if group_type == _BY_DEPTH else torch.cat
        return [join(parts)] if joins else parts
    if group_type == _UNGROUPED:
        raise RuntimeError("group_type -1 has no groups, so it takes no group_list")
    if group_list_type == _PAIRS:
        if not isinstance(group_list, Tensor) or group_type == _BY_DEPTH or not joins:
            raise NotImplementedError("Cairn's group_list_type 2 is a tensor that joins rows")
        check_indices(NAME, "group_list", group_list, 2)
        check_shape(NAME, "group_list", group_list, [group_list.shape[0], 2])
        return [_multiply_by_pairs(products, x[0], row_scales[0], group_list)]
    if isinstance(group_list, Tensor):
        check_indices(NAME, "group_list", group_list, 1)
        ends: Tensor | list[int] = group_list.cumsum(0) if group_list_type else group_list
    else:
        ends = list(accumulate(group_list) if group_list_type else group_list)
    if group_type != _BY_DEPTH:
        return _multiply_by_rows(products, x[0], row_scales[0], ends, joins)
    stack = _multiply_by_depth(products, x[0], ends)
    return [stack] if joins else list(stack.unbind())


def _row_scales(x: Sequence[Tensor], scales: Tensors) -> Sequence[Tensor | None]:
    if not scales:
        return [None] * len(x)
    if len(scales) != len(x):
        raise RuntimeError(f"{NAME} has {len(x)} tensors in x and {len(scales)} in per_token_scale")
    check_floats(NAME, *scales)
    for own, rows in zip(scales, x, strict=True):
        if own.shape != (*rows.shape[:-1], 1):
            check_shape(NAME, "per_token_scale", own, rows.shape[:-1])
    return [own.reshape(*rows.shape[:-1], 1) for own, rows in zip(scales, x, strict=True)]


def _check_factors(x: Sequence[Tensor], weight: Sequence[Tensor]) -> None:
    if not x or not weight:
        raise RuntimeError(f"{NAME} needs an x and a weight")
    left, right = x[0].dtype, weight[0].dtype
    if any(own.dtype != left for own in x) or any(own.dtype != right for own in weight):
        raise RuntimeError(f"{NAME}: the tensors of a list should have one dtype")
    floats, integers = (*FLOATS, torch.float64), (torch.int8, torch.int32)
    if not (
        right in (*floats, *integers) if left in floats else left in integers and left == right
    ):
        raise NotImplementedError(f"Cairn's {NAME} does not multiply {left} by {right}")


@operator(
    ".List"
    + _ARGUMENTS.format(
        "int[]",
        "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0,"
        " ScalarType? output_dtype=None",
    )
)
@operator(
    _ARGUMENTS.format(
        "Tensor",
        "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0,"
        " int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None,"
        " int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None",
    )
)
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Tensors = None,
    scale: Tensors = None,
    antiquant_scale: Tensors = None,
    antiquant_offset: Tensors = None,
    per_token_scale: Tensors = None,
    group_list: Tensor | Sequence[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: Dtype | None = None,
    x_dtype: Dtype | None = None,
    weight_dtype: Dtype | None = None,
    scale_dtype: Dtype | None = None,
    per_token_scale_dtype: Dtype | None = None,
    **others: object,
) -> list[Tensor]:
    """A product for each group: of each `x`, or of the rows or depth that `group_list` marks out.

    `group_list` holds the groups' ends, or their sizes if `group_list_type` is 1. `split_item` 2
    and 3 give one tensor, and 0 and 1 give one for each group. Integers are scaled as in
    `npu_quant_matmul`, and integer weights alone as in `npu_weight_quant_batchmatmul`.
    """
    refuse_given(NAME, **others)
    for name, value, known in (
        ("group_type", group_type, (_UNGROUPED, _BY_ROWS, _BY_DEPTH)),
        ("group_list_type", group_list_type, (_ENDS, _SIZES, _PAIRS)),
        ("split_item", split_item, (0, 1, 2, 3)),
        ("act_type", act_type, (0, *_ACTIVATIONS)),
    ):
        if value is not None and value not in known:
            raise NotImplementedError(f"Cairn's {NAME} does not take {name}={value}")
    for name, given, tensors in (
        ("x_dtype", x_dtype, x),
        ("weight_dtype", weight_dtype, weight),
        ("scale_dtype", scale_dtype, scale),
        ("per_token_scale_dtype", per_token_scale_dtype, per_token_scale),
    ):
        if tensors:
            check_stored_as(NAME, name, given, tensors[0])
    _check_factors(x, weight)
    x, weights = autocast(x), PerGroup.of_weights(autocast(weight))
    biases = weights.beside("bias", bias)

    products: Products
    if x[0].is_floating_point():
        refuse_given(f"{NAME} of floats", scale=scale, per_token_scale=per_token_scale)
        dtype = dtype_in(NAME, "output_dtype", output_dtype, x[0].dtype)
    else:
        dtype = dtype_in(NAME, "output_dtype", output_dtype, torch.int8, torch.int32, *FLOATS)
        refuse_given(f"{NAME} to integers", act_type=not dtype.is_floating_point and act_type)
    if x[0].is_floating_point() and not weight[0].is_floating_point():
        factors = weights.beside("antiquant_scale", antiquant_scale)
        offsets = weights.beside("antiquant_offset", antiquant_offset)
        products = WeightOnlyProducts(weights, biases, factors, offsets)
    elif antiquant_scale or antiquant_offset:
        raise RuntimeError(f"{NAME}: antiquant_scale is for a float x and integer weights")
    elif x[0].is_floating_point():
        products = FloatProducts(weights, biases)
    else:
        x = [from_nibbles(own, -1) if own.dtype == torch.int32 else own for own in x]
        scales = weights.beside("scale", scale)
        products = IntegerProducts(weights, biases, scales, torch.float32 if act_type else dtype)

    row_scales, joins = _row_scales(x, per_token_scale), split_item in (2, 3)
    parts = _multiply(products, x, row_scales, group_list, group_type, group_list_type or 0, joins)
    return [(_ACTIVATIONS[act_type](widened(own)) if act_type else own).to(dtype) for own in parts]
