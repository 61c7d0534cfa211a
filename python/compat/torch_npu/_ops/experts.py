"""The fused ops of a mixture of experts. None of them reads its routing on the host."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from torch_npu._missing import refuse_given
from torch_npu._ops.library import operator
from torch_npu._ops.programs import autocast, is_transformed, ops

_UNGROUPED, _BY_ROWS, _BY_DEPTH = -1, 0, 2


def _unstacked(tensors: Sequence[Tensor], rank: int) -> Sequence[Tensor]:
    return tensors[0].unbind() if len(tensors) == 1 and tensors[0].dim() > rank else tensors


def _multiply_each(
    x: Sequence[Tensor], weight: Sequence[Tensor], bias: Sequence[Tensor]
) -> list[Tensor]:
    weight, bias = _unstacked(weight, 2), _unstacked(bias, 1)
    if len(x) != len(weight) or len(bias) not in (0, len(x)):
        raise RuntimeError(
            f"npu_grouped_matmul has {len(x)} groups, {len(weight)} weights and {len(bias)} biases"
        )
    return [
        torch.nn.functional.linear(own, weight[i].mT, bias[i] if bias else None)
        for i, own in enumerate(x)
    ]


def _slices(ends: Sequence[int], length: int) -> list[slice]:
    bounds = [0, *ends]
    if bounds != sorted(bounds) or bounds[-1] > length:
        raise IndexError(f"groups that end at {ends} are out of bounds for {length} rows")
    return [slice(start, end) for start, end in pairwise(bounds)]


def _multiply_by_rows(
    x: Tensor,
    weight: Sequence[Tensor],
    bias: Sequence[Tensor],
    ends: Tensor | list[int],
    is_joined: bool,
) -> list[Tensor]:
    if isinstance(ends, Tensor) and is_joined:
        return [ops.grouped_matmul(x, list(weight), list(bias), ends)]
    groups = _slices(ends.tolist() if isinstance(ends, Tensor) else ends, x.shape[0])
    parts = _multiply_each([x[group] for group in groups], weight, bias)
    if not is_joined:
        return parts
    return [torch.cat([*parts, x.new_zeros(x.shape[0] - groups[-1].stop, parts[0].shape[-1])])]


def _multiply_by_depth(x: Tensor, weight: Tensor, ends: Tensor | list[int]) -> Tensor:
    if isinstance(ends, Tensor):
        products: Tensor = ops.grouped_matmul_by_depth(x, weight, ends)
        return products
    return torch.stack([x[:, group] @ weight[group] for group in _slices(ends, x.shape[1])])


@operator(
    "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor? group_list=None,"
    " int split_item=0, int? group_type=None, int group_list_type=0) -> Tensor[]"
)
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    output_dtype: torch.dtype | None = None,
    **others: object,
) -> list[Tensor]:
    """A product for each group: of each `x`, or of the rows or depth that `group_list` marks out.

    `group_list` holds the groups' ends, or their sizes if `group_list_type` is 1. `split_item` 2
    and 3 give one tensor, and 0 and 1 give one for each group.
    """
    refuse_given("npu_grouped_matmul", **others)
    x, weight = autocast(x), autocast(weight)
    if isinstance(group_list, Tensor) and is_transformed():
        group_list = group_list.tolist()
    for name, value, known in (
        ("group_type", group_type, (None, _UNGROUPED, _BY_ROWS, _BY_DEPTH)),
        ("group_list_type", group_list_type, (0, 1)),
        ("split_item", split_item, (0, 1, 2, 3)),
        ("output_dtype", output_dtype, (None, x[0].dtype)),
    ):
        if value not in known:
            raise NotImplementedError(f"Cairn's npu_grouped_matmul does not take {name}={value}")
    biases, is_joined = [own.to(x[0].dtype) for own in bias or ()], split_item >= 2
    if group_list is None or len(x) > 1:
        if group_list is not None and len(group_list) != len(x):
            raise RuntimeError(f"group_list has {len(group_list)} groups, but x has {len(x)}")
        parts = _multiply_each(x, weight, biases)
        join = torch.stack if group_type == _BY_DEPTH else torch.cat
        return [join(parts)] if is_joined else parts
    if group_type == _UNGROUPED:
        raise RuntimeError("group_type -1 has no groups, so it takes no group_list")
    if isinstance(group_list, Tensor):
        ends: Tensor | list[int] = group_list.cumsum(0) if group_list_type else group_list
    else:
        ends = list(accumulate(group_list) if group_list_type else group_list)
    if group_type != _BY_DEPTH:
        return _multiply_by_rows(x[0], weight, biases, ends, is_joined)
    if biases or len(weight) != 1:
        raise NotImplementedError("Cairn's group_type 2 takes one weight and no bias")
    products = _multiply_by_depth(x[0], weight[0], ends)
    return [products] if is_joined else list(products.unbind())


@operator(
    "(Tensor tokens, Tensor indices, int? num_out_tokens=None, bool padded_mode=False)"
    " -> (Tensor, Tensor)"
)
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """A copy of each token for each of its experts, in the experts' order, and where each went.

    `num_out_tokens` keeps that many rows, or drops that many from the end if it is negative.
    """
    refuse_given("npu_moe_token_permute", padded_mode=padded_mode)
    if tokens.dim() != 2 or indices.dim() not in (1, 2) or indices.shape[0] != tokens.shape[0]:
        raise RuntimeError(
            "npu_moe_token_permute takes [tokens, width] and [tokens] or [tokens, experts], not "
            f"{tuple(tokens.shape)} and {tuple(indices.shape)}"
        )
    order = indices.flatten().argsort(stable=True)
    counts = torch.arange(order.shape[0], dtype=torch.int32, device=order.device)
    places = torch.empty_like(counts).scatter(0, order, counts)
    sources = order[: num_out_tokens or None] // (indices.shape[1] if indices.dim() == 2 else 1)
    return tokens.index_select(0, sources), places


@operator(
    "(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False,"
    " int[]? restore_shape=None) -> Tensor"
)
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """Puts the rows back. With `probs`, [tokens, experts], it gives each token's weighted sum.

    A row that `num_out_tokens` dropped counts as zeros.
    """
    refuse_given("npu_moe_token_unpermute", padded_mode=padded_mode, restore_shape=restore_shape)
    rows, places = permuted_tokens, sorted_indices.flatten()
    if rows.dim() != 2 or (probs is not None and (probs.dim(), probs.numel()) != (2, len(places))):
        raise RuntimeError(
            "npu_moe_token_unpermute takes rows [count, width], and probs [tokens, experts] with "
            "an element for each of sorted_indices"
        )
    if rows.shape[0] < places.shape[0]:
        rows = torch.cat([rows, rows.new_zeros(places.shape[0] - rows.shape[0], rows.shape[1])])
    rows = rows.index_select(0, places)
    if probs is None:
        return rows
    wide = torch.promote_types(rows.dtype, probs.dtype)
    weighted: Tensor = probs.to(wide)[:, None] @ rows.to(wide).unflatten(0, probs.shape)
    return weighted[:, 0].to(permuted_tokens.dtype)
