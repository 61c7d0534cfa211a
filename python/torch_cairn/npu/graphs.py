"""Capturing a stream's work once, and replaying it with one call."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_cairn import _C
from torch_cairn.npu import _task_groups, streams
from torch_cairn.npu._task_groups import graph_task_group_begin as graph_task_group_begin
from torch_cairn.npu._task_groups import graph_task_group_end as graph_task_group_end
from torch_cairn.npu._task_groups import graph_task_update_begin as graph_task_update_begin
from torch_cairn.npu._task_groups import graph_task_update_end as graph_task_update_end

Pool = tuple[int, int]

_ERROR_MODES = ("global", "thread_local", "relaxed")


def is_current_stream_capturing() -> bool:
    return _C.is_capturing()


def graph_pool_handle() -> Pool:
    """A new pool's handle. Graphs that are given the same one share their temporaries' memory."""
    return (0, _C.new_graph_pool())


class NPUGraph:
    """Captured work. The end of the capture compiles it, and a replay gives eager mode's bits."""

    def __init__(self) -> None:
        self._graph = _C.Graph()
        self._before_replay: set[Callable[[], None]] = set()
        self._grouped_calls: _task_groups.GroupedCalls | None = None

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in _ERROR_MODES:
            raise RuntimeError(
                f"Unknown capture error mode {capture_error_mode!r}: expected one of {_ERROR_MODES}"
            )
        self._graph.begin(pool or (0, 0), _ERROR_MODES.index(capture_error_mode))
        _captures[streams.current_stream()] = self

    def capture_end(self) -> None:
        self._forget_stream()
        self._graph.end()

    def _forget_stream(self) -> None:
        for stream, own in list(_captures.items()):
            if own is self:
                _captures.pop(stream, None)
        for thread, calls in list(_task_groups.grouping.items()):
            if calls is self._grouped_calls:
                del _task_groups.grouping[thread]

    def replay(self) -> None:
        """Queue the captured work on the current stream."""
        for action in self._before_replay:
            action()
        self._graph.replay()

    def reset(self) -> None:
        """Abandon the capture or drop the captured work, and give back the memory that it kept."""
        self._forget_stream()
        self._graph.reset()
        self._before_replay.clear()
        self._grouped_calls = None

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """Give the captured attention ops new arguments, by name: one mapping for each, or for all.

        Each replay of a graph that has `auto_dispatch_capture` waits for one update.
        """
        if self._grouped_calls is None:
            raise RuntimeError(
                "The current graph configuration does not support update,"
                "Try to capture by setting auto_dispatch_capture=True during capture"
            )
        self._grouped_calls.update(cpu_update_input)

    def pool(self) -> Pool:
        return self._graph.pool()

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Check that the graph can draw from the generator. Its first draw registers it."""
        if not isinstance(generator, torch.Generator) or generator.device.type != "npu":
            raise RuntimeError(f"Expected an npu generator, but got {generator!r}")

    def enable_debug_mode(self) -> None:
        """Accepted for code written for cards. `debug_dump` works without it."""

    def debug_dump(self, debug_path: str | os.PathLike[str]) -> None:
        """Write the ops before and after compiling, the arena and the generated source.

        A path that ends in `.dot` or `.gv` gets a Graphviz picture, and any other gets JSON.
        """
        self._graph.dump(os.fsencode(debug_path))


# Each graph that is being captured, by the stream that it began on.
_captures: weakref.WeakValueDictionary[torch.Stream, NPUGraph] = weakref.WeakValueDictionary()


def _call_before_replays(action: Callable[[], None]) -> bool:
    """Gives the action to the graph that began capturing on the current stream, if there is one."""
    own = _captures.get(streams.current_stream())
    if own is not None:
        own._before_replay.add(action)
    return own is not None


class graph:
    """A context that captures into `npu_graph`. An exception that leaves it resets the graph."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Pool | None = None,
        stream: torch.Stream | None = None,
        capture_error_mode: str = "global",
        auto_dispatch_capture: bool = False,
    ) -> None:
        self.auto_dispatch_capture = auto_dispatch_capture
        self.npu_graph = npu_graph
        self.pool = pool
        self.capture_stream = capture_stream() if stream is None else stream
        self.capture_error_mode = capture_error_mode
        self._on_stream = streams.stream(self.capture_stream)

    def __enter__(self) -> None:
        # An error from earlier work belongs here, not at the first replay.
        if not is_current_stream_capturing():
            streams.current_stream().synchronize()
        self._on_stream.__enter__()
        try:
            self.npu_graph.capture_begin(self.pool, self.capture_error_mode)
        except BaseException:
            self._on_stream.__exit__()
            raise
        if self.auto_dispatch_capture:
            calls = self.npu_graph._grouped_calls = _task_groups.GroupedCalls()
            _task_groups.grouping[threading.get_ident()] = calls

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        try:
            if kind is None:
                streams.set_stream(self.capture_stream)
                self.npu_graph.capture_end()
            else:
                self.npu_graph.reset()
        finally:
            self._on_stream.__exit__()


_this_thread = threading.local()


def capture_stream() -> streams.Stream:
    """This thread's stream on the current device, which captures when none is given."""
    made: dict[int, streams.Stream] = vars(_this_thread).setdefault("streams", {})
    if (index := _C.current_device()) not in made:
        made[index] = streams.Stream()
    return made[index]
