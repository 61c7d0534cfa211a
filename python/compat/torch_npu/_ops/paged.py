"""The op behind all attention for serving: sequences of any lengths, over a cache of blocks.

include/cairn/private_attention.h says what its arguments mean.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._ops.attention_layouts import UNBOUNDED
from torch_npu._ops.programs import ops, widened

Lengths = Tensor | list[int]

_INTEGERS = (int, torch.SymInt)
_attend_into = ops.paged_attention_into.default


class Attention(NamedTuple):
    """The arguments of `cairn::paged_attention_into` that follow its outputs."""

    query: Tensor  # [batch, heads, queries, width]
    key: Tensor  # [blocks, groups, block size, width]
    value: Tensor
    scale: float
    table: Tensor | None = None
    query_ends: Tensor | None = None
    query_list: list[int] | None = None
    packs_queries: bool = False
    key_ends: Tensor | None = None
    key_list: list[int] | None = None
    packs_keys: bool = False
    before: int = UNBOUNDED
    after: int = UNBOUNDED
    aligns_ends: bool = False
    mask: Tensor | None = None
    sinks: Tensor | None = None
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    key_scales: Tensor | None = None
    key_offsets: Tensor | None = None
    value_scales: Tensor | None = None
    value_offsets: Tensor | None = None
    scales_follow_sequences: bool = False


def _is_real(tensor: Tensor) -> bool:
    """Whether it has values now, and is not being traced."""
    return not torch.compiler.is_compiling() and type(tensor) in (Tensor, torch.nn.Parameter)


def read_lengths(name: str, given: Tensor | Sequence[int], query: Tensor) -> Lengths:
    """Lengths on the host become numbers, which a graph keeps. The device's stay where they are."""
    if not isinstance(given, Tensor):
        return [own if isinstance(own, _INTEGERS) else operator.index(own) for own in given]
    if given.dim() != 1 or given.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(
            f"{name} should be a vector of int32 or int64, "
            f"not {given.dtype} of shape {tuple(given.shape)}"
        )
    return given.tolist() if given.is_cpu and _is_real(given) else given.to(query.device)


def ends(lengths: Lengths | None) -> tuple[Tensor | None, list[int] | None]:
    """As the two fields of `Attention` that hold them."""
    return (lengths, None) if isinstance(lengths, Tensor) else (None, lengths)


def width_of(cache: Tensor) -> int:
    return cache.shape[3] * (cache.shape[4] if cache.dim() == 5 else 1)


def token_workspace(query: Tensor) -> Tensor:
    """The queue has its own workspace, so the one that callers pass around is never used."""
    return query.new_empty(1, dtype=torch.uint8)


def attend(out: Tensor, logsumexp: Tensor | None, attention: Attention) -> None:
    """Fills `out`, [batch, heads, queries, value width], and float32 [batch, heads, queries]."""
    if _is_real(out) and not (out.is_cpu or out.is_meta):
        _attend_into(out, logsumexp, *attention)
        return
    results = ops.paged_attention(out.dtype, *attention)
    if out.shape != results[0].shape:
        raise RuntimeError(
            f"the output should have shape {tuple(results[0].shape)}, not {tuple(out.shape)}"
        )
    out.copy_(results[0])
    if logsumexp is not None:
        logsumexp.copy_(results[1])


def _empty_results(dtype: torch.dtype, *arguments: Any) -> tuple[Tensor, Tensor]:
    query, _, value, *_ = arguments
    batch, heads, queries, _ = query.shape
    out = query.new_empty(batch, heads, queries, width_of(value), dtype=dtype)
    return out, query.new_empty(batch, heads, queries, dtype=torch.float32)


def _on_device(dtype: torch.dtype, *arguments: Any) -> tuple[Tensor, Tensor]:
    results = _empty_results(dtype, *arguments)
    _attend_into(*results, *arguments)
    return results


def _ranges(what: str, given: list[Any], is_packed: bool, room: int) -> list[range]:
    ranges: list[range] = []
    for index, end in enumerate(given):
        start = ranges[-1].stop if is_packed and ranges else 0
        start, end = end if isinstance(end, list) else (start, end or start)
        if not 0 <= start <= end <= room:
            raise RuntimeError(
                f"sequence {index} has its {what} from {start} to {end}, "
                f"but there is room for {room}"
            )
        ranges.append(range(start, end))
    return ranges


def _sequences(own: Attention) -> list[tuple[range, range]]:
    queries = own.query_list if own.query_ends is None else own.query_ends.tolist()
    keys = own.key_list if own.key_ends is None else own.key_ends.tolist()
    count = len(next(given for given in (queries, keys, own.query) if given is not None))
    if keys is not None and len(keys) != count:
        raise RuntimeError(f"the keys' lengths are for {len(keys)} sequences, not {count}")
    rows = own.query.shape[2]
    room = own.key.shape[2] * (1 if own.table is None else own.table.shape[1])
    return list(
        zip(
            _ranges("queries", queries or [rows] * count, own.packs_queries, rows),
            _ranges("keys", keys or [room] * count, own.packs_keys, room),
            strict=True,
        )
    )


def _places(own: Attention, index: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The block and the slot of each of a sequence's keys."""
    if own.table is None:
        return torch.full_like(positions, 0 if own.packs_keys else index), positions
    blocks = own.table[index, positions // own.key.shape[2]].long()
    if bool(((blocks < 0) | (blocks >= len(own.key))).any()):
        raise IndexError(
            f"row {index} of the block table is out of bounds for a cache of {len(own.key)} blocks"
        )
    return blocks, positions % own.key.shape[2]


def _picked(rows: Tensor, places: tuple[Tensor, Tensor]) -> Tensor:
    """As [groups, keys, width]. An axis of size 1 is shared."""
    blocks, slots = places[0] * (rows.shape[0] > 1), places[1] * (rows.shape[2] > 1)
    return widened(rows[blocks, :, slots].flatten(2).transpose(0, 1))


def _cached(own: Attention, index: int, positions: Tensor) -> list[Tensor]:
    """A sequence's keys and values, as floats with a copy for each query head."""
    places = _places(own, index, positions)
    by_sequence = torch.full_like(positions, index), positions
    scaled = by_sequence if own.scales_follow_sequences else places
    results = []
    for cache, scales, offsets in (
        (own.key, own.key_scales, own.key_offsets),
        (own.value, own.value_scales, own.value_offsets),
    ):
        dtype = own.query.dtype if scales is None else torch.int8
        if cache.dtype != dtype or (scales is None and offsets is not None):
            raise RuntimeError(
                f"{'without' if scales is None else 'with'} scales, keys and values should be "
                f"{dtype}, not {cache.dtype}; and offsets need scales"
            )
        rows = _picked(cache, places)
        rows = rows if offsets is None else rows + _picked(offsets, scaled)
        results.append(rows if scales is None else rows * _picked(scales, scaled))
    if own.key_rope is not None:
        results[0] = torch.cat([results[0], _picked(own.key_rope, places)], -1)
    return [rows.repeat_interleave(own.query.shape[1] // len(rows), 0) for rows in results]


def _masked(own: Attention, index: int, scores: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    if own.mask is None:
        return scores
    sequences, _, height, width = own.mask.shape
    if 1 < sequences <= index or 1 < height <= int(rows[-1]) or width <= int(columns[-1]):
        raise RuntimeError(f"a mask of shape {tuple(own.mask.shape)} cannot cover sequence {index}")
    mask = own.mask[index % sequences][:, rows[:, None] % height, columns]
    return scores + mask if mask.is_floating_point() else scores.masked_fill(mask != 0, -torch.inf)


def _formula(dtype: torch.dtype, *arguments: Any) -> tuple[Tensor, Tensor]:
    own = Attention(*arguments)
    out, logsumexp = _empty_results(dtype, *arguments)
    sinks = out.new_full((), -torch.inf) if own.sinks is None else own.sinks[:, None]
    out.zero_()
    logsumexp.copy_(sinks)
    query = own.query if own.query_rope is None else torch.cat([own.query, own.query_rope], -1)
    for index, (queries, keys) in enumerate(_sequences(own)):
        rows = torch.arange(len(queries), device="cpu")
        level = rows[:, None] + (len(keys) - len(queries) if own.aligns_ends else 0)
        ahead = torch.arange(len(keys), device="cpu") - level
        is_seen = (ahead >= -own.before) & (ahead <= own.after)
        columns = is_seen.any(0).nonzero()[:, 0]
        if len(columns) == 0:
            continue
        key, value = _cached(own, index, columns + keys.start)
        at = 0 if own.packs_queries else index, slice(None), slice(queries.start, queries.stop)
        scores = _masked(
            own,
            index,
            widened(query[at]) @ key.mT * own.scale,
            rows + (0 if own.packs_queries else queries.start),
            columns + (0 if own.packs_keys else keys.start),
        ).masked_fill(~is_seen[:, columns], -torch.inf)
        logsumexp[at] = total = torch.logaddexp(scores.logsumexp(-1), sinks.to(scores.dtype))
        out[at] = (scores - total.masked_fill(total == -torch.inf, 0)[..., None]).exp() @ value
    return out, logsumexp


# The same op with results of its own, for torch.compile and for the CPU.
_inputs = str(_attend_into._schema).partition("logsumexp, ")[2].rpartition(" ->")[0]
_library = torch.library.Library("cairn", "FRAGMENT")
_library.define(f"paged_attention(ScalarType dtype, {_inputs} -> (Tensor, Tensor)")
_library.impl("paged_attention", _on_device, "PrivateUse1")
_library.impl("paged_attention", torch.autocast("cpu", enabled=False)(_formula), "CPU")
_library.impl("paged_attention", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("cairn::paged_attention", _empty_results, lib=_library)
