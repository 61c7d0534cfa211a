"""Changing a captured op, which serving code does to give its attention new lengths."""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves

from torch_cairn import _C
from torch_cairn.npu import streams

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def graph_task_group_begin(stream: torch.Stream) -> None:
    """Start a group of captured ops that can be replaced later."""
    _C.begin_task_group(streams._checked(stream))


def graph_task_group_end(stream: torch.Stream) -> _C.TaskGroup:
    """End the group, and give its handle."""
    return _C.end_task_group(streams._checked(stream))


def graph_task_update_begin(stream: torch.Stream, handle: _C.TaskGroup) -> None:
    """The ops that this thread launches from now on do not run, but replace the group's."""
    if not isinstance(handle, _C.TaskGroup):
        raise TypeError(f"Expected a handle from graph_task_group_end, but got {handle!r}")
    _C.begin_task_update(streams._checked(stream), handle)


def graph_task_update_end(stream: torch.Stream) -> None:
    _C.end_task_update(streams._checked(stream))


@dataclass
class _GroupedCall:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    results: Any
    handle: _C.TaskGroup
    event: streams.ExternalEvent

    def update(self, stream: torch.Stream, changes: Mapping[str, Any]) -> None:
        new = self.arguments | {key: changes[key] for key in changes if key in self.arguments}
        graph_task_update_begin(stream, self.handle)
        try:
            results = self.function(**new)
            for kept, own in zip(tree_leaves(self.results), tree_leaves(results), strict=True):
                if isinstance(kept, torch.Tensor) and kept is not own:
                    kept.copy_(own)
        except BaseException:
            _C.cancel_task_update()
            raise
        graph_task_update_end(stream)
        self.arguments = new
        self.event.record(stream)


class GroupedCalls:
    """The calls that `auto_dispatch_capture` has put into task groups, for one graph."""

    def __init__(self) -> None:
        self._calls: list[_GroupedCall] = []
        self._is_in_call = False
        self._device = _C.current_device()  # an updating thread may have another current

    def call(self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        if self._is_in_call or not _C.is_capturing():
            return function(*args, **kwargs)
        arguments = inspect.signature(function).bind(*args, **kwargs)
        arguments.apply_defaults()
        stream, event = streams.current_stream(), streams.ExternalEvent()
        event.wait(stream)
        event.reset(stream)
        graph_task_group_begin(stream)
        self._is_in_call = True
        try:
            results = function(*args, **kwargs)
        finally:
            self._is_in_call = False
            handle = graph_task_group_end(stream)
        self._calls.append(_GroupedCall(function, arguments.arguments, results, handle, event))
        return results

    def update(self, changes: Sequence[Mapping[str, Any]]) -> None:
        if len(changes) not in (1, len(self._calls)):
            raise RuntimeError(
                f"Currently, there are {len(self._calls)} operators that need to be updated by "
                f"capture, and there are only {len(changes)} elements in the incoming "
                "cpu_update_input list"
            )
        names = {name for own in changes for name in own}
        known = {name for call in self._calls for name in call.arguments}
        if names and not known:
            warnings.warn(
                "NPUGraph.update changes nothing: the capture met no attention op that it can "
                "update. One that torch.compile calls by its name in torch.ops keeps its lengths",
                stacklevel=3,
            )
        elif names and not names & known:
            raise RuntimeError(f"No captured op has an argument named {min(names)!r}")
        stream = _update_stream(self._device)
        with streams.stream(stream), torch.inference_mode():
            for number, call in enumerate(self._calls):
                call.update(stream, changes[number % len(changes)])


@functools.cache
def _update_stream(device: int) -> torch.Stream:
    return streams.Stream(device)


# Of each capture that has `auto_dispatch_capture`, by its thread, which may use several streams.
grouping: dict[int, GroupedCalls] = {}


@_disable_dynamo
def _call_grouped(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    calls = None if torch.compiler.is_compiling() else grouping.get(threading.get_ident())
    return calls.call(function, *args, **kwargs) if calls else function(*args, **kwargs)


def updatable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks an op whose arguments `NPUGraph.update` can change."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # torch.compile guards on this, and so leaves the op out of its graph for such a capture.
        if not grouping:
            return function(*args, **kwargs)
        result: Result = _call_grouped(function, *args, **kwargs)
        return result

    return call
