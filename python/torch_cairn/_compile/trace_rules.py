"""Tells Dynamo how to trace `torch.npu`. Importing this module does so."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import trace_rules, utils
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import (
    CallFunctionNoArgsSource,
    DictGetItemSource,
    GetItemSource,
    GlobalSource,
)
from torch._dynamo.variables import ctx_manager
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.constant import ConstantVariable
from torch._dynamo.variables.dicts import ConstDictVariable
from torch._dynamo.variables.lists import TupleVariable
from torch._dynamo.variables.streams import StreamContextVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._dynamo.variables.user_defined import UserDefinedClassVariable
from torch._guards import Source
from torch.fx.experimental.symbolic_shapes import DimDynamic

from torch_cairn import npu
from torch_cairn._compile.capture import outside_capture
from torch_cairn.npu._device import index_of

# Like `torch.cuda`'s, their functions are not traced into. One without a rule breaks the graph.
_SKIPPED = (
    *("_device", "_graphed", "_legacy_types", "_pools", "_runtime", "graphs", "memory", "mstx"),
    *("npu_config", "placement", "random", "streams"),
)


def _bound(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any]:
    constants = {name: value.as_python_constant() for name, value in kwargs.items()}
    return functools.partial(function, *(arg.as_python_constant() for arg in args), **constants)


def _global(tx: Any, value: object) -> Source:
    return GlobalSource(tx.output.install_global_by_id("__npu", value))


def _guard(tx: Any, query: Callable[[], Any]) -> None:
    source = CallFunctionNoArgsSource(_global(tx, query))
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def _break_if_allowed(tx: Any, function: Callable[..., Any]) -> None:
    """For calls that are best left between two graphs, but can be in one if they must."""
    if not tx.one_graph and not tx.error_on_graph_break:
        unimplemented(
            gb_type="torch.npu call between graphs",
            context=function.__name__,
            explanation=f"torch.npu.{function.__name__} is traced only under fullgraph=True.",
            hints=[],
        )


def _fixed(called: Any, tx: Any, *args: Any, **kwargs: Any) -> VariableTracker:
    """The answer never changes."""
    answer = _bound(called.value, args, kwargs)()
    source = None if isinstance(answer, int | str | list) else _global(tx, answer)
    traced: VariableTracker = VariableTracker.build(tx, answer, source)
    return traced


def _setting(called: Any, tx: Any, *args: Any, **kwargs: Any) -> VariableTracker:
    """The answer is one of a few, and another means another graph."""
    query = _bound(called.value, args, kwargs)
    _guard(tx, query)
    traced: VariableTracker = ConstantVariable.create(query())
    return traced


def _as_input(tx: Any, value: Any, source: Source) -> VariableTracker:
    if isinstance(value, dict):
        return ConstDictVariable(
            {
                ConstantVariable.create(key): _as_input(tx, item, DictGetItemSource(source, key))
                for key, item in value.items()
            }
        )
    if isinstance(value, tuple):
        items = enumerate(value)
        return TupleVariable([_as_input(tx, item, GetItemSource(source, i)) for i, item in items])
    number: Any = VariableBuilder(tx, source).wrap_symint(value, DimDynamic.DYNAMIC)
    # With its source, it would be read a second time if it is returned.
    return SymNodeVariable(number.proxy, number.sym_num)


def _figure(called: Any, tx: Any, *args: Any, **kwargs: Any) -> VariableTracker:
    """The answer changes all the time, so it is an input of the graph, read as each call starts."""
    _break_if_allowed(tx, called.value)
    query = _bound(called.value, args, kwargs)
    return _as_input(tx, query(), CallFunctionNoArgsSource(_global(tx, query)))


def _device_named(tx: Any, device: Any) -> VariableTracker:
    _guard(tx, npu.current_device)
    index = index_of(None if device is None else device.as_python_constant())
    return ConstantVariable.create(torch.device("npu", index))


def _default_stream(called: Any, tx: Any, device: Any = None) -> VariableTracker:
    return _fixed(called, tx, _device_named(tx, device))


def _current_stream(called: Any, tx: Any, device: Any = None) -> VariableTracker:
    """Dynamo follows the streams that the traced code enters, and the one that it starts on."""
    wanted = None if device is None else _device_named(tx, device).as_python_constant()
    stream: VariableTracker = tx.symbolic_stream_state.cur_stream(wanted)
    if wanted is not None and stream.device != wanted:  # type: ignore[attr-defined]
        unimplemented(
            gb_type="torch.npu.current_stream of another device",
            context=str(wanted),
            explanation="Dynamo follows only the current device's stream.",
            hints=[],
        )
    return stream


def _stream_context(called: Any, tx: Any, stream: Any) -> VariableTracker:
    if stream.is_constant_none():
        return ctx_manager.NullContextVariable()
    _break_if_allowed(tx, called.value)
    return StreamContextVariable.create(tx, stream)


def _synchronize(called: Any, tx: Any, device: Any = None) -> VariableTracker:
    _break_if_allowed(tx, called.value)
    generic = TorchInGraphFunctionVariable(torch.accelerator.synchronize)
    return generic.call_function(tx, [_device_named(tx, device)], {})


def _new_event(called: Any, tx: Any, *args: Any, **kwargs: Any) -> VariableTracker:
    _break_if_allowed(tx, called.value)
    _bound(called.value, args, kwargs)()  # refuses what an npu event cannot be
    options = dict(zip(("enable_timing", "blocking", "interprocess"), args, strict=False)) | kwargs
    generic = UserDefinedClassVariable(torch.Event)
    return generic.call_function(tx, [ConstantVariable.create("npu")], options)


def _autocast(called: Any, tx: Any, *args: Any, **kwargs: Any) -> VariableTracker:
    made = _bound(called.value, args, kwargs)()
    settings = "npu", made.fast_dtype, made._enabled, made._cache_enabled
    return ctx_manager.AutocastModeVariable(settings)


class _DeviceContext(ctx_manager.AcceleratorDeviceIndexVariable):
    _get_device_index_fn = staticmethod(lambda device, **options: npu.device(device).idx)


_RULES: dict[Callable[..., VariableTracker], list[Any]] = {
    _fixed: [
        npu.device_count,
        npu.get_amp_supported_dtype,
        npu.get_device_name,
        npu.get_device_properties,
        npu.is_available,
        npu.is_bf16_supported,
    ],
    _setting: [
        npu.current_device,
        npu.get_deterministic_level,
        npu.get_device_capability,
        npu.get_task_queue_enable,
        npu.is_current_stream_capturing,
        npu.is_initialized,
    ],
    _figure: [
        npu.initial_seed,
        npu.max_memory_allocated,
        npu.max_memory_reserved,
        npu.mem_get_info,
        npu.memory_allocated,
        npu.memory_reserved,
        npu.memory_stats,
        npu.runtime_stats,
    ],
    _default_stream: [npu.default_stream],
    _current_stream: [npu.current_stream],
    _stream_context: [npu.stream],
    _synchronize: [npu.synchronize],
    _new_event: [npu.Event],
    _autocast: [npu.amp.autocast],
}


def _add_rules() -> None:
    for rule, functions in _RULES.items():
        for function in functions:
            trace_rules._allowed_callable_ids.add(id(function))
            TorchInGraphFunctionVariable._get_handlers()[function] = rule


for _name in _SKIPPED:
    trace_rules.add(f"{npu.__name__}.{_name}")
UserDefinedClassVariable._in_graph_classes().add(npu.Stream)
# After transfer_to_npu the class is `torch.cuda.device` too, and may have CUDA's entry to replace.
ctx_manager._device_context_manager_map[npu.device] = _DeviceContext
# This runs each op on fake tensors, but a constant such as `torch.tensor([1, 2])` is made for real.
utils.run_node = outside_capture()(utils.run_node)
# Dynamo calls this when it first meets one of the package's functions.
trace_rules.add_module_init_func("torch_cairn", _add_rules)
