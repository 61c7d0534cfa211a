"""The entry points of FlashAttention and of memory-efficient attention, on the native kernel.

`varlen_attn` and ring attention call these by name, for packed sequences or for the log-sum-exp.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# The memory-efficient kernel's custom_mask_type, and what it pads its log-sum-exp to.
_NO_MASK, _FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT = range(3)
_STATISTICS_UNIT = 32


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"Attention on npu does not take {name}")


@dataclass
class _Band:
    """The keys that a query sees: so many before and after its own place. None is no limit."""

    before: int | None
    after: int | None
    aligns_ends: bool  # the last query is level with the last key, and not the first with the first
    query_starts: Tensor | None = None  # of packed sequences, and then their end
    key_starts: Tensor | None = None
    keys_used: Tensor | None = None

    def mask(self, query: Tensor, key: Tensor) -> Tensor | None:
        if self.before is None and self.after is None and self.query_starts is None:
            _refuse(seqused_k=self.keys_used)
            return None
        rows = torch.arange(query.shape[2], device=query.device)[:, None]
        keys = torch.arange(key.shape[2], device=query.device)
        if self.query_starts is None or self.key_starts is None:
            _refuse(seqused_k=self.keys_used)
            place = rows + (key.shape[2] - query.shape[2] if self.aligns_ends else 0)
            seen = torch.ones_like(keys, dtype=torch.bool)
        else:
            sequence = (rows >= self.query_starts[1:-1]).sum(1, keepdim=True)
            first, end = self.key_starts[sequence], self.key_starts[sequence + 1]
            if self.keys_used is not None:
                end = first + self.keys_used[sequence]
            level = end if self.aligns_ends else first
            place = rows + level - self.query_starts[sequence + int(self.aligns_ends)]
            seen = (keys >= first) & (keys < end) & (rows < self.query_starts[-1])
        if self.before is not None:
            seen = seen & (keys >= place - self.before)
        return seen if self.after is None else seen & (keys <= place + self.after)


@dataclass
class _Attention:
    """Tensors are [batch, heads, positions, width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    band: _Band
    dropout: float
    scale: float | None
    bias: Tensor | None = None

    @functools.cached_property
    def _masking(self) -> tuple[Tensor | None, bool]:
        """The mask, and whether the kernel's own causal mask stands in for the band."""
        band = self.band
        is_level = not band.aligns_ends or self.query.shape[2] == self.key.shape[2]
        if (band.before, band.after) == (None, 0) and band.query_starts is None and is_level:
            _refuse(seqused_k=band.keys_used)
            return self.bias, True
        seen = band.mask(self.query, self.key)
        if seen is None or self.bias is None:
            return self.bias if seen is None else seen, False
        return self.bias.masked_fill(~seen, -torch.inf), False

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The result, the log-sum-exp, and the key of dropout's draws."""
        mask, is_causal = self._masking
        results = aten._scaled_dot_product_fused_attention_overrideable(
            self.query, self.key, self.value, mask, self.dropout, is_causal, scale=self.scale
        )
        key = results[6] if self.dropout else self.query.new_zeros(2, dtype=torch.int64)
        return results[0], results[1], key

    def backward(self, grad: Tensor, out: Tensor, logsumexp: Tensor, key: Tensor) -> list[Tensor]:
        mask, is_causal = self._masking
        key = key.view(torch.int64)
        inputs = (grad, self.query, self.key, self.value, mask, [True, True, True, False])
        saved = (out, logsumexp, None, None, 0, 0, self.dropout, is_causal, key, key)
        backward = aten._scaled_dot_product_fused_attention_overrideable_backward
        return list(backward(*inputs, *saved, scale=self.scale)[:3])

    def with_bias_gradient(self) -> tuple[Tensor, Tensor, Tensor]:
        """The plain formula, since the kernel gives its mask no gradient."""
        mask, is_causal = self._masking
        assert mask is not None
        scale = self.query.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = self.query.float() @ self.key.float().mT * scale + mask
        if is_causal:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        weights = torch.dropout(aten._safe_softmax(scores, -1), self.dropout, True)
        out = (weights @ self.value.float()).to(self.query.dtype)
        return out, scores.detach().logsumexp(-1), out.new_zeros(2, dtype=torch.int64)


def _by_heads(x: Tensor) -> Tensor:
    """From [batch, positions, heads, width], or the same with no batch."""
    return (x[None] if x.dim() == 3 else x).transpose(1, 2)


def _like(x: Tensor, model: Tensor) -> Tensor:
    return x.transpose(1, 2)[0] if model.dim() == 3 else x.transpose(1, 2)


def _flash_attention(
    inputs: tuple[Tensor, Tensor, Tensor],
    starts: tuple[Tensor | None, Tensor | None],
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    num_splits: int | None = None,
    **others: object,
) -> _Attention:
    _refuse(**others)
    before, after = (
        n if n is None or n >= 0 else None for n in (window_size_left, window_size_right)
    )
    band = _Band(before, 0 if is_causal else after, True, *starts, seqused_k)
    query, key, value = map(_by_heads, inputs)
    return _Attention(query, key, value, band, dropout, scale)


def _flash_forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    query_starts, key_starts, _, _, dropout, is_causal, return_debug_mask = rest
    _refuse(return_debug_mask=return_debug_mask)
    out, logsumexp, random_key = _flash_attention(
        (query, key, value), (query_starts, key_starts), dropout, is_causal, **options
    ).forward()
    logsumexp = logsumexp[0] if query.dim() == 3 else logsumexp
    state = random_key.view(torch.uint64)
    return _like(out, query), logsumexp, state, state.new_empty(()), query.new_empty(0)


def _flash_forward_into(out: Tensor, *arguments: Any, **options: Any) -> Any:
    result, logsumexp, *_ = _flash_forward(*arguments, **options)
    out.copy_(result)
    return logsumexp


def _flash_backward(grad: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    query, key, value, out, logsumexp, query_starts, key_starts, *rest = arguments
    _, _, dropout, is_causal, state, _ = rest
    grads = _flash_attention(
        (query, key, value), (query_starts, key_starts), dropout, is_causal, **options
    ).backward(
        _by_heads(grad), _by_heads(out), logsumexp[None] if query.dim() == 3 else logsumexp, state
    )
    return tuple(_like(own, query) for own in grads)


def _flash_by_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> Any:
    inputs = (x.transpose(1, 2) for x in (query, key, value))
    lengths = query.shape[2], key.shape[2]
    out, logsumexp, *rest = _flash_forward(
        *inputs, None, None, *lengths, dropout, is_causal, return_debug_mask, scale=scale
    )
    return out.transpose(1, 2), logsumexp, None, None, *lengths, *rest


def _flash_by_heads_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    tensors = [x.transpose(1, 2) for x in arguments[:5]]
    grads = _flash_backward(*tensors, arguments[5], None, None, *arguments[8:], scale=scale)
    return tuple(grad.transpose(1, 2) for grad in grads)


def _efficient_attention(
    inputs: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    starts: tuple[Tensor | None, Tensor | None],
    dropout: float,
    mask_type: int,
    scale: float | None = None,
    seqlen_k: Tensor | None = None,
    window_size: int | None = None,
) -> _Attention:
    if mask_type not in (_NO_MASK, _FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT):
        raise RuntimeError(f"custom_mask_type should be 0, 1 or 2, not {mask_type}")
    before, after = window_size - 1 if window_size else None, None if mask_type == _NO_MASK else 0
    band = _Band(before, after, mask_type == _FROM_BOTTOM_RIGHT, *starts, seqlen_k)
    query, key, value = map(_by_heads, inputs)
    return _Attention(query, key, value, band, dropout, scale, bias)


def _padded(logsumexp: Tensor, starts: Tensor | None, longest: int) -> Tensor:
    """[sequences, heads, positions], with infinity after each sequence's end."""
    width = (longest + _STATISTICS_UNIT - 1) // _STATISTICS_UNIT * _STATISTICS_UNIT
    if starts is None:
        return torch.constant_pad_nd(logsumexp, (0, width - longest), torch.inf)
    places = starts[:-1, None] + torch.arange(width, device=starts.device)
    found = logsumexp[0][:, places.clamp(max=logsumexp.shape[2] - 1)]
    return found.masked_fill(places >= starts[1:, None], torch.inf).transpose(0, 1).contiguous()


def _efficient_forward(
    query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> Any:
    bias, query_starts, key_starts, most_queries, most_keys, dropout, mask_type, *flags = rest
    attention = _efficient_attention(
        (query, key, value), bias, (query_starts, key_starts), dropout, mask_type, **options
    )
    trains_bias = bias is not None and bias.requires_grad and torch.is_grad_enabled()
    out, logsumexp, random_key = (
        attention.with_bias_gradient() if trains_bias else attention.forward()
    )
    if query_starts is None:
        most_queries, most_keys = query.shape[1], key.shape[1]
    logsumexp = _padded(logsumexp, query_starts, most_queries)
    logsumexp = logsumexp if any(flags) else logsumexp[..., :0]
    seed, offset = (word.clone() for word in random_key)
    return out.transpose(1, 2), logsumexp, seed, offset, most_queries, most_keys


def _efficient_by_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Any:
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    settings = (None, None, None, None, dropout, int(is_causal), compute_log_sumexp)
    out, *rest = _efficient_forward(query, key, value, bias, *settings, scale=scale)
    return out.transpose(1, 2), *rest[:3]


def _efficient_backward(
    grad: Tensor,
    *arguments: Any,
    num_splits_key: int | None = None,
    shared_storage_dqdkdv: bool = False,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    query, key, value, bias, out, starts, key_starts, _, _, logsumexp, *rest = arguments
    dropout, seed, offset, mask_type, bias_requires_grad = rest
    _refuse(bias_requires_grad=bias_requires_grad, shared_storage_dqdkdv=shared_storage_dqdkdv)
    if starts is None:
        logsumexp = logsumexp[..., : query.shape[1]]
    else:
        rows = torch.arange(query.shape[1], device=query.device)
        sequence = (rows[:, None] >= starts[1:-1]).sum(1)
        place = (rows - starts[sequence]).clamp(max=logsumexp.shape[2] - 1)
        logsumexp = logsumexp[sequence, :, place].t()[None]
    grads = _efficient_attention(
        (query, key, value), bias, (starts, key_starts), dropout, mask_type, **options
    ).backward(_by_heads(grad), _by_heads(out), logsumexp.contiguous(), torch.stack([seed, offset]))
    return *(own.transpose(1, 2) for own in grads), None


def _efficient_by_heads_backward(*arguments: Any, scale: float | None = None) -> Any:
    grad, query, key, value, out = (arguments[i].transpose(1, 2) for i in (0, 1, 2, 3, 5))
    logsumexp, seed, offset, dropout, wanted, *is_causal = arguments[6:]
    saved = (out, None, None, 0, 0, logsumexp, dropout, seed, offset, int(any(is_causal)))
    grads = _efficient_backward(
        grad, query, key, value, arguments[4], *saved, wanted[3], scale=scale
    )
    return tuple(None if own is None else own.transpose(1, 2) for own in grads)


COMPOSITE: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _flash_forward,
    "_scaled_dot_product_flash_attention": _flash_by_heads,
    "_efficient_attention_forward": _efficient_forward,
    "_scaled_dot_product_efficient_attention": _efficient_by_heads,
}
KERNELS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward_no_dropout_inplace": _flash_forward_into,
    "_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_flash_attention_backward": _flash_by_heads_backward,
    "_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_by_heads_backward,
}
