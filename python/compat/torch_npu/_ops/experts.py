"""Ops that send tokens to their experts, and back. None of them reads its routing on the host.

A pair is a token and one of its experts. An expanded tensor has a row for each pair, in the
experts' order, and a pair's place is the number of that row.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_cairn._quantization.foreign.encodings import Dtype, check_stored_as
from torch_npu._missing import refuse_given
from torch_npu._ops.checks import check_floats, check_indices, check_shape
from torch_npu._ops.groups import inverse
from torch_npu._ops.integers import quantize_rows, rescale
from torch_npu._ops.library import operator
from torch_npu._ops.programs import widened

_ROUTING = "npu_moe_init_routing_v2"
_UNQUANTIZED, _STATIC, _DYNAMIC = -1, 0, 1
_ENDS, _COUNTS, _PAIRS = 0, 1, 2
_LAST = torch.iinfo(torch.int32).max


def _rows_at(rows: Tensor, places: Tensor, is_missing: Tensor) -> Tensor:
    """A missing row is zeros."""
    if rows.shape[0] == 0:
        rows = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
    taken = rows.index_select(0, places.masked_fill(is_missing, 0))
    return taken.masked_fill(is_missing.view(-1, *[1] * (rows.dim() - 1)), 0)


def _check_routing(name: str, x: Tensor, experts: Tensor) -> None:
    check_indices(name, "expert_idx", experts, 2)
    if x.dim() != 2 or x.shape[0] != experts.shape[0]:
        raise RuntimeError(
            f"{name} takes [tokens, width] and [tokens, experts], not {list(x.shape)} and "
            f"{list(experts.shape)}"
        )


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
    sources = order[: num_out_tokens or None] // (indices.shape[1] if indices.dim() == 2 else 1)
    return tokens.index_select(0, sources), inverse(order)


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

    A row that `num_out_tokens` dropped, or whose place is -1, counts as zeros. `restore_shape`
    matters only to `padded_mode`.
    """
    refuse_given("npu_moe_token_unpermute", padded_mode=padded_mode)
    rows, places = permuted_tokens, sorted_indices.flatten()
    count = places.shape[0]
    if rows.dim() != 2 or (probs is not None and (probs.dim() != 2 or probs.numel() != count)):
        raise RuntimeError(
            "npu_moe_token_unpermute takes rows [count, width], and probs [tokens, experts] with "
            "an element for each of sorted_indices"
        )
    is_missing = places == -1
    if rows.shape[0] < count:
        is_missing = is_missing | ((places >= rows.shape[0]) & (places < count))
    rows = _rows_at(rows, places, is_missing)
    if probs is None:
        return rows
    wide = torch.promote_types(rows.dtype, probs.dtype)
    weighted: Tensor = probs.to(wide)[:, None] @ rows.to(wide).unflatten(0, probs.shape)
    return weighted[:, 0].to(permuted_tokens.dtype)


@operator(
    "(Tensor x, Tensor row_idx, Tensor expert_idx, int active_num) -> (Tensor, Tensor, Tensor)"
)
def npu_moe_init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The expanded tokens, the places of the pairs as `row_idx` numbers them, and rows' experts."""
    name = "npu_moe_init_routing"
    _check_routing(name, x, expert_idx)
    check_indices(name, "row_idx", row_idx, 2)
    check_shape(name, "row_idx", row_idx, expert_idx.shape)
    if active_num < 0:
        raise RuntimeError(f"{name}: active_num should not be negative, but is {active_num}")
    experts, order = expert_idx.flatten().sort(stable=True)
    pairs = row_idx.flatten().index_select(0, order).long()
    sources = pairs[: active_num * expert_idx.shape[1]] % max(x.shape[0], 1)
    return x.index_select(0, sources), inverse(pairs), experts


@operator("(Tensor sorted_expert_for_source_row, int num_expert) -> Tensor")
def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    """Where each expert's rows end."""
    experts = sorted_expert_for_source_row
    check_indices("npu_moe_compute_expert_tokens", "sorted_expert_for_source_row", experts, 1)
    return _counts(experts, 0, num_expert).cumsum(0).to(experts.dtype)


def _counts(experts: Tensor, first: int, end: int) -> Tensor:
    """How often each expert of a range is chosen."""
    bins = (experts.long() + (1 - first)).clamp(0, end - first + 1)
    return bins.new_zeros(end - first + 2).index_add(0, bins, torch.ones_like(bins))[1:-1]


def _report(counts: Tensor, form: int, first: int, expert_num: int) -> Tensor:
    if form != _PAIRS:
        return counts.cumsum(0) if form == _ENDS else counts.clone()
    is_idle, order = (counts == 0).int().sort(stable=True)
    pairs = torch.stack([order + first, counts.index_select(0, order)], 1) * (1 - is_idle[:, None])
    return torch.cat([pairs, pairs.new_zeros(max(expert_num - counts.shape[0], 0), 2)])


def _active_range(given: Sequence[int] | None, expert_num: int, is_needed: bool) -> Sequence[int]:
    if not given and expert_num <= 0 and not is_needed:
        return 0, _LAST
    bounds = given or (0, expert_num)
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] or 0 < expert_num < bounds[1]:
        raise RuntimeError(
            f"{_ROUTING}: active_expert_range {list(bounds)} should be a range of the "
            f"{expert_num} experts of expert_num"
        )
    return bounds


def _expand(
    x: Tensor,
    sources: Tensor,
    experts: Tensor,
    mode: int,
    scale: Tensor | None,
    offset: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The tokens that `sources` picks, for `experts`, and their scales."""
    if mode != _UNQUANTIZED:
        check_floats(f"{_ROUTING} with quant_mode {mode}", x)
    if offset is not None and mode != _STATIC:
        raise RuntimeError(f"{_ROUTING}: offset is for quant_mode 0")
    if mode == _DYNAMIC and scale is not None and scale.shape[0] > 1:
        smoothing = scale.index_select(0, experts.clamp(0, scale.shape[0] - 1))
        return quantize_rows(x.index_select(0, sources), smoothing)
    if mode == _DYNAMIC:
        x, scale = quantize_rows(x, scale)
    elif mode == _STATIC:
        if scale is None or any(own is not None and own.numel() != 1 for own in (scale, offset)):
            raise RuntimeError(f"{_ROUTING}: quant_mode 0 takes one scale, and one offset")
        x, scale = rescale(x, torch.int8, scale=scale, shift=offset), None
    elif scale is not None:
        check_shape(_ROUTING, "scale", scale, x.shape[:1])
    if scale is None:
        return x.index_select(0, sources), x.new_zeros(sources.shape, dtype=torch.float32)
    return x.index_select(0, sources), scale.index_select(0, sources).float()


def _padded(
    counts: Tensor, experts: Tensor, places: Tensor, capacity: int
) -> tuple[Tensor, Tensor]:
    """With `capacity` rows for each expert: each pair's new place, and each new row's old one.

    Both are -1 where there is none.
    """
    starts, ranks = counts.cumsum(0) - counts, torch.arange(capacity, device=counts.device)
    rank = places - starts.index_select(0, experts.clamp(0, counts.shape[0] - 1))
    moved = (experts * capacity + rank).masked_fill((places < 0) | (rank >= capacity), -1)
    origins = (starts[:, None] + ranks).masked_fill(ranks >= counts[:, None], -1)
    return moved.int(), origins.flatten()


@operator(
    "(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, int active_num=-1,"
    " int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, int expert_tokens_num_type=0,"
    " bool expert_tokens_num_flag=False, int quant_mode=-1, int[2] active_expert_range=[],"
    " int row_idx_type=0, int? x_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] | None = (),
    row_idx_type: int = 0,
    x_dtype: Dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The expanded tokens, each pair's place, each expert's count of rows, and each row's scale.

    The pairs of experts outside `active_expert_range` come last, and their place is -1.
    """
    for name, value, known in (
        ("drop_pad_mode", drop_pad_mode, (0, 1)),
        ("expert_tokens_num_type", expert_tokens_num_type, (_ENDS, _COUNTS, _PAIRS)),
        ("quant_mode", quant_mode, (_UNQUANTIZED, _STATIC, _DYNAMIC)),
        ("row_idx_type", row_idx_type, (0,) if drop_pad_mode else (0, 1)),
    ):
        if value not in known:
            raise NotImplementedError(f"Cairn's {_ROUTING} does not take {name}={value}")
    check_stored_as(_ROUTING, "x_dtype", x_dtype, x)
    _check_routing(_ROUTING, x, expert_idx)
    is_counted = expert_tokens_num_flag or drop_pad_mode == 1
    first, end = _active_range(active_expert_range, expert_num, is_counted)
    if quant_mode == _DYNAMIC and scale is not None and scale.shape != (1, x.shape[1]):
        check_shape(_ROUTING, "scale", scale, [end - first, x.shape[1]])

    experts = expert_idx.flatten()
    is_below = experts < first
    keys, order = experts.masked_fill(is_below, _LAST).sort(stable=True)
    places = inverse(order).masked_fill(is_below | (experts >= end), -1)
    counts = _counts(experts, first, first if end == _LAST else end)
    report = _report(
        counts, _COUNTS if drop_pad_mode else expert_tokens_num_type, first, expert_num
    )
    kept = slice(active_num if active_num > 0 and not drop_pad_mode else None)
    sources = order[kept] // expert_idx.shape[1]
    rows, scales = _expand(x, sources, keys[kept] - first, quant_mode, scale, offset)
    if not drop_pad_mode:
        return rows, order.int() if row_idx_type else places, report, scales

    if expert_capacity <= 0 or first != 0 or 0 < expert_num != end:
        raise RuntimeError(f"{_ROUTING}: drop_pad_mode needs an expert_capacity, and every expert")
    places, origins = _padded(counts, experts, places, expert_capacity)
    rows, scales = (_rows_at(own, origins, origins < 0) for own in (rows, scales))
    return rows.unflatten(0, (end, expert_capacity)), places, report, scales


@operator(
    "(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2, Tensor? bias, Tensor? scales,"
    " Tensor expanded_src_to_dst_row, Tensor? export_for_source_row, int? drop_pad_mode=0,"
    " int? k=1) -> Tensor"
)
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None = 0,
    k: int | None = 1,
) -> Tensor:
    """For each token, the skips plus its experts' sum of `scales * (row + bias[expert])`.

    The places lie as [k, tokens] in modes 0 and 1, and as [tokens, k] in 2 and 3. -1 is zeros.
    """
    name, rows, places = "npu_moe_finalize_routing", expanded_permuted_rows, expanded_src_to_dst_row
    check_floats(name, rows)
    check_indices(name, "expanded_src_to_dst_row", places, 1)
    if drop_pad_mode not in (None, 0, 1, 2, 3) or rows.dim() not in (2, 3):
        raise RuntimeError(
            f"{name} takes a drop_pad_mode from 0 to 3 and rows of rank 2 or 3, not "
            f"{drop_pad_mode} and {list(rows.shape)}"
        )
    chosen = (1 if k is None else k) if scales is None else scales.size(-1)
    if chosen <= 0 or places.shape[0] % chosen:
        raise RuntimeError(f"{name}: {places.shape[0]} places are not {chosen} for each token")
    pairs, width = (places.shape[0] // chosen, chosen), rows.shape[-1]
    if drop_pad_mode not in (2, 3):
        places = places.unflatten(0, pairs[::-1]).t().flatten()
    terms = widened(_rows_at(rows.flatten(0, -2), places, places == -1))
    if bias is not None:
        if export_for_source_row is None:
            raise RuntimeError(f"{name}: a bias needs export_for_source_row")
        check_shape(name, "export_for_source_row", export_for_source_row, pairs)
        check_shape(name, "bias", bias, [bias.size(0), width])
        terms = terms + bias.index_select(0, export_for_source_row.flatten())
    terms = terms.view(*pairs, width)
    if scales is not None:
        check_shape(name, "scales", scales, pairs)
        terms = terms * scales[..., None]
    out = terms.sum(1)
    for argument, skip in (("skip1", skip1), ("skip2", skip2)):
        if skip is not None:
            check_shape(name, argument, skip, out.shape)
            out = out + skip
    return out.to(rows.dtype)
