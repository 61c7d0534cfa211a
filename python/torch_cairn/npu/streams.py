"""Streams and events."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch

from torch_cairn import _C
from torch_cairn.npu._device import DeviceLike, index_of


class Stream(torch.Stream):
    """A stream, which shares its order with every 32nd other.

    Its first op waits for the work already on the device. All streams have the same priority.
    """

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **identity: Any) -> Stream:
        if identity:
            return super().__new__(cls, **identity)
        where = torch.device("npu", index_of(device))
        return super().__new__(cls, where, priority=priority)

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    @property
    def npu_stream(self) -> int:
        """The address of its `cairn_stream`, which never changes."""
        return _C.stream_handle(self)

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.npu_stream)


class _NpuEvents(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "npu"


class Event(metaclass=_NpuEvents):
    """A point in a stream. Waiting on one never spins for long, whatever `blocking` says.

    It is a plain `torch.Event`, because PyTorch's methods refuse a subclass's instances.
    """

    def __new__(  # type: ignore[misc]
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> torch.Event:
        if interprocess:
            raise NotImplementedError("npu events cannot be shared between processes")
        return torch.Event("npu", enable_timing=enable_timing, blocking=blocking)


_RECORD, _WAIT, _RESET = range(3)


def _checked(stream: torch.Stream | None) -> torch.Stream:
    if stream is None:
        return current_stream()
    if not isinstance(stream, torch.Stream) or stream.device.type != "npu":
        raise TypeError(f"Expected an npu stream, but got {stream!r}")
    return stream


class ExternalEvent:
    """A flag that may be waited for before it is recorded, and that graphs keep as a step."""

    def __init__(self) -> None:
        self._event = _C.ExternalEvent()

    def record(self, stream: torch.Stream | None = None) -> None:
        """Set the flag, after the stream's earlier work."""
        self._event.submit(_checked(stream), _RECORD)

    def wait(self, stream: torch.Stream | None = None) -> None:
        """Hold the stream's later work until the flag is set."""
        self._event.submit(_checked(stream), _WAIT)

    def reset(self, stream: torch.Stream | None = None) -> None:
        """Clear the flag, after the stream's earlier work."""
        self._event.submit(_checked(stream), _RESET)


_elapsed_time_if_done = torch.Event.elapsed_time


@functools.wraps(_elapsed_time_if_done)
def _elapsed_time(self: torch.Event, other: torch.Event) -> float:
    """As on a card, it waits for npu events."""
    if isinstance(self, Event) and isinstance(other, Event):
        self.synchronize()
        other.synchronize()
    return _elapsed_time_if_done(self, other)


_C.replace_method(torch.Event, "elapsed_time", _elapsed_time)


def _sleep(cycles: int) -> None:
    """Holds up the current stream's queue. A cycle is a nanosecond."""
    _C.queue_sleep(int(cycles))


def _with_id(stream_id: int, like: torch.Stream) -> Stream:
    return Stream(stream_id=stream_id, device_index=like.device_index, device_type=like.device_type)


def current_stream(device: DeviceLike = None) -> Stream:
    current = torch.accelerator.current_stream(index_of(device))
    return _with_id(current.stream_id, current)


def default_stream(device: DeviceLike = None) -> Stream:
    return _with_id(0, current_stream(device))


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


class stream:
    """A context in which the stream and its device are current. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._previous: list[tuple[Stream, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            previous = current_stream(self.stream.device), current_stream()
            set_stream(self.stream)
            self._previous.append(previous)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            for previous in self._previous.pop():
                set_stream(previous)


StreamContext = stream
