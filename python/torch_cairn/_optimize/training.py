"""A function whose calls are graph replays: a whole training step, with its backward pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only

from torch_cairn import _C
from torch_cairn._optimize import effects
from torch_cairn._optimize.graphs import Attempt, Call, Graph, Graphs, Repeat
from torch_cairn._optimize.optimizers import HostEffects, HostState, TrainingWalk
from torch_cairn._optimize.snapshot import Snapshot
from torch_cairn._optimize.trees import Uncapturable

# A number that Python reads may change now and then, as RAdam's branch does once.
_MOST_GUARD_FAILURES = 4
# Variable lengths find their graphs well within this many calls.
_MOST_EAGER_CALLS = 200

# Arguments of these kinds are part of the snapshot, like a function's globals.
_STATEFUL = (nn.Module, Optimizer, LRScheduler)


class _StepSnapshot(Snapshot):
    def __init__(self, owner: nn.Module) -> None:
        walk = TrainingWalk(owner)
        super().__init__(owner, walk)
        self.trainers = walk.found


@dataclasses.dataclass
class _StepGraph(Graph):
    host: HostEffects
    new_grads: list[int]  # the leaves that the step gives another `.grad`
    guard_failures: int  # since a replay that needed no trace


class _StepAttempt(Attempt):
    """The gradients that a step finds are its arguments, and those that it leaves are results."""

    def __init__(self, owner: nn.Module, call: Call, snapshot: Any, weights: Any) -> None:
        super().__init__(owner, call, snapshot, weights)
        self.host = HostState(snapshot.trainers)
        letters, self.leaves, grads = _C.gradient_state(self.tensors)
        if "i" in letters:
            raise Uncapturable("it takes a tensor whose gradient flows out of the step")
        if "h" in letters:
            raise Uncapturable("a parameter has a hook")
        self.tensors = (*self.tensors, *self.host.tensors, *grads)
        self.key += (self.host.key, letters)
        self._traced: tuple[HostEffects, list[int]] | None = None

    def records_gradients(self) -> bool:
        return True

    def check_gradients(self) -> None:
        pass

    def replay(self, graph: Any) -> tuple[Any] | None:
        if not self.host.prepare(graph.host):
            graph.guard_failures += 1
            return None
        replayed = super().replay(graph)
        if replayed is None:
            return None
        if self._traced is None:
            graph.guard_failures = 0
        result, grads = replayed[0]
        for number, grad in zip(graph.new_grads, grads, strict=True):
            self.leaves[number].grad = grad
        self.host.finish(graph.host)
        return (result,)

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
        return _StepGraph(graph.plans, graph.results, graph.written, *self._traced, failures)

    def run_in_trace(self) -> Any:
        before = [own.grad for own in self.leaves]
        try:
            with (
                torch._C._ForceDispatchKeyGuard(*self._keys),
                self.host.tracing(self._known) as host,
            ):
                result = self.call.function()
            new = [i for i, own in enumerate(self.leaves) if own.grad is not before[i]]
            self._traced = host, new
            return result, tuple([self.leaves[i].grad for i in new])
        finally:
            for own, grad in zip(self.leaves, before, strict=True):
                own.grad = grad


class _StepGraphs(Graphs):
    snapshot_kind, attempt_kind = _StepSnapshot, _StepAttempt
    _eager_calls = 0

    def run(self, model: nn.Module, call: Call) -> tuple[Any, Repeat | None]:
        result, repeat = super().run(model, call)
        self._eager_calls = 0 if repeat else self._eager_calls + 1
        if self._eager_calls == _MOST_EAGER_CALLS and not self._reasons:
            self.explain(model, "its arguments are new at every call; pass numbers as tensors")
        return result, repeat


def optimize_function(function: Callable[..., Any]) -> Callable[..., Any]:
    name = getattr(function, "__name__", type(function).__name__)
    owner: Any = type(name, (nn.Module,), {})()  # a snapshot starts from a module
    state = vars(owner)
    state["function"], state["arguments"], graphs = [function], [], _StepGraphs()

    @functools.wraps(function)
    def step(*args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return tree_map_only(Tensor, Tensor.detach, function(*args, **kwargs))

        if effects.is_being_traced():
            return run()
        values = [*args, *kwargs.values()]
        state["arguments"][:] = [own for own in values if isinstance(own, _STATEFUL)]
        inputs = tuple([... if isinstance(own, _STATEFUL) else own for own in values])
        return graphs.run(owner, Call(run, inputs, key=(*kwargs,)))[0]

    return step
