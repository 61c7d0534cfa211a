"""Turns a call of `npu_fused_infer_attention_score`, or of one of its kin, into the paged op."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._ops import attention_layouts as layouts
from torch_npu._ops.attention_layouts import UNBOUNDED, heads_first, shape_in
from torch_npu._ops.integers import rescale
from torch_npu._ops.paged import Attention, Lengths, attend, ends, read_lengths, width_of

GivenLengths = Tensor | Sequence[int] | None

# After an underscore comes the output's layout.
_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "NSD", "TND", "NTD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)

_BY_CHANNEL, _BY_TOKEN, _BY_HEAD, _BY_TOKEN_AND_HEAD, _BY_SLOT, _BY_SLOT_AND_HEAD = range(6)


class Antiquant(NamedTuple):
    """An int8 cache stands for `(code + offset) * scale`."""

    scale: Tensor | None = None
    offset: Tensor | None = None
    mode: int = _BY_CHANNEL


class InferCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    layout: str
    heads: int
    groups: int
    scale: float
    query_lengths: GivenLengths = None
    key_lengths: GivenLengths = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    sparse_mode: int = 0
    before: int = UNBOUNDED
    after: int = UNBOUNDED
    table: Tensor | None = None
    block_size: int = 0
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    sinks: Tensor | None = None
    key_antiquant: Antiquant = Antiquant()
    value_antiquant: Antiquant = Antiquant()
    out_scale: Tensor | None = None
    out_offset: Tensor | None = None
    query_padding: Tensor | None = None
    key_padding: Tensor | None = None
    key_prefix: Tensor | None = None
    value_prefix: Tensor | None = None
    prefix_length: GivenLengths = None
    may_be_step: bool = True  # a card takes one query of each sequence by other rules


def split_antiquant(scale: Tensor | None, offset: Tensor | None, mode: int) -> list[Antiquant]:
    """The older form, which has the keys' and then the values' along its first axis."""
    for own in (scale, offset):
        if own is not None and (own.dim() == 0 or own.shape[0] != 2):
            raise RuntimeError(
                "antiquant_scale and antiquant_offset need a first axis of 2, "
                f"not shape {tuple(own.shape)}"
            )
    return [
        Antiquant(None if scale is None else scale[i], None if offset is None else offset[i], mode)
        for i in range(2)
    ]


def _cache(name: str, tensor: Tensor, layout: str, call: InferCall) -> Tensor:
    """As [blocks, groups, block size, width]. In the NZ layout the width has two axes."""
    groups = call.groups or call.heads
    if tensor.dtype == torch.int32:
        raise NotImplementedError(f"Cairn's attention takes no {name} of int4")
    if call.table is None:
        return heads_first(name, tensor, layout, groups)
    if tensor.dim() == 5 and tensor.shape[1] == groups:
        cache = tensor.transpose(2, 3)
    elif tensor.dim() == 4:
        cache = heads_first(name, tensor, "BNSD" if tensor.shape[1] == groups else "BSND", groups)
    else:
        cache = heads_first(name, tensor, "BSH", groups)
    if call.block_size not in (0, cache.shape[2]):
        raise RuntimeError(
            f"a {name} of shape {tuple(tensor.shape)} does not have {groups} heads "
            f"and a block_size of {call.block_size}"
        )
    return cache


def _factors(given: Tensor | None, mode: int, cache: Tensor) -> Tensor | None:
    """Scales or offsets, with the four axes of the cache."""
    if given is None:
        return None
    groups, width, count = cache.shape[1], width_of(cache), given.numel()
    if mode == _BY_CHANNEL and count == 1:
        return given.reshape(1, 1, 1, 1)
    if (mode, count) in ((_BY_CHANNEL, groups * width), (_BY_HEAD, groups)):
        return given.reshape(1, groups, 1, -1)
    if mode in (_BY_TOKEN, _BY_SLOT) and given.dim() >= 2:
        return given.flatten(0, -2)[:, None, :, None]
    if mode in (_BY_TOKEN_AND_HEAD, _BY_SLOT_AND_HEAD) and given.dim() == 3:
        return given[..., None]
    raise RuntimeError(
        f"scales or offsets of shape {tuple(given.shape)} do not fit mode {mode}, "
        f"with {groups} key heads of width {width}"
    )


def _scales_follow_sequences(call: InferCall, packs_keys: bool) -> bool:
    modes = call.key_antiquant.mode, call.value_antiquant.mode
    by_token = any(mode in (_BY_TOKEN, _BY_TOKEN_AND_HEAD) for mode in modes)
    if by_token and any(mode in (_BY_SLOT, _BY_SLOT_AND_HEAD) for mode in modes):
        raise RuntimeError(f"the keys' and values' modes cannot be {modes[0]} and {modes[1]}")
    return by_token and not packs_keys


def _lengths(name: str, given: GivenLengths, count: int | None, query: Tensor) -> Lengths | None:
    """One length may stand for all `count`, and any after those are left out."""
    if given is None or (len(given) == 0 and count != 0):
        return None
    lengths = read_lengths(name, given, query)
    if count is None or len(lengths) == count:
        return lengths
    if len(lengths) == 1:
        return lengths.expand(count) if isinstance(lengths, Tensor) else lengths * count
    if len(lengths) < count:
        raise RuntimeError(f"{name} are for {len(lengths)} sequences, but there are {count}")
    return lengths[:count]


def _padded_left(lengths: Lengths | None, padding: Tensor | None, size: int) -> Lengths | None:
    """Sequences that all end `padding` short of `size`, as starts and ends."""
    if lengths is None or padding is None:
        return lengths
    end = size - padding.reshape(1).long().clamp(min=0)
    starts = end - lengths if isinstance(lengths, Tensor) else torch.cat([end - n for n in lengths])
    return torch.stack([starts, end.expand_as(starts)], 1)


def _sequences(call: InferCall, query: Tensor, is_packed: bool) -> list[Lengths | None]:
    """The lengths of the queries and of the keys."""
    count = None if is_packed else query.shape[0]
    queries = _lengths("the queries' lengths", call.query_lengths, count, query)
    if is_packed and queries is not None:
        count = len(queries)
    keys = _lengths("the keys' lengths", call.key_lengths, count, query)
    if (is_packed and queries is None) or (keys is None and (is_packed or call.table is not None)):
        raise RuntimeError(
            "packed layouts need the lengths of the queries and the keys, "
            "and a block table needs those of the keys"
        )
    return [queries, keys]


def _with_prefix(
    call: InferCall, layout: str, caches: list[Tensor], lengths: Lengths | None
) -> tuple[list[Tensor], Lengths | None]:
    """Puts the shared prefix before each sequence's keys and values."""
    if call.key_prefix is None or call.value_prefix is None:
        raise RuntimeError("key_shared_prefix and value_shared_prefix go together")
    if call.table is not None or "T" in layout or call.key_padding is not None:
        raise RuntimeError("a shared prefix takes no block table, packed layout or left padding")
    prefixes = [_cache("prefix", own, layout, call) for own in (call.key_prefix, call.value_prefix)]
    room = prefixes[0].shape[2]
    used = room if call.prefix_length is None else int(call.prefix_length[0])
    if not 0 <= used <= room:
        raise RuntimeError(f"actual_shared_prefix_len should be from 0 to {room}, not {used}")
    joined = [
        torch.cat([prefix[:, :, :used].expand(len(cache), -1, -1, -1), cache], 2)
        for prefix, cache in zip(prefixes, caches, strict=True)
    ]
    if isinstance(lengths, Tensor):
        return joined, lengths + used
    return joined, None if lengths is None else [own + used for own in lengths]


def _pattern(call: InferCall, is_step: bool) -> tuple[int, int, bool]:
    """For one query of each sequence, a card applies a window only in the band mode, or in BSH
    over a paged cache of floats. The second window counts the query's own key."""
    layouts.check_sparse_mode(call.sparse_mode)
    is_open = is_step and call.sparse_mode != layouts.BAND_FROM_END
    is_paged_bsh = call.layout == "BSH" and call.table is not None and call.value.dim() == 3
    if is_open and is_paged_bsh and call.value.is_floating_point() and call.before > 0:
        return call.before - 1, UNBOUNDED, True
    if is_open or (call.sparse_mode == layouts.MASK_AS_GIVEN and call.mask is None):
        return UNBOUNDED, UNBOUNDED, False
    return layouts.window_of(call.sparse_mode, call.before, call.after)


def _mask(call: InferCall, is_step: bool) -> Tensor | None:
    """The mask and the bias as one, with four axes."""
    mask, bias = call.mask, call.bias
    if mask is not None and mask.dtype not in (torch.bool, torch.int8, torch.uint8):
        raise RuntimeError(f"atten_mask should be bool, int8 or uint8, not {mask.dtype}")
    if bias is not None and (bias.dim() != 4 or not bias.is_floating_point()):
        raise RuntimeError(f"pse_shift needs floats with four axes, not {tuple(bias.shape)}")
    if mask is None:
        return bias
    if call.sparse_mode > layouts.MASK_ONLY:
        if mask.dim() >= 2 and mask.shape[-2] == mask.shape[-1] and mask.shape[:-2].numel() == 1:
            return bias  # it is only a token for the pattern that the mode names
        if not is_step:
            raise RuntimeError(
                f"sparse_mode {call.sparse_mode} takes a card's square causal mask, and reads none "
                f"of it; use sparse_mode 0 for one of shape {tuple(mask.shape)}"
            )
    if mask.dim() == 2:
        mask = mask[:, None, None] if is_step else mask[None, None]
    elif mask.dim() == 3:
        mask = mask[:, None]
    elif mask.dim() != 4:
        raise RuntimeError(f"atten_mask needs two to four axes, not shape {tuple(mask.shape)}")
    if bias is None:
        return mask
    # Either may be longer than is needed, or have one row for all.
    heights = [own.shape[2] for own in (mask, bias) if own.shape[2] > 1]
    rows, columns = min(heights) if heights else 1, min(mask.shape[3], bias.shape[3])
    return torch.where(mask[:, :, :rows, :columns] != 0, -torch.inf, bias[:, :, :rows, :columns])


def _describe(call: InferCall, layout: str) -> Attention:
    if not call.query.is_floating_point():
        raise NotImplementedError(f"Cairn's attention takes no query of {call.query.dtype}")
    if (call.query_rope is None) != (call.key_rope is None):
        raise RuntimeError("query_rope and key_rope go together")
    query = heads_first("query", call.query, layout, call.heads)
    caches = [_cache("key", call.key, layout, call), _cache("value", call.value, layout, call)]
    is_packed, is_paged = "T" in layout, call.table is not None
    is_step = call.may_be_step and not is_packed and query.shape[2] == 1 and call.query_rope is None
    if is_step:
        call = call._replace(query_lengths=None)  # a card does not read them
    queries, keys = _sequences(call, query, is_packed)
    if call.key_prefix is not None or call.value_prefix is not None:
        caches, keys = _with_prefix(call, layout, caches, keys)
    if call.query_padding is not None or call.key_padding is not None:
        if is_packed or is_paged:
            raise RuntimeError("left padding takes no block table or packed layout")
        queries = _padded_left(queries, call.query_padding, query.shape[2])
        keys = _padded_left(keys, call.key_padding, caches[0].shape[2])
    key, value = caches
    packs_keys = is_packed and not is_paged
    before, after, aligns_ends = _pattern(call, is_step)
    query_rope, key_rope = call.query_rope, call.key_rope
    return Attention(
        query,
        key,
        value,
        call.scale,
        call.table,
        *ends(queries),
        is_packed,
        *ends(keys),
        packs_keys,
        before,
        after,
        aligns_ends,
        _mask(call, is_step),
        call.sinks,
        None if query_rope is None else heads_first("query_rope", query_rope, layout, call.heads),
        None if key_rope is None else _cache("key_rope", key_rope, layout, call),
        _factors(call.key_antiquant.scale, call.key_antiquant.mode, key),
        _factors(call.key_antiquant.offset, call.key_antiquant.mode, key),
        _factors(call.value_antiquant.scale, call.value_antiquant.mode, value),
        _factors(call.value_antiquant.offset, call.value_antiquant.mode, value),
        _scales_follow_sequences(call, packs_keys),
    )


def _output(name: str, given: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """A caller's tensor may have its elements in another shape."""
    if given.dtype == dtype and list(given.shape) == shape:
        return given
    count = shape[0] * shape[1] * shape[2] * (shape[3] if len(shape) == 4 else 1)
    if given.dtype != dtype or given.numel() != count or not given.is_contiguous():
        raise RuntimeError(
            f"{name} should be {dtype} of shape {tuple(shape)}, "
            f"not {given.dtype} of shape {tuple(given.shape)}"
        )
    return given.view(shape)


def _attend_quantized(
    out: Tensor, logsumexp: Tensor | None, attention: Attention, call: InferCall
) -> None:
    floats = torch.empty_like(out, dtype=torch.float32)
    scale, shift = (_factors(own, _BY_CHANNEL, out) for own in (call.out_scale, call.out_offset))
    attend(floats, logsumexp, attention)
    out.copy_(rescale(floats, torch.int8, scale=scale, shift=shift))


def run(call: InferCall, wants_lse: bool, given: Sequence[Tensor] | None) -> list[Tensor]:
    """Gives the output, and softmax_lse if that is wanted. `given` may have tensors for both."""
    if call.layout not in _LAYOUTS:
        raise RuntimeError(f"input_layout should be in {', '.join(_LAYOUTS)}, not {call.layout}")
    if call.out_scale is None and call.out_offset is not None:
        raise RuntimeError("the output's quantisation has an offset but no scale")
    if given is not None and len(given) != 2:
        raise RuntimeError(f"out should have the output and softmax_lse, not {len(given)} tensors")
    layout, _, out_layout = call.layout.partition("_")
    out_layout, lse_layout = out_layout or layout, "TND" if "T" in layout else "BNSD"
    attention = _describe(call, layout)
    batch, heads, queries, _ = attention.query.shape
    shape = shape_in(out_layout, batch, heads, queries, width_of(attention.value))
    lse_shape = shape_in(lse_layout, batch, heads, queries, 1)
    dtype = call.query.dtype if call.out_scale is None else torch.int8
    if given is None:
        given = [call.query.new_empty(shape, dtype=dtype)]
        given += [call.query.new_empty(lse_shape, dtype=torch.float32)] if wants_lse else []
    out = heads_first("output", _output("the output", given[0], shape, dtype), out_layout, heads)
    logsumexp = None
    if wants_lse:
        logsumexp = _output("softmax_lse", given[1], lse_shape, torch.float32)
        logsumexp = heads_first("softmax_lse", logsumexp, lse_layout, heads).squeeze(3)
    if call.out_scale is None:
        attend(out, logsumexp, attention)
    else:
        _attend_quantized(out, logsumexp, attention, call)
    return list(given)
