"""Attention for training over one batch, [batch, heads, positions, width], and its gradients."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_npu._ops.attention_layouts import MASK_ONLY, UNBOUNDED, window_of
from torch_npu._ops.programs import is_transformed, ops, widened

_OFFSET_PER_DRAW = 4
_LOWEST = torch.finfo(torch.float32).min


@dataclass(frozen=True)
class Settings:
    mask: Tensor | None
    pse: Tensor | None
    sink: Tensor | None
    sparse_mode: int
    before: int
    after: int
    scale: float
    dropout: float
    draw: tuple[int, int] | None  # dropout's seed and offset, where they are known
    heads_inside: bool  # whether the output's heads lie inside its positions

    def for_sequence(self, number: int, queries: int, keys: int) -> "Settings":
        """Packed sequences take a draw each, and each reads the mask's top left corner."""
        mask, draw = self.mask, self.draw
        if mask is not None and self.sparse_mode <= MASK_ONLY:
            mask = mask[..., :queries, :keys]
        if draw is not None:
            draw = draw[0], draw[1] + number * _OFFSET_PER_DRAW
        return replace(self, mask=mask, draw=draw)

    def window(self, queries: int, keys: int) -> tuple[int, int]:
        """The least and greatest key position less query position that may be seen."""
        if self.mask is None:
            return -UNBOUNDED, UNBOUNDED
        before, after, aligns_ends = window_of(self.sparse_mode, self.before, self.after)
        shift = keys - queries if aligns_ends else 0
        return shift - before, shift + after


def _bias(query: Tensor, keys: int, settings: Settings) -> tuple[Tensor | None, bool]:
    """What to add to the scores, and whether they are causal besides."""
    queries = query.shape[2]
    least, greatest = settings.window(queries, keys)
    causal = greatest == 0
    # In the other modes the mask is only a token for the pattern that the mode names.
    hidden = settings.mask if settings.sparse_mode <= MASK_ONLY else None
    if hidden is not None:
        hidden = hidden.bool()
    if least > 1 - queries or (greatest < keys - 1 and not causal):
        everywhere = query.new_ones(queries, keys, dtype=torch.bool)
        outside = everywhere.tril(least - 1) | everywhere.triu(greatest + 1)
        hidden = outside if hidden is None else hidden | outside
    bias = None if settings.pse is None else widened(settings.pse) * settings.scale
    if hidden is not None:
        bias = torch.where(hidden, float("-inf"), query.new_zeros(()) if bias is None else bias)
    return bias, causal


def _exactly(query: Tensor) -> AbstractContextManager[Any]:
    """Keeps autocast from rounding a formula's scores."""
    return nullcontext() if query.is_meta else torch.autocast(query.device.type, enabled=False)


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    if tensor.shape[1] == 0 or query.shape[1] % tensor.shape[1]:
        raise RuntimeError(f"{query.shape[1]} query heads cannot share {tensor.shape[1]} key heads")
    return widened(tensor).repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _scores(query: Tensor, key: Tensor, settings: Settings) -> Tensor:
    bias, causal = _bias(query, key.shape[2], settings)
    scores = widened(query) @ _for_each_head(key, query).mT * settings.scale
    scores = scores if bias is None else scores + bias
    if not causal:
        return scores
    return scores.masked_fill(
        scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf
    )


def _dropout_factors(weights: Tensor, settings: Settings) -> Tensor | float:
    if settings.dropout == 0:
        return 1.0
    if settings.draw is None or not weights.is_cpu:
        drawn = torch.rand_like(weights)
    else:
        generator = torch.Generator().manual_seed(sum(settings.draw) % 2**64)
        drawn = torch.rand(weights.shape, generator=generator, device=weights.device)
    return (drawn >= settings.dropout).to(weights.dtype) / (1 - settings.dropout)


def _formula(query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> list[Tensor]:
    scores = _scores(query, key, settings)
    floor = scores.new_full((*scores.shape[:-1], 1), _LOWEST)
    sink = None if settings.sink is None else settings.sink[:, None, None]
    floor = floor if sink is None else torch.maximum(floor, sink)
    peak = torch.cat([scores, floor], -1).detach().amax(-1, keepdim=True)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    total = total if sink is None else total + (sink - peak).exp()
    total = total.masked_fill(total == 0, 1)
    out = (weights / total * _dropout_factors(weights, settings)) @ _for_each_head(value, query)
    return [out.to(query.dtype), torch.cat([peak, total.detach()], -1).float()]


def _formula_gradients(
    tensors: list[Tensor], logsumexp: Tensor, settings: Settings
) -> list[Tensor]:
    query, key, value, out, grad = (widened(own) for own in tensors)
    weights = (_scores(query, key, settings) - logsumexp[..., None]).exp()
    factors = _dropout_factors(weights, settings)
    pulls = grad @ _for_each_head(value, query).mT * factors
    pulls = weights * (pulls - (out * grad).sum(-1, keepdim=True)) * settings.scale
    grads = [pulls @ _for_each_head(key, query)]
    for own in (pulls.mT @ query, (weights * factors).mT @ grad):
        grads.append(own.unflatten(1, (key.shape[1], query.shape[1] // key.shape[1])).sum(2))
    return [own.to(tensors[0].dtype) for own in grads]


def gradients(
    tensors: list[Tensor], logsumexp: Tensor, settings: Settings, random_key: Tensor | None = None
) -> list[Tensor]:
    """Of the query, key and value, from those three, the output and its gradient.

    The output and `logsumexp` may be over more keys than these, as in ring attention.
    """
    query, key, value, out, grad = tensors
    if query.device.type != "npu":
        with _exactly(query):
            return _formula_gradients(tensors, logsumexp, settings)
    if settings.dropout > 0 and random_key is None and settings.draw is not None:
        words = [(word + 2**63) % 2**64 - 2**63 for word in settings.draw]
        random_key = torch.stack([query.new_full((), word, dtype=torch.int64) for word in words])
    bias, causal = _bias(query, key.shape[2], settings)
    forward = (query, key, value, bias, [True, True, True, False], out, logsumexp)
    lengths = (None, None, query.shape[2], key.shape[2])
    grads = torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward(
        grad, *forward, *lengths, settings.dropout, causal, random_key, None, scale=settings.scale
    )
    return list(grads[:3])


def sink_gradient(sink: Tensor, out: Tensor, grad: Tensor, logsumexp: Tensor) -> Tensor:
    pulls = (widened(out) * widened(grad)).sum(-1) * (sink[:, None] - logsumexp).exp()
    return -pulls.sum((0, 2)).to(sink.dtype)


def _native(query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Any:
    bias, causal = _bias(query, key.shape[2], settings)
    options = settings.dropout, causal, settings.scale, settings.heads_inside
    return ops.attention(query, key, value, bias, *options)


class _WithSink(torch.autograd.Function):
    """A sink is one more key, whose value is 0. So it changes only each row's sum."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sink: Tensor, settings: Settings
    ) -> Any:
        out, _, statistics, random_key = _native(query, key, value, settings)
        peak = torch.maximum(statistics[..., 0], sink[:, None].float())
        kept = statistics[..., 1] * (statistics[..., 0] - peak).exp()
        total = kept + (sink[:, None] - peak).exp().float()
        out = (out * (kept / total)[..., None]).to(out.dtype)
        statistics = torch.stack([peak, total], -1)
        ctx.save_for_backward(query, key, value, out, sink, peak + total.log(), random_key)
        ctx.settings = settings
        ctx.mark_non_differentiable(statistics)
        return out, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        *tensors, sink, logsumexp, random_key = ctx.saved_tensors
        grads = gradients([*tensors, grad], logsumexp, ctx.settings, random_key)
        return *grads, sink_gradient(sink, tensors[3], grad, logsumexp), None


def attend(query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> list[Tensor]:
    """The output, and for each row its largest score and its sum of exp(score - largest)."""
    if query.device.type != "npu" or (settings.sink is not None and is_transformed()):
        with _exactly(query):
            return _formula(query, key, value, settings)
    if settings.sink is not None:
        return list(_WithSink.apply(query, key, value, settings.sink, settings))
    if not is_transformed():
        out, _, statistics, _ = _native(query, key, value, settings)
        return [out, statistics]
    # torch.func can differentiate only PyTorch's own op, which gives no statistics.
    bias, causal = _bias(query, key.shape[2], settings)
    out, *_ = torch.ops.aten._scaled_dot_product_fused_attention_overrideable(
        query, key, value, bias, settings.dropout, causal, scale=settings.scale
    )
    with torch.no_grad():
        return [out, _native(query, key, value, replace(settings, dropout=0))[2]]
