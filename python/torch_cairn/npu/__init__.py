"""`torch.npu`. Where `torch.cuda` has the same name, it means the same."""

from typing import Any

from torch_cairn.npu import _sanitizer, amp, graphs, memory, placement, random, streams
from torch_cairn.npu._device import (
    _is_in_bad_fork,
    _lazy_init,
    config,
    current_device,
    device,
    device_count,
    get_amp_supported_dtype,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_compile_mode,
    set_device,
    synchronize,
)
from torch_cairn.npu._graphed import make_graphed_callables
from torch_cairn.npu._runtime import (
    get_deterministic_level,
    get_task_queue_enable,
    host_call_stats,
    runtime_stats,
    set_deterministic_level,
    set_task_queue_enable,
)
from torch_cairn.npu._task_groups import (
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
)
from torch_cairn.npu.graphs import NPUGraph, graph, graph_pool_handle, is_current_stream_capturing
from torch_cairn.npu.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from torch_cairn.npu.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_cairn.npu.streams import (
    Event,
    ExternalEvent,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    stream,
)

# torch.utils.checkpoint saves the generator's state only if this is true, and otherwise gives wrong
# gradients in silence. The generator is ready from the start.
_initialized = True


def __getattr__(name: str) -> Any:
    if name == "default_generators":  # the device count may change until the first use
        return random._all_generators()
    raise AttributeError(f"module 'torch.npu' has no attribute {name!r}: Cairn does not provide it")


__all__ = [
    "Event",
    "ExternalEvent",
    "NPUGraph",
    "Stream",
    "_is_in_bad_fork",
    "_lazy_init",
    "_sanitizer",
    "amp",
    "config",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_deterministic_level",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "get_task_queue_enable",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "graphs",
    "host_call_stats",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "make_graphed_callables",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "placement",
    "random",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "runtime_stats",
    "seed",
    "seed_all",
    "set_compile_mode",
    "set_deterministic_level",
    "set_device",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "set_task_queue_enable",
    "stream",
    "streams",
    "synchronize",
]
