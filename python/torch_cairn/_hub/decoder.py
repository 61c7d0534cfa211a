"""A language model with a KV cache of fixed capacity, whose every call can be traced."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from torch_cairn._optimize import kv_cache, steps

PADDING = -1


def _obstacle_to(model: Any, cache: Any) -> str | None:
    if any(cache.is_linear):
        return "it has recurrent layers"
    if not model._supports_default_dynamic_cache():
        return "it has its own kind of cache"
    if not steps.reads_left_to_right(model.config):
        return "a token's result depends on the tokens after it, or on their number"
    return steps.obstacle_to(model, cache)


def _empty_cache(model: Any, capacity: int) -> Any:
    """A first token shows the shape of each layer's keys and values."""
    cache = cache_utils.DynamicCache(config=model.config)
    if not (obstacle := _obstacle_to(model, cache)):
        token = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
        with torch.no_grad():
            output = model(input_ids=token, cache=cache, use_cache=True, return_dict=True)
        if output.get("cache") is not cache or cache.get_seq_length() != 1:
            obstacle = "it does not keep one key for each token in the cache that it is given"
    if obstacle:
        raise ValueError(f"{type(model).__name__} cannot be exported as a decoder: {obstacle}")
    for i, layer in enumerate(cache.layers):
        if layer.keys is not None:
            fixed = kv_cache.GrowingLayer(layer.sliding_window if layer.is_sliding else None)
            fixed.buffers = layer.keys, layer.values
            fixed.reserve(capacity)
            cache.layers[i] = fixed
    return cache


class Decoder(nn.Module):
    """Reads up to `context` tokens of one text, at most `longest` in a call."""

    length: Tensor
    positions: Tensor

    def __init__(self, model: Any, context: int, longest: int) -> None:
        super().__init__()
        self.model = model
        self._capacity = context + longest - 1  # padding is written too, and later overwritten
        self._cache = _empty_cache(model, self._capacity)
        self._parameter_names = set(inspect.signature(model.forward).parameters)
        self.register_buffer("positions", torch.arange(context, device=model.device))
        self.register_buffer("length", torch.zeros((), dtype=torch.int64, device=model.device))
        self.cache = nn.Module()
        for i, layer in enumerate(self._cache.layers):
            if type(layer) is kv_cache.GrowingLayer:
                self.cache.register_buffer(f"keys_{i}", layer.buffers[0])
                self.cache.register_buffer(f"values_{i}", layer.buffers[1])

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        """Appends the tokens, which PADDING may follow, and gives the logits after the last."""
        size, device = input_ids.shape[1], input_ids.device
        count = (input_ids != PADDING).sum()
        # Padding repeats the last token. The gathers are the checks too: they fail if there is no
        # token or the context is full, and the embedding's does if padding comes before a token.
        rows = torch.arange(size, device=device).minimum(count - 1)
        tokens = input_ids.index_select(1, rows)
        positions = self.positions.index_select(0, self.length + rows)
        is_used = torch.arange(self._capacity, device=device) < self.length + size
        last = rows[-1:]
        offered = {
            "attention_mask": is_used[None].long(),
            "position_ids": positions[None],
            "logits_to_keep": last,
        }
        inputs = {name: own for name, own in offered.items() if name in self._parameter_names}
        cache = kv_cache.with_length(self._cache, self.length)
        with steps.grouping_heads():
            output = self.model(tokens, cache=cache, use_cache=True, return_dict=True, **inputs)
        self.length.copy_(positions[-1] + 1)
        logits = output.logits
        if "logits_to_keep" not in inputs:
            logits = logits.index_select(1, last)
        return {"logits": logits[:, -1].float()}

    def reset(self) -> None:
        """Clears the keys and values too, since a failed call leaves them invalid."""
        for own in (self.length, *self.cache.buffers()):
            own.zero_()
