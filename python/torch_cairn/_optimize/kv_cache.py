"""Layers for transformers' caches that append in place, so that steps can share a graph."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

# A cache grows by this many positions, or by an eighth to a quarter if that is more. Each capacity
# has its own graph, whose trace takes as long as a few tokens do.
_LEAST_GROWTH = 256
# It grows less, to a multiple of this, if the text must end sooner.
_UNIT = 128
# Room beyond what is needed now, so that a prompt's cache is not copied again a few tokens later.
_SPARE = 32

_DYNAMIC = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def capacity_for(length: int, longest: int) -> int:
    """`longest` is the most that the cache is expected to hold."""
    step = max(_LEAST_GROWTH, 1 << max(length.bit_length() - 3, 0))
    capacity = _round_up(length + _SPARE, step)
    return min(capacity, _round_up(longest, _UNIT)) if length <= longest else capacity


def _room_for(states: Tensor, capacity: int, start: int = 0) -> Tensor:
    """Attention gives the unused positions no weight, but they must be finite."""
    buffer = states.new_empty((*states.shape[:-2], capacity, states.shape[-1]))
    end = start + states.shape[-2]
    buffer[..., :start, :].zero_()
    buffer[..., start:end, :] = states
    buffer[..., end:, :].zero_()
    return buffer


class GrowingLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """Acts as a dynamic layer does. Its keys and values are the start of larger buffers."""

    def __init__(self, window: int | None = None) -> None:
        self.buffers: tuple[Tensor, ...] = ()
        self.length = self.capacity = 0
        self.sliding_window, self.is_sliding = window, window is not None

    @property
    def is_initialized(self) -> bool:
        return bool(self.buffers)

    @property
    def keys(self) -> Tensor | None:
        return self._visible(self.length)[0] if self.buffers else None

    @property
    def values(self) -> Tensor | None:
        return self._visible(self.length)[1] if self.buffers else None

    def _first_visible(self, position: int) -> int:
        return max(position - self.sliding_window + 1, 0) if self.sliding_window else 0

    def _visible(self, position: int) -> tuple[Tensor, ...]:
        start = self._first_visible(position)
        return tuple(own[..., start : self.length, :] for own in self.buffers)

    def reserve(self, capacity: int) -> None:
        if capacity > self.capacity:
            used = [own[..., : self.length, :] for own in self.buffers]
            self.buffers, self.capacity = tuple(_room_for(own, capacity) for own in used), capacity

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        past, end = self.length, self.length + keys.shape[-2]
        if end > self.capacity:
            self.reserve(capacity_for(end, 0))
        if self.buffers:
            for buffer, states in zip(self.buffers, (keys, values), strict=True):
                buffer[..., past:end, :] = states
        else:
            self.buffers = _room_for(keys, self.capacity), _room_for(values, self.capacity)
        self.length = end
        return self._visible(past)

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        start = self._first_visible(self.length)
        return self.length + query_length - start, start

    def reset(self) -> None:
        self.buffers, self.length = (), 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes a negative number of tokens, not {tokens_to_remove}")
        self.length = max(self.length + int(tokens_to_remove), 0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for used in self._visible(self.length):
            used.copy_(used.index_select(0, beam_idx.to(used.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.buffers = tuple(own.repeat_interleave(repeats, dim=0) for own in self.buffers)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.buffers = tuple(own[indices, ...] for own in self.buffers)

    def take_over(self, layer: Any, longest: int) -> None:
        """The dynamic layer's tensors are not written, since other caches may share them."""
        if length := layer.get_seq_length():
            capacity, start = capacity_for(length + 1, longest), length - layer.keys.shape[-2]
            self.buffers = tuple(
                _room_for(own, capacity, start) for own in (layer.keys, layer.values)
            )
            self.length, self.capacity = length, capacity
            layer.keys = layer.values = None

    def hand_back(self, layer: Any) -> None:
        if not self.buffers:
            return
        if not layer.is_initialized:
            layer.lazy_initialization(*self.buffers)
        # A layer that records its past can be cropped back to before its window.
        layer.keys, layer.values = self._visible(
            0 if getattr(layer, "record_past", 0) else self.length
        )
        if self.is_sliding:
            layer.cumulative_length = self.length


class _TracedLayer(cache_utils.StaticLayer):  # type: ignore[misc]
    """A growing layer whose length is a tensor. The model's mask hides what is not visible."""

    def __init__(self, layer: GrowingLayer, length: Tensor) -> None:
        self.keys, self.values = layer.buffers
        self.cumulative_length, self.max_cache_len = length, layer.capacity
        self.sliding_window, self.is_sliding = layer.sliding_window, layer.is_sliding
        self.is_initialized, self.device = True, length.device

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        count = keys.shape[-2]
        positions = torch.arange(count, device=self.device) + self.cumulative_length
        self.cumulative_length = self.cumulative_length + count
        self.keys.index_copy_(-2, positions, keys.to(self.keys.dtype))
        self.values.index_copy_(-2, positions, values.to(self.values.dtype))
        return self.keys, self.values


def own_part(cache: Any) -> Any:
    """The part of a cache that grows with the generated text."""
    is_pair = type(cache) is cache_utils.EncoderDecoderCache
    return cache.self_attention_cache if is_pair else cache


def with_length(cache: Any, length: Tensor) -> Any:
    """A cache on the same memory, for a trace that serves every length."""
    traced = copy.copy(cache)
    if own_part(cache) is not cache:
        traced.self_attention_cache = with_length(own_part(cache), length)
        return traced
    traced.layers = [
        _TracedLayer(layer, length) if type(layer) is GrowingLayer and layer.buffers else layer
        for layer in cache.layers
    ]
    return traced


def assign(cache: Any, other: Any) -> None:
    """Gives the cache the contents of a copy of it. The caches in a pair stay the same objects."""
    for name, value in vars(other).items():
        if isinstance(value, cache_utils.Cache):
            assign(getattr(cache, name), value)
        elif name == "layers":
            _assign_layers(cache.layers, value)
        else:
            vars(cache)[name] = value


def _assign_layers(layers: list[Any], others: list[Any]) -> None:
    for layer, other in zip(layers, others, strict=False):
        vars(layer).update(vars(other))
    layers += others[len(layers) :]


def obstacle_in(cache: Any) -> str | None:
    own = own_part(cache)
    if type(own) is not cache_utils.DynamicCache or own.offloading:
        return f"generate() has {'no cache' if own is None else 'a ' + type(own).__name__}"
    for layer in own.layers:
        if type(layer) not in (*_DYNAMIC, cache_utils.DummyLayer, cache_utils.LinearAttentionLayer):
            return f"its cache has a {type(layer).__name__}"
    return None


@contextlib.contextmanager
def growing(cache: Any, longest: int) -> Iterator[None]:
    """Meanwhile a dynamic cache has growing layers. Afterwards its own hold the result."""
    originals, replicated = list(cache.layers), cache.layer_class_to_replicate
    make: Callable[[], Any] = replicated
    try:
        if replicated is cache_utils.DynamicLayer:
            cache.layer_class_to_replicate = GrowingLayer
        for i, layer in enumerate(originals):
            if type(layer) in _DYNAMIC:
                own = GrowingLayer(layer.sliding_window if layer.is_sliding else None)
                own.take_over(layer, longest)
                cache.layers[i] = own
        yield
    finally:
        cache.layer_class_to_replicate = replicated
        for i, layer in enumerate(cache.layers):
            if type(layer) is GrowingLayer:
                cache.layers[i] = originals[i] if i < len(originals) else make()
                layer.hand_back(cache.layers[i])
