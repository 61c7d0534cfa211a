"""The forward passes of one generate() call: its prompt in chunks, then a replay for each token."""

import contextlib
import dataclasses
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.integrations import sdpa_attention

from torch_cairn._optimize import effects, kv_cache
from torch_cairn._optimize.graphs import Call, Graphs, Repeat
from torch_cairn._optimize.kv_cache import GrowingLayer
from torch_cairn._optimize.trees import Tree, Uncapturable
from torch_cairn._optimize.walk import has_global_hooks, has_hook

# A step of up to this many tokens, such as a draft to verify, shares a graph with every length.
_LONGEST_STEP = 32
# Drafts vary in length, and a trace costs as much as this many replays save. So it waits for them.
_RARE_STEPS = 4
# A prompt is read this many tokens at a time, which bounds its activations. Matmuls gain no more.
_CHUNK = 512
# A last chunk that is shorter joins the one before, since matmuls round few rows another way.
_SHORTEST_CHUNK = 128
# From this many tokens, fusing a prompt's ops saves more than tracing them costs.
_WORTH_TRACING = 256


_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids")

_CACHE = ...  # stands for the cache in a traced step's output

Forward = Callable[..., Any]

_this_thread = threading.local()


def _let_attention_group_heads() -> None:
    """With a mask, transformers would copy each key and value head once for each query head."""
    original = sdpa_attention.use_gqa_in_sdpa

    def use_gqa_in_sdpa(*args: Any, **kwargs: Any) -> bool:
        if not torch.compiler.is_compiling() and getattr(_this_thread, "groups_heads", False):
            return True
        return bool(original(*args, **kwargs))

    sdpa_attention.use_gqa_in_sdpa = use_gqa_in_sdpa


_let_attention_group_heads()


@contextlib.contextmanager
def grouping_heads() -> Iterator[None]:
    _this_thread.groups_heads = True
    try:
        yield
    finally:
        _this_thread.groups_heads = False


def obstacle_to(model: Any, cache: Any) -> str | None:
    """Why the model's steps cannot share a graph."""
    if obstacle := kv_cache.obstacle_in(cache):
        return obstacle
    own = kv_cache.own_part(cache)
    if not model._can_compile_fullgraph and not (own.layers and all(own.is_linear)):
        return "transformers does not support a cache of fixed size for it"
    if any(own.is_sliding) and not _masks_its_window(model):
        return "only its cache applies its sliding window"
    return None


def _masks_its_window(model: Any) -> bool:
    sources = (type(model), type(model.get_decoder()))
    makers = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
    return any(makers & vars(sys.modules[kind.__module__]).keys() for kind in sources)


def reads_left_to_right(config: Any) -> bool:
    """Some rotary embeddings depend on the length of the whole prompt."""
    config = config.get_text_config(decoder=True)
    rope = str(getattr(config, "rope_parameters", ""))
    return (
        not ("dynamic" in rope or "longrope" in rope)
        and getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
    )


@dataclasses.dataclass
class Step:
    """A replay for one token, which serves the next once its inputs have been overwritten."""

    repeat: Repeat
    layers: list[GrowingLayer]
    length: int
    capacity: int

    def run(self, checks: bool) -> Any:
        """The output, or None if the cache is full or the model has changed."""
        result = self.repeat(checks) if self.length < self.capacity else None
        if result is None:
            return None
        self.length += 1
        for layer in self.layers:
            layer.length = self.length
        return result[0]


class Steps:
    """`cache` must have growing layers for as long as this is used."""

    def __init__(self, model: Any, graphs: Graphs, cache: Any, longest: int) -> None:
        self.model, self.cache = model, cache
        self.prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self.latest: Step | None = None  # the latest forward pass, if it can be repeated
        self._graphs, self._longest, self._device = graphs, longest, model.device
        self._own = kv_cache.own_part(cache)
        self._has_run = False

    def _layers(self) -> list[GrowingLayer]:
        return [layer for layer in self._own.layers if type(layer) is GrowingLayer]

    def _recurrent(self) -> list[Any]:
        return [own for own in self._own.layers if type(own) is cache_utils.LinearAttentionLayer]

    def _has_past(self) -> bool:
        if self._has_run:
            return True
        is_crossed = self._own is self.cache or self.cache.cross_attention_cache.is_initialized
        return is_crossed and any(layer.length for layer in self._layers())

    @effects.optimizing()
    def run(self, forward: Forward, inputs: dict[str, Any], key: Hashable = None) -> Any:
        """Does what `forward(model, **inputs)` would. Each function needs its own key."""
        self.latest = None
        if inputs.get("cache") is not self.cache:
            return forward(self.model, **inputs)
        tokens = inputs.get(f"{self.prefix}input_ids")
        if tokens is None:
            tokens = inputs.get(f"{self.prefix}inputs_embeds")
        if tokens is None or tokens.dim() < 2 or not inputs.get("return_dict", True):
            return forward(self.model, **inputs)
        if inputs.get("output_attentions") or self.model.config.output_attentions:
            reason = "generate() returns attention weights, whose shapes grow"
            self._graphs.explain(self.model, reason)
            return forward(self.model, **inputs)
        inputs = {name: value for name, value in inputs.items() if name != "cache"}
        has_past, self._has_run = self._has_past(), True
        count = tokens.shape[1]
        if has_past and count <= _LONGEST_STEP:
            return self._step(forward, inputs, count, key)
        self._reserve(count)
        for chunk, size in self._chunks(inputs, count):
            output = self._read_prompt(forward, chunk, tokens.shape[0] * size)
        return output

    def _reserve(self, count: int) -> tuple[list[GrowingLayer], int, int]:
        """Gives the layers, their length and their capacity."""
        layers = self._layers()
        if not layers:
            return layers, 0, 0
        length, capacity = layers[0].length, layers[0].capacity
        if length + count > capacity:
            capacity = kv_cache.capacity_for(length + count, self._longest)
        for layer in layers:
            if layer.capacity < capacity:
                layer.reserve(capacity)
        return layers, length, capacity

    def _chunks(self, inputs: dict[str, Any], count: int) -> Iterator[tuple[dict[str, Any], int]]:
        mask, kept = inputs.get("attention_mask"), inputs.get("logits_to_keep")
        plain = (*_PER_TOKEN, "attention_mask")
        if (
            count < _CHUNK + _SHORTEST_CHUNK
            or self.prefix
            or self._recurrent()
            or not (isinstance(kept, int) and 0 < kept <= _SHORTEST_CHUNK)
            or (mask is not None and (not isinstance(mask, Tensor) or mask.dim() != 2))
            or inputs.get("output_hidden_states", self.model.config.output_hidden_states)
            or any(not isinstance(inputs[name], int | None) for name in inputs.keys() - plain)
            or any(inputs[name].shape[1] != count for name in _PER_TOKEN if _has(inputs, name))
            or not reads_left_to_right(self.model.config)
            # A hook would take each chunk for the prompt.
            or has_global_hooks()
            or any(has_hook(own) for own in self.model.modules() if own is not self.model)
        ):
            yield inputs, count
            return
        starts = range(0, count - _SHORTEST_CHUNK + 1, _CHUNK)
        for start, end in zip(starts, [*starts[1:], count], strict=True):
            chunk = {name: inputs[name][:, start:end] for name in _PER_TOKEN if _has(inputs, name)}
            if mask is not None:
                chunk["attention_mask"] = mask[:, : mask.shape[1] - count + end]
            chunk = {
                n: own.clone(memory_format=torch.contiguous_format) for n, own in chunk.items()
            }
            yield inputs | chunk, end - start

    def _read_prompt(self, forward: Forward, inputs: dict[str, Any], tokens: int) -> Any:
        """Its graph is for these exact lengths, so it has no padding to compute."""
        if self._recurrent():  # those layers set themselves up from tensors on the CPU
            return forward(self.model, cache=self.cache, **inputs)

        try:
            tree = Tree(self.cache)
        except Uncapturable:  # the caller has put something of its own on the cache
            return forward(self.model, cache=self.cache, **inputs)

        def read() -> tuple[Any, Any]:
            cache = tree.copy()  # since a replay cannot change Python objects
            with grouping_heads():
                return forward(self.model, cache=cache, **inputs), cache

        call = Call(read, (inputs, self.cache), key="prompt", is_likely_again=False)
        call.is_worth_tracing = tokens >= _WORTH_TRACING
        (output, cache), _ = self._graphs.run(self.model, call)
        kv_cache.assign(self.cache, cache)
        if output.get("cache") is cache:
            output["cache"] = self.cache
        return output

    def _step(self, forward: Forward, inputs: dict[str, Any], count: int, key: Hashable) -> Any:
        """Its graph is for the cache's capacity, and takes the length as a tensor."""

        def eager() -> Any:
            return forward(self.model, cache=self.cache, **inputs)

        layers, length, capacity = self._reserve(count)
        fixed, name = dict(inputs), f"{self.prefix}attention_mask"
        if (mask := inputs.get(name)) is not None and layers:
            if not isinstance(mask, Tensor) or mask.shape[1:] != (length + count,):
                return eager()
            fixed[name] = torch.nn.functional.pad(mask, (0, capacity - length - count), value=1)
        position = torch.full((), length, device=self._device)
        tensors = [own for layer in layers for own in layer.buffers]
        if self._own is not self.cache:
            crossed = self.cache.cross_attention_cache.layers
            tensors += [t for own in crossed if own.is_initialized for t in (own.keys, own.values)]

        def trace() -> Any:
            cache, masked = kv_cache.with_length(self.cache, position), dict(fixed)
            # With no mask, some models would make one as long as the cache, which is now a tensor.
            if layers and name in inspect.signature(self.model.forward).parameters:
                is_used = torch.arange(capacity, device=self._device) < position + count
                given = is_used.new_ones(len(tensors[0]), 1).long() if mask is None else fixed[name]
                masked[name] = given * is_used
            with grouping_heads():
                output = forward(self.model, cache=cache, **masked)
            if output.get("cache") is not cache:
                raise Uncapturable("it replaces the cache that generate() gives it")
            position.add_(count)
            output["cache"] = _CACHE
            return output

        windows = tuple([layer.sliding_window for layer in layers])
        key = key, capacity, windows, *[own.shape for own in tensors[-1:]]
        call = Call(trace, (fixed, self._recurrent()), (position, *tensors), key, eager, count == 1)
        call.calls_to_wait = 0 if count == 1 else _RARE_STEPS
        output, repeat = self._graphs.run(self.model, call)
        if output.get("cache") is _CACHE:
            output["cache"] = self.cache
            layers = [layer for layer in layers if layer.buffers]
            for layer in layers:
                layer.length = length + count
            if repeat and count == 1 and (layers or mask is None):
                self.latest = Step(repeat, layers, length + 1, capacity or sys.maxsize)
        return output


def _has(inputs: dict[str, Any], name: str) -> bool:
    return inputs.get(name) is not None
