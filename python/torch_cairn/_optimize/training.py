"""A function whose calls are graph replays: a whole training step, with its backward pass."""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.modules import module as every_module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only

from torch_cairn import _C, _capture_hooks, _packed_copies
from torch_cairn._optimize import backward_passes, effects
from torch_cairn._optimize.graphs import Attempt, Call, Graph, Graphs, Repeat, call_tensors
from torch_cairn._optimize.optimizers import HostEffects, HostState, Trainers, TrainingWalk
from torch_cairn._optimize.snapshot import Snapshot
from torch_cairn._optimize.trees import Tree, Uncapturable
from torch_cairn._optimize.walk import has_global_hooks

Found = TypeVar("Found")

# A number that Python reads may change now and then, as RAdam's branch does once.
_MOST_GUARD_FAILURES = 4
# Variable lengths find their graphs well within this many calls.
_MOST_EAGER_CALLS = 200

# Arguments of these kinds are part of the snapshot, like a function's globals.
_STATEFUL = (nn.Module, Optimizer, LRScheduler, GradScaler)
_stateful_arguments: ContextVar[list[Any]] = ContextVar("stateful_arguments")

_SPLITS_SCALING = "its GradScaler's step and update are in different calls"


def _run_step(function: Callable[[], Any]) -> tuple[Any, bool]:
    """The result, and whether the backward pass is left to the caller. If not, it is detached."""
    passes: list[None] = []
    token = effects.is_in_step.set(True)
    try:
        with backward_passes.observing(lambda *_: passes.append(None)):
            result = function()
    finally:
        effects.is_in_step.reset(token)
    if not passes:
        return result, True
    return tree_map_only(Tensor, Tensor.detach, result), False


def _obstacle_in(letters: str) -> str | None:
    if "i" in letters:
        return "it takes a tensor whose gradient flows out of the step"
    return "a parameter has a hook" if "h" in letters else None


def _obstacle_to_training(trainers: Trainers) -> str | None:
    if every_module._global_backward_hooks or every_module._global_backward_pre_hooks:
        return "there is a global backward hook"
    if _capture_hooks.has_global_optimizer_hooks():
        return "there is a global optimiser hook"
    return _SPLITS_SCALING if trainers.scalers and trainers.is_scaling() else None


def _arguments(leaves: tuple[Tensor, ...], host: HostState) -> tuple[tuple[Tensor, ...], str]:
    """What a step's graph takes, and the state of the leaves' gradients."""
    letters, grads = _C.gradient_state(leaves)
    return (*leaves, *host.tensors, *grads), letters


class _StepSnapshot(Snapshot):
    def __init__(self, owner: nn.Module) -> None:
        walk = TrainingWalk(owner)
        super().__init__(owner, walk)
        self.trainers = walk.found


@dataclasses.dataclass
class _StepGraph(Graph):
    host: HostEffects
    new_grads: list[int]  # the leaves that the step gives another `.grad`
    toggled: list[int]  # those whose `requires_grad` it leaves changed
    guard_failures: int  # since a replay that needed no trace

    def step(self, tensors: tuple[Tensor, ...], inputs: Tree, host: HostState) -> tuple[Any] | None:
        """Replays it, once `host` has prepared it, and does what the step does on the host."""
        replayed = self.replay(tensors, inputs)
        if replayed is None:
            return None
        result, grads = replayed[0]
        for number, grad in zip(self.new_grads, grads, strict=True):
            tensors[number].grad = grad
        for number, required in [(i, not tensors[i].requires_grad) for i in self.toggled]:
            tensors[number].requires_grad = required
        host.finish(self.host)
        return (result,)


class _StepAttempt(Attempt):
    """The gradients that a step finds are its arguments, and those that it leaves are results."""

    def __init__(self, owner: nn.Module, call: Call, snapshot: Any, weights: Any) -> None:
        super().__init__(owner, call, snapshot, weights)
        self.host = HostState(snapshot.trainers)
        # A tensor that requires no gradient may have one, or the step may make it require one.
        self.leaves = self.tensors
        self.tensors, letters = _arguments(self.leaves, self.host)
        if obstacle := _obstacle_in(letters):
            raise Uncapturable(obstacle)
        self.key += (self.host.key, letters)
        self._trainers = snapshot.trainers
        self._traced: tuple[HostEffects, list[int], list[int]] | None = None

    def records_gradients(self) -> bool:
        return True

    def check_gradients(self) -> None:
        if obstacle := _obstacle_to_training(self._trainers):
            raise Uncapturable(obstacle)

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        with super().watch():
            yield
        if self._trainers.is_scaling():
            self.effect = _SPLITS_SCALING
        self.effect = self.effect or _obstacle_in(_C.gradient_state(self.leaves)[0])

    def replay(self, graph: Any) -> tuple[Any] | None:
        if not self.host.prepare(graph.host):
            graph.guard_failures += 1
            return None
        replayed: tuple[Any] | None = graph.step(self.tensors, self.inputs, self.host)
        if replayed and self._traced is None:
            graph.guard_failures = 0
        return replayed

    def trace(self, known: Any, written: list[int]) -> Graph:
        failures = known.guard_failures if known else 0
        if failures > _MOST_GUARD_FAILURES:
            raise Uncapturable("its optimiser needs the value of a number that keeps changing")
        # A trace turns autograd off, and these turn it on again.
        self._keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        # Known plans read the tensors of their own formulas, so they stay only if those hold.
        self._known = None if failures or not known else known.host
        graph = super().trace(known if self._known else None, written)
        assert self._traced is not None
        if self._traced[0].formulas.is_referenced():
            raise Uncapturable("it keeps one of its optimiser's settings; do that outside the step")
        return _StepGraph(graph.plans, graph.results, graph.written, *self._traced, failures)

    def run_in_trace(self) -> Any:
        before = [own.grad for own in self.leaves]
        required = [own.requires_grad for own in self.leaves]
        unknown = backward_passes.UnknownLeaves(self.leaves)
        try:
            with (
                backward_passes.observing(unknown.note),
                torch._C._ForceDispatchKeyGuard(*self._keys),
                self.host.tracing(self._known) as host,
            ):
                result, is_forward_only = _run_step(self.call.function)
            if is_forward_only and any(own.requires_grad for own in Tree(result).tensors):
                raise Uncapturable(
                    "it records gradients and runs no backward pass; use torch.no_grad(), "
                    "or to train, optimize the whole step"
                )
            if unknown.outlive_the_step():
                raise Uncapturable("its model cannot be found; pass that as an argument")
            new = [i for i, own in enumerate(self.leaves) if own.grad is not before[i]]
            toggled = [i for i, own in enumerate(self.leaves) if own.requires_grad != required[i]]
            self._traced = host, new, toggled
            return result, tuple([self.leaves[i].grad for i in new])
        finally:
            unknown.restore()
            for own, grad, was_required in zip(self.leaves, before, required, strict=True):
                if own.grad is not grad:
                    own.grad = grad
                if own.requires_grad != was_required:
                    own.requires_grad = was_required


class _Shortcut:
    """Most calls are like the last one. Checking that takes a fraction of the time to look a graph
    up, which would be longer than a small model's replay. It holds none of the call's tensors."""

    def __init__(self, attempt: _StepAttempt, graph: _StepGraph) -> None:
        self.snapshot: Any = attempt.snapshot
        self._graph = graph
        # A new part of the key fails here. The graph's own plans check the layouts.
        _snapshot, names, spec, _layouts, origins, modes, settings, letters = attempt.key
        self._key = names, spec, origins, modes, settings, letters

    def run(self, key: Hashable, given: Any, weights: tuple[Tensor, ...]) -> tuple[Any] | None:
        trainers = self.snapshot.trainers
        inputs, host = Tree(given), HostState(trainers)
        origins, copies = _packed_copies.copies_of(weights)
        tensors, letters = _arguments(call_tensors(inputs, (), weights, copies), host)
        if (
            (key, inputs.spec, origins, effects.modes(), host.key, letters) != self._key
            or has_global_hooks()
            or _obstacle_to_training(trainers)
            or not host.prepare(self._graph.host)
        ):
            return None
        return self._graph.step(tensors, inputs, host)


class _StepGraphs(Graphs):
    snapshot_kind, attempt_kind = _StepSnapshot, _StepAttempt

    def __init__(self) -> None:
        super().__init__()
        self._eager_calls = 0
        self._arguments_lock = threading.RLock()
        self._shortcut: _Shortcut | None = None

    def run_like_the_last(
        self, owner: nn.Module, key: Hashable, inputs: Any, stateful: list[Any]
    ) -> tuple[Any] | None:
        if (shortcut := self._shortcut) is None:
            return None
        weights = self._holding(stateful, owner, shortcut.snapshot.read)
        try:
            return None if weights is None else shortcut.run(key, inputs, weights)
        except Uncapturable:  # which `run` finds again, and explains
            return None

    def run(self, model: nn.Module, call: Call) -> tuple[Any, Repeat | None]:
        self._shortcut = None
        result, repeat = super().run(model, call)
        self._eager_calls = 0 if repeat else self._eager_calls + 1
        if self._eager_calls == _MOST_EAGER_CALLS and not self._reasons:
            self.explain(model, "its arguments are new at every call; pass numbers as tensors")
        return result, repeat

    def _note_replay(self, attempt: Any, graph: Any) -> None:
        self._shortcut = _Shortcut(attempt, graph)

    def _holding(self, stateful: list[Any], owner: Any, read: Callable[[Any], Found]) -> Found:
        """Each thread's call has its own arguments, and all have one owner."""
        with self._arguments_lock:
            owner.arguments[:] = stateful
            try:
                return read(owner)
            finally:
                owner.arguments.clear()

    def _read(self, model: nn.Module) -> tuple[Snapshot, tuple[Tensor, ...]]:
        return self._holding(_stateful_arguments.get(), model, super()._read)

    def _has_changed(self, attempt: Attempt) -> bool:
        check = super()._has_changed
        return self._holding(_stateful_arguments.get(), attempt.model, lambda _: check(attempt))


def _is_method(function: Callable[..., Any]) -> bool:
    if not inspect.isfunction(function):
        return False
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return code.co_varnames[:1] == ("self",)


def optimize_function(function: Callable[..., Any]) -> Callable[..., Any]:
    name = getattr(function, "__name__", type(function).__name__)
    owner: Any = type(name, (nn.Module,), {})()  # a snapshot starts from a module
    vars(owner).update(function=[function], arguments=[])
    graphs, is_method = _StepGraphs(), _is_method(function)

    @functools.wraps(function)
    def step(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        run = functools.partial(function, *args, **kwargs)
        if effects.is_being_traced():
            return _run_step(run)[0] if _C.is_capturing() else run()
        inputs, stateful = [*args, *kwargs.values()], []
        for number, own in enumerate(inputs):
            if isinstance(own, _STATEFUL) or (is_method and number == 0):
                stateful.append(own)
                inputs[number] = ...
        if replayed := graphs.run_like_the_last(owner, (*kwargs,), tuple(inputs), stateful):
            return replayed[0]
        call = Call(run, tuple(inputs), key=(*kwargs,), eager=lambda: _run_step(run)[0])
        token = _stateful_arguments.set(stateful)
        try:
            return graphs.run(owner, call)[0]
        finally:
            _stateful_arguments.reset(token)

    return step
