"""What a call depends on, and what it does, besides its ops on the npu."""

import contextlib
import gc
import pickle
import queue
import random
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

from torch_cairn import _C

# Parts of the names of Python's and PyTorch's functions that draw.
_DRAWING: tuple[str, ...] = (
    "rand",
    "normal",
    "uniform",
    "bernoulli",
    "multinomial",
    "exponential",
    "poisson",
)
_DRAWING += ("gamma", "dirichlet", "binomial", "cauchy", "geometric")
_QUEUE_MODULES = ("queue", "multiprocessing.queues")

# While it is set, an optimised model runs as the plain one does.
runs_plainly = ContextVar("runs_plainly", default=False)
# Set in an optimised function's eager calls, where an optimised model may record gradients.
is_in_step = ContextVar("is_in_step", default=False)


def is_being_traced() -> bool:
    """Whether something else wants to see each op, which a replay would hide from it."""
    return (
        torch.compiler.is_compiling()
        or runs_plainly.get()
        or _C.ops_are_watched()
        or torch.autograd.forward_ad._current_level >= 0
        or None in _default_devices()
    )


@contextlib.contextmanager
def optimizing(is_on: bool = True) -> Iterator[None]:
    """Ops may round otherwise meanwhile. Eager calls need it too, to give a trace's bits."""
    previous = _C.set_optimizing(is_on)
    try:
        yield
    finally:
        _C.set_optimizing(previous)


def _default_devices() -> tuple[torch.device | None, ...]:
    """Of each function mode, or None for one that does more than set that."""
    if not (count := torch._C._len_torch_function_stack()):
        return ()
    stack = map(torch._C._get_function_stack_at, range(count))
    return tuple(own.device if isinstance(own, DeviceContext) else None for own in stack)


def modes() -> Hashable:
    """The settings that decide which ops a model's Python launches."""
    return _C.op_settings(), _default_devices()


def _numpy_state() -> object:
    module = sys.modules.get("numpy.random")
    return module and pickle.dumps(module.get_state())


def _host_states() -> object:
    return random.getstate(), torch.default_generator.get_state().numpy().tobytes()


class Draws:
    """A context that notices random numbers drawn on the CPU, generators seeded and queues used.

    Other threads draw from the same generators. Only following this thread's calls, which is
    slow, tells their draws from its own.
    """

    def __init__(self, follows: bool) -> None:
        self._follows = follows and sys.getprofile() is None
        self._before = _host_states(), _numpy_state()
        self._may_draw = self._seeds = self.uses_queue = False
        self.effect: str | None = None
        self.is_unsure = False

    def __enter__(self) -> "Draws":
        if self._follows:
            sys.setprofile(self._note_call)
        return self

    def _note_call(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            name = function.__name__
            self._seeds |= name == "manual_seed"
            self._may_draw |= any(part in name for part in _DRAWING)
            self.uses_queue |= isinstance(getattr(function, "__self__", None), queue.SimpleQueue)
        elif event == "call":
            self.uses_queue |= frame.f_globals.get("__name__") in _QUEUE_MODULES

    def __exit__(self, *details: object) -> None:
        if self._follows:
            sys.setprofile(None)
        has_moved = _host_states() != self._before[0]
        is_own = self._may_draw if self._follows else threading.active_count() == 1
        if self._seeds:
            self.effect = "it seeds a generator"
        elif (has_moved and is_own) or _numpy_state() != self._before[1]:
            self.effect = "it draws random numbers on the CPU"
        else:
            self.is_unsure = has_moved and not self._follows


def outlasts_garbage(is_held: Callable[[], bool]) -> bool:
    """Collecting is slow, so it happens only if something seems to be held."""
    if not is_held():
        return False
    gc.collect()
    return is_held()


def places(tensors: Sequence[Tensor]) -> object:
    """It changes with `resize_`, `unsqueeze_` or `.data =`, none of which is an op."""
    return [(own.device, own.data_ptr(), own.shape, own.stride()) for own in tensors]


def versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if own.is_inference() else own._version for own in tensors]
