"""Where transformers' generate() meets an optimised model."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import cache_utils

from torch_cairn._optimize import effects, kv_cache, sampling, trees
from torch_cairn._optimize.graphs import Graphs, graphs_of
from torch_cairn._optimize.steps import Steps, obstacle_to

_DECODING_METHODS = ("_sample", "_beam_search", "_assisted_decoding")

# The generate() calls under way, by the id of their cache. None is one that runs eagerly.
_under_way: dict[int, Steps | None] = {}

trees.records += [cache_utils.Cache, cache_utils.CacheLayerMixin, cache_utils.DummyLayer]
trees.records += [cache_utils.LinearAttentionCacheLayerMixin]


def with_steps(run: Callable[..., Any], run_eagerly: Callable[..., Any]) -> Callable[..., Any]:
    """`run` takes the model's calls that are no step of generate()."""

    def run_step(graphs: Graphs, model: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if id(cache) not in _under_way:
            own = kv_cache.own_part(kwargs.get("past_key_values") if cache is None else cache)
            if type(own) is cache_utils.StaticCache and not own.is_initialized:
                return run_eagerly(model, forward, args, kwargs)  # which allocates it, once
            return run(graphs, model, forward, args, kwargs)
        steps = _under_way[id(cache)]
        if steps is None or steps.model is not model or args:
            return run_eagerly(model, forward, args, kwargs)
        return steps.run(forward, kwargs)

    return run_step


def overrides(base: Any) -> dict[str, Any]:
    members = {name: _with_growing_cache(base, name) for name in _DECODING_METHODS}
    # transformers would otherwise work out a subclass's anew, from annotations.
    return members | {"config_class": getattr(base, "config_class", None)}


def _with_growing_cache(base: Any, name: str) -> Callable[..., Any]:
    decode = getattr(base, name)
    # generate() lets a tokenizer, which stop_strings needs, fall through to the forward pass.
    taken = {*inspect.signature(decode).parameters, *inspect.signature(base.forward).parameters}
    unused = {"tokenizer", "assistant_tokenizer"} - taken

    @functools.wraps(decode)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = {key: value for key, value in kwargs.items() if key not in unused}
        cache = kwargs.get("cache")
        if cache is None or id(cache) in _under_way or effects.is_being_traced():
            return decode(model, *args, **kwargs)
        # The steps of a static cache have one layout already, and are calls like any other.
        if type(kv_cache.own_part(cache)) is cache_utils.StaticCache:
            return decode(model, *args, **kwargs)
        obstacle = obstacle_to(model, cache)
        if model.device.type != "npu":
            obstacle = f"it is on {model.device}, and not on the npu"
        try:
            if obstacle:
                graphs_of(model).explain(model, obstacle)
                _under_way[id(cache)] = None
                return decode(model, *args, **kwargs)
            longest = kwargs["generation_config"].max_length - 1  # the last token is never read
            with kv_cache.growing(kv_cache.own_part(cache), longest):
                _under_way[id(cache)] = steps = Steps(model, graphs_of(model), cache, longest)
                if (
                    name == "_sample"
                    and len(args) == 1
                    and sampling.fits(model, base, *args, kwargs)
                ):
                    return sampling.sample(steps, base.forward, *args, **kwargs)
                return decode(model, *args, **kwargs)
        finally:
            if ended := _under_way.pop(id(cache), None):
                ended.latest = None  # a cycle, which would keep the cache's memory

    return method
