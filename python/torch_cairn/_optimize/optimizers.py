"""What a training step keeps on the host: hyperparameters, counts of steps and schedulers."""

import contextlib
import dataclasses
import functools
import numbers
import operator
from collections.abc import Hashable, Iterator, MutableMapping
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves

from torch_cairn import _C, _capture_hooks
from torch_cairn._optimize.scalars import Counter, Formulas, Scalar
from torch_cairn._optimize.trees import Tree, Uncapturable
from torch_cairn._optimize.walk import Walk

_PARAMETER_LISTS = frozenset({"params", "param_names"})
_SCALER_STATES = "_per_optimizer_states"  # each `update` replaces it with an empty one


@dataclasses.dataclass
class Trainers:
    """The optimisers, schedulers and gradient scalers that a step leads to."""

    optimizers: list[Optimizer]
    groups: dict[int, dict[str, Any]]  # by id, since a wrapper such as SAM shares its optimiser's
    scalers: list[GradScaler]
    schedulers: list[LRScheduler]
    counted: list[dict[str, Any]]  # parameters' states that have a count on the CPU

    def is_scaling(self) -> bool:
        """Whether a scaler is between `unscale_` or `step`, and `update`."""
        return any(own._per_optimizer_states for own in self.scalers)

    @functools.cached_property
    def counts(self) -> _C.StepCounts:
        return _C.StepCounts([state["step"] for state in self.counted])


class TrainingWalk(Walk):
    """Leaves out of the snapshot what `HostState` reads at each call."""

    def __init__(self, model: nn.Module) -> None:
        self.found = Trainers([], {}, [], [], [])
        super().__init__(model)

    def _visit(self, own: Any, depth: int) -> None:
        if id(own) in self._seen:
            return
        if isinstance(own, Optimizer) and "param_groups" in vars(own):
            self._visit_optimizer(own)
        elif isinstance(own, LRScheduler):
            self._leave_closed(own)
            self.found.schedulers.append(own)
            self._watch(vars(own), ["optimizer"])
        elif isinstance(own, GradScaler) and _SCALER_STATES in vars(own):
            self._leave_closed(own)
            self.found.scalers.append(own)
            self._watch(vars(own), [name for name in vars(own) if name != _SCALER_STATES])
        else:
            super()._visit(own, depth)

    def _visit_optimizer(self, optimizer: Optimizer) -> None:
        self._seen[id(optimizer)] = optimizer
        self.found.optimizers.append(optimizer)
        for group in optimizer.param_groups:
            self._leave_closed(group)
            self.found.groups[id(group)] = group
            self.variables.append((group, "params"))
            self._follow([group["params"]], -1)
        for state in optimizer.state.values():
            count = state.get("step") if isinstance(state, dict) else None
            if isinstance(count, Tensor) and count.is_cpu and count.dim() == 0:
                self._leave_closed(count)
                self.found.counted.append(state)
        self._open(optimizer, vars(optimizer), -2)
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            self.obstacle = f"its {type(optimizer).__name__} has a step hook"

    def _visit_module(self, module: nn.Module) -> None:
        super()._visit_module(module)
        for hooks in (module._backward_hooks, module._backward_pre_hooks):
            self.containers.append(hooks)
            if hooks:
                self.obstacle = f"its {type(module).__name__} has a backward hook"


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_cpu and value.numel() == 1
    return isinstance(value, numbers.Real) and not isinstance(value, int)


@dataclasses.dataclass
class HostEffects:
    """What a replay must do on the host, as the trace found it."""

    formulas: Formulas
    first_equal: list[int]  # for each count, the first that has its value; they share a Scalar
    added: list[int] = dataclasses.field(default_factory=list)
    schedules: list[tuple[LRScheduler, Any, Any]] = dataclasses.field(default_factory=list)


class HostState:
    """The optimisers' numbers as one call meets them."""

    def __init__(self, trainers: Trainers) -> None:
        self._trainers = trainers
        self.numbers: list[float] = []
        self.tensors: list[Tensor] = []
        groups = trainers.groups.values()
        self.key = _C.read_settings(groups, _PARAMETER_LISTS, self.numbers, self._read_other)
        if (counts := trainers.counts.read()) is None:
            raise Uncapturable("its optimiser's counts of steps have left the CPU")
        self._counts = counts

    def _read_other(self, value: Any) -> Hashable:
        if _is_number(value):
            self.numbers.append(float(value))
            return ...
        tree = Tree(value)
        self.tensors += tree.tensors
        return tree.spec

    def prepare(self, effects: HostEffects) -> bool:
        """Gives the graph today's numbers, unless it does not hold for them."""
        counts = self._counts
        holds = counts == [*map(counts.__getitem__, effects.first_equal)]
        return holds and effects.formulas.fill_tensors(self.numbers + counts)

    def finish(self, effects: HostEffects) -> None:
        self._trainers.counts.write([*map(operator.add, self._counts, effects.added)])
        for scheduler, args, kwargs in effects.schedules:
            scheduler.step(*args, **kwargs)

    @contextlib.contextmanager
    def tracing(self, known: HostEffects | None) -> Iterator[HostEffects]:
        """Meanwhile the numbers are Scalars, and schedulers only note their calls."""
        formulas = known.formulas if known else Formulas(self.numbers + self._counts)
        first_equal = known.first_equal if known else list(map(self._counts.index, self._counts))
        effects = HostEffects(formulas, first_equal)
        scalars = (Scalar(formulas, number) for number in range(len(self.numbers)))
        counts = [id(state["step"]) for state in self._trainers.counted]  # states may share one
        counter_of = {
            count: Counter.starting_at(Scalar(formulas, len(self.numbers) + first))
            for count, first in zip(counts, first_equal, strict=True)
        }
        counters = [counter_of[count] for count in counts]
        with contextlib.ExitStack() as stack:
            for group in self._trainers.groups.values():
                stack.enter_context(_replaced(group, _with_scalars(group, scalars)))
            for state, counter in zip(self._trainers.counted, counters, strict=True):
                stack.enter_context(_replaced(state, {**state, "step": counter}))
            stack.enter_context(_checking_optimizers(self._trainers, effects))
            for scheduler in self._trainers.schedulers:
                stack.enter_context(_noting(scheduler, effects))
            for scaler in self._trainers.scalers:  # an eager call follows a trace that fails
                stack.callback(lambda own: own._per_optimizer_states.clear(), scaler)
            yield effects
        effects.added = [own.added for own in counters]


def _with_scalars(group: dict[str, Any], scalars: Iterator[Scalar]) -> dict[str, Any]:
    def replace(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(replace, value))
        return next(scalars) if _is_number(value) else value

    items = {key: own if key in _PARAMETER_LISTS else replace(own) for key, own in group.items()}
    # The compiler joins the parameters' kernels by itself.
    return {**items, "foreach": False} if "foreach" in group else items


@contextlib.contextmanager
def _noting(scheduler: LRScheduler, effects: HostEffects) -> Iterator[None]:
    """It has no attribute but `step`, so that the step cannot read what changes between replays."""
    kind, optimizer = type(scheduler), scheduler.optimizer

    def step(*args: Any, **kwargs: Any) -> None:
        if Tree((args, kwargs)).tensors:
            raise Uncapturable("it gives its scheduler a tensor")
        effects.schedules.append((scheduler, args, kwargs))
        for own in tree_leaves(optimizer.param_groups):
            if isinstance(own, Scalar):
                own.is_stale = True

    def refuse(self: LRScheduler, name: str) -> None:
        """`getattr` with a default would hide an AttributeError."""
        raise Uncapturable("it reads its scheduler; do that outside the step")

    scheduler.__class__ = type(kind.__name__, (kind,), {"__getattr__": refuse})
    try:
        with _replaced(vars(scheduler), {"step": step}):
            yield
    finally:
        scheduler.__class__ = kind


@contextlib.contextmanager
def _replaced(items: MutableMapping[str, Any], others: dict[str, Any]) -> Iterator[None]:
    before = dict(items)
    items.clear()
    items.update(others)
    try:
        yield
        changed = [key for key in {*items, *others} if items.get(key) is not others.get(key)]
        if changed:
            raise Uncapturable(f"it sets its optimiser's {min(changed)}; do that outside the step")
    finally:
        items.clear()
        items.update(before)


@contextlib.contextmanager
def _checking_optimizers(trainers: Trainers, effects: HostEffects) -> Iterator[None]:
    scheduled = {id(own): own.optimizer for own in trainers.schedulers}

    def check(optimizer: Optimizer) -> None:
        if optimizer not in trainers.optimizers:
            raise Uncapturable("its optimiser cannot be found; pass that as an argument")
        if any(scheduled[id(own)] is optimizer for own, *_ in effects.schedules):
            raise Uncapturable("its scheduler steps before its optimiser")

    token = _capture_hooks.optimizer_check.set(check)
    try:
        yield
    finally:
        _capture_hooks.optimizer_check.reset(token)
