"""transformers' offloaded caches order their copies with `torch.cuda`'s streams."""

from types import ModuleType
from typing import Any

from torch import Tensor

from torch_cairn._extensions.wrapping import Function, wrap


def _update(
    stock: Function,
    cache: Any,
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The copies go on the current stream. They use the same cores as any op, so a stream of their
    own would gain nothing."""
    if not getattr(cache, "offloading", False) or key_states.device.type != "npu":
        return stock(cache, key_states, value_states, layer_idx, *args, **kwargs)
    if layer_idx < len(cache.layers):
        cache.layers[layer_idx].prefetch()
    cache.offloading = False
    try:
        states = stock(cache, key_states, value_states, layer_idx, *args, **kwargs)
    finally:
        cache.offloading = True
    cache.offload(layer_idx, cache.only_non_sliding)
    return states


def extend(module: ModuleType) -> None:
    cache = getattr(module, "Cache", None)
    if hasattr(cache, "prefetch"):  # earlier releases have a class for each kind of cache
        wrap(cache, "update", _update)
