"""FlashAttention's two functions, for tensors on any device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu._missing import refuse_given

# Queries that share a mask. Taking them in blocks keeps a window's cost linear in the length.
_BLOCK = 256


@dataclass(frozen=True)
class _Settings:
    dropout: float
    scale: float | None
    causal: bool
    window: Sequence[int | None]
    softcap: float | None
    sinks: Tensor | None
    refuses_offsets: bool

    def reach(self, queries: int, keys: int) -> tuple[int | None, int | None]:
        """How many keys before and after its own place a query sees. None is all of them."""
        before, after = self.window
        after = 0 if self.causal else after
        return (
            before if before is not None and 0 <= before < keys - 1 else None,
            after if after is not None and 0 <= after < queries - 1 else None,
        )


def _fused(inputs: Sequence[Tensor], seen: Tensor | None, causal: bool, own: _Settings) -> Tensor:
    query, key, value = inputs
    return functional.scaled_dot_product_attention(
        query, key, value, seen, own.dropout, causal, scale=own.scale, enable_gqa=True
    )


def _formula(inputs: Sequence[Tensor], bias: Tensor, settings: _Settings) -> Tensor:
    """For what the fused kernel lacks: a cap on the scores, sinks and ALiBi."""
    dtype = inputs[0].dtype
    query, key, value = (own.to(torch.promote_types(dtype, torch.float32)) for own in inputs)
    scale = query.shape[-1] ** -0.5 if settings.scale is None else settings.scale
    groups = (key.shape[1], query.shape[1] // key.shape[1])
    with torch.autocast(query.device.type, enabled=False):
        scores = (query.unflatten(1, groups) @ key[:, :, None].mT).flatten(1, 2) * scale
        if settings.softcap:
            scores = settings.softcap * (scores / settings.softcap).tanh()
        # With no sinks, the lowest score takes the weight only of a query that sees no key.
        sinks = scores.new_full((), torch.finfo(scores.dtype).min)
        if settings.sinks is not None:
            sinks = settings.sinks.to(scores.dtype)[:, None, None]
        scores = torch.cat([scores + bias, sinks.expand(*scores.shape[:-1], 1)], -1)
        weights = functional.dropout(scores.softmax(-1)[..., :-1], settings.dropout)
        return torch.matmul(weights.unflatten(1, groups), value[:, :, None]).flatten(1, 2).to(dtype)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, slopes: Tensor | None, settings: _Settings
) -> Tensor:
    """Take [batch, positions, heads, width]. The last query is level with the last key."""
    query, key, value = (own.transpose(1, 2) for own in (query, key, value))
    queries, keys = query.shape[2], key.shape[2]
    before, after = settings.reach(queries, keys)
    if settings.refuses_offsets and settings.causal and queries != keys:
        raise NotImplementedError(
            f"NPU_FA2_SPARSE_MODE=2 would hide cached keys from {queries} queries of {keys} keys; "
            "unset it"
        )
    is_plain = not settings.softcap and settings.sinks is None and slopes is None
    if is_plain and before is None and (after is None or (after == 0 and queries == keys)):
        return _fused((query, key, value), None, after == 0, settings).transpose(1, 2)

    outs, place = [], keys - queries
    for block in query.split(_BLOCK, 2):
        end = place + block.shape[2]
        first = 0 if before is None else max(place - before, 0)
        last = keys if after is None else max(min(end + after, keys), 0)
        rows = torch.arange(place, end, device=query.device)
        ahead = torch.arange(first, last, device=query.device) - rows[:, None]
        seen = ahead <= (queries if after is None else after)
        if before is not None:
            seen = seen & (ahead >= -before)
        inputs = (block, key[:, :, first:last], value[:, :, first:last])
        if is_plain:
            out = _fused(inputs, seen, False, settings)
        else:
            bias = 0.0 if slopes is None else slopes[..., None, None] * -ahead.abs()
            out = _formula(inputs, torch.where(seen, bias, -torch.inf), settings)
        outs.append(out.transpose(1, 2))
        place = end
    return outs[0] if len(outs) == 1 else torch.cat(outs, 1)


def _split(tensor: Tensor, name: str, starts: list[int]) -> tuple[Tensor, ...]:
    """Each packed sequence as a batch of one, and then the rows that belong to none."""
    lengths = [end - start for start, end in pairwise([*starts, len(tensor)])]
    if starts[:1] != [0] or min(lengths) < 0:
        raise ValueError(f"{name} should rise from 0 to at most {len(tensor)}, not be {starts}")
    return tuple(tensor[None].split(lengths, 1))


@dataclass(frozen=True)
class FlashAttention:
    """`deterministic` and the `max_seqlen`s are accepted, since they can change no value."""

    wants_top_left: bool

    def batched(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int | None] = (-1, -1),
        softcap: float | None = 0.0,
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        s_aux: Tensor | None = None,
        **others: object,
    ) -> Tensor:
        refuse_given("flash attention", **others)
        settings = _Settings(
            dropout_p, softmax_scale, causal, window_size, softcap, s_aux, self.wants_top_left
        )
        return _attend(q, k, v, alibi_slopes, settings).contiguous()

    def packed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: object = None,
        max_seqlen_k: object = None,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int | None] = (-1, -1),
        softcap: float | None = 0.0,
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
        s_aux: Tensor | None = None,
        **others: object,
    ) -> Tensor:
        refuse_given("flash attention", **others)
        settings = _Settings(
            dropout_p, softmax_scale, causal, window_size, softcap, s_aux, self.wants_top_left
        )
        query_starts = cu_seqlens_q.tolist()
        key_starts = query_starts if cu_seqlens_k is cu_seqlens_q else cu_seqlens_k.tolist()
        *queries, unused = _split(q, "cu_seqlens_q", query_starts)
        keys, values = (_split(own, "cu_seqlens_k", key_starts)[:-1] for own in (k, v))
        if len(queries) != len(keys):
            raise ValueError("cu_seqlens_q and cu_seqlens_k should have the same length")
        slopes = [None] * len(keys) if alibi_slopes is None else alibi_slopes.expand(len(keys), -1)
        outs = [
            _attend(query, key, value, own, settings)[0]
            for query, key, value, own in zip(queries, keys, values, slopes, strict=True)
            if query.shape[1]
        ]
        if unused.shape[1] or not outs:
            outs.append(q.new_zeros(*unused.shape[1:3], v.shape[-1]))
        return torch.cat(outs)
