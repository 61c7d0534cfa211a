"""One model's graphs, and the choice between running a call eagerly, tracing it and replaying it.

A call's first run is eager, and is watched for effects that a replay would not repeat. The next
call like it is traced. Tracing runs no op, so nothing is ever done twice.
"""

import contextlib
import ctypes
import dataclasses
import functools
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from torch_cairn import _C, _capture_hooks, _packed_copies
from torch_cairn._optimize import effects
from torch_cairn._optimize.snapshot import Snapshot
from torch_cairn._optimize.trees import Spec, Tree, Uncapturable, rebuild
from torch_cairn._optimize.walk import GRAPHS, has_global_hooks

# Enough for the shapes that a server meets again and again. A miss costs one trace.
_MOST_GRAPHS = 32
# Calls that have no graph are cheap to remember, and must not push out those that have.
_MOST_NOTES = 256
# Enough to go back and forth between train() and eval(), with adapters on and off.
_MOST_SNAPSHOTS = 4
# A model may set itself up in its first calls. One that changes in this many running is stateful.
_MOST_CHANGES = 3
# Or its caller may change it between all of this many calls.
_MOST_MISSES = 16
# Such a model is watched again after this many calls, as taking its snapshot is slow.
_CALLS_UNWATCHED = 64
# `.data =` gives a weight new memory and keeps its graphs, so one replay in this many looks for it.
_REPLAYS_UNMARKED = 64

_KEEPS_CHANGING = "one of its attributes or variables changes at every call"

_needs_grad = attrgetter("requires_grad")


@dataclasses.dataclass
class Call:
    function: Callable[[], Any]
    inputs: Any  # the function's arguments, nested in any way
    # What the function reads besides the model and the inputs: its tensors, and a key for the rest.
    tensors: tuple[Tensor, ...] = ()
    key: Hashable = None
    eager: Callable[[], Any] | None = None  # gives the same result, and is better outside a trace
    is_worth_tracing: bool = False  # even the first time
    calls_to_wait: int = 0  # otherwise, how many more eager calls come before its trace
    is_likely_again: bool = True  # or else its first graph, which takes megabytes, is not kept


# Replays a call again on the same tensors, or gives None if it cannot. It looks for changes to the
# model, which is most of a call's cost, only if its argument says so.
Repeat = Callable[[bool], tuple[Any] | None]


@dataclasses.dataclass
class Graph:
    plans: _C.PlanCache
    results: Spec
    written: list[int]  # which of the call's tensors it changes in place

    def replay(self, tensors: tuple[Tensor, ...], inputs: Tree) -> tuple[Any] | None:
        """None if it has no plan for these tensors' layouts."""
        results = self.plans.replay(tensors)
        if results is None:
            return None
        if self.written:
            torch.autograd.graph.increment_version([tensors[i] for i in self.written])
        return (rebuild(self.results, iter(results), list(inputs.objects)),)


@dataclasses.dataclass
class _Note:
    """About a call whose eager run had no effect that a replay would miss."""

    written: list[int]
    traces: int = 0
    # A call whose graph was pushed out waits longer each time, or a cycle of more layouts than
    # there are graphs would trace at every call.
    calls_to_wait: int = 0


def call_tensors(
    inputs: Tree, others: Iterable[Tensor], weights: Iterable[Tensor], copies: Iterable[Tensor]
) -> tuple[Tensor, ...]:
    """In the order in which a graph takes them."""
    return (*inputs.tensors, *others, *weights, *copies)


class Attempt:
    """A call, with the state of the model that it meets."""

    def __init__(
        self, model: nn.Module, call: Call, snapshot: Snapshot, weights: tuple[Tensor, ...]
    ) -> None:
        self.model, self.call, self.snapshot, self.weights = model, call, snapshot, weights
        self.effect: str | None = None
        self.is_unsure = False
        self.keeps_tensor = False  # that its trace made or returned, where no snapshot sees it
        self.inputs = Tree(call.inputs)
        origins, self.copies = _packed_copies.copies_of(weights)
        self.tensors = call_tensors(self.inputs, call.tensors, weights, self.copies)
        self.modes, layouts = effects.modes(), self.inputs.layouts()
        self.key: tuple[Any, ...] = (
            snapshot,
            call.key,
            self.inputs.spec,
            layouts,
            origins,
            self.modes,
        )

    def records_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(map(_needs_grad, self.tensors))

    def check(self) -> None:
        if self.snapshot.obstacle:
            raise Uncapturable(self.snapshot.obstacle)
        if has_global_hooks():
            raise Uncapturable("there is a global forward hook")
        self.check_gradients()

    def check_gradients(self) -> None:
        if self.records_gradients():
            raise Uncapturable(
                "it records gradients; use torch.no_grad(), or to train, optimize the whole step"
            )

    def check_devices(self) -> None:
        devices = {own.device for own in self.tensors}
        if len(devices) != 1 or self.tensors[0].device.type != "npu":
            found = " and ".join(sorted(map(str, devices))) or "no device"
            raise Uncapturable(f"a graph needs all tensors on one npu, and they are on {found}")

    def replay(self, graph: Graph) -> tuple[Any] | None:
        return graph.replay(self.tensors, self.inputs)

    def repeat(self, graph: Graph, checks: bool) -> tuple[Any] | None:
        if checks and (
            self.snapshot.read(self.model) is None
            or has_global_hooks()
            or self.modes != effects.modes()
        ):
            return None
        if checks and self.copies:
            _packed_copies.copies_of(self.tensors)  # which brings them up to date
        return self.replay(graph)

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        """Sets `effect` to one that a replay would miss, and `is_unsure` if it cannot tell."""
        places = effects.places(self.tensors)
        with effects.Draws(self.snapshot.follows_draws) as draws:
            yield
        self.effect, self.is_unsure = draws.effect, draws.is_unsure
        self.snapshot.follows_draws |= draws.is_unsure
        if draws.uses_queue and self.snapshot.has_queue:
            self.effect = "it uses a queue or an executor; do that outside the call"
        if effects.places(self.tensors) != places:
            self.effect = "it changes the shape or the memory of an argument or a weight"
        if not self.inputs.describes(self.call.inputs):
            self.effect = "it changes a container that it is given, such as a cache that grows"

    def run_in_trace(self) -> Any:
        return self.call.function()

    def _traced_results(self) -> tuple[Spec, tuple[Tensor, ...]]:
        """Without their autograd graphs, whose saved tensors would seem to be kept."""
        results = Tree(self.run_in_trace(), self.inputs)
        return results.spec, tuple([own.data for own in results.tensors])

    def trace(self, known: Graph | None, written: list[int]) -> Graph:
        """It adds to the plans of a `known` graph."""
        plans = known.plans if known else _C.PlanCache(False, self.tensors[0].device.index)
        graph = Graph(plans, (), written)
        made: list[StorageWeakRef] = []

        def record(*tensors: Tensor) -> tuple[Tensor, ...]:
            refusals = _C.capture_refusal_count()
            graph.results, results = self._traced_results()
            if _C.capture_refusal_count() != refusals:  # it took a path that eager calls never do
                raise RuntimeError("it catches the error of an op that graph capture refuses")
            returned = {own.untyped_storage().data_ptr() for own in results}
            self.keeps_tensor = effects.outlasts_garbage(
                lambda: any(
                    is_new and is_written and address not in returned
                    for address, _, is_new, is_written in _C.trace_uses()
                )
            )
            storages = {StorageWeakRef(own.untyped_storage()) for own in results}
            made.extend(storages - {StorageWeakRef(own.untyped_storage()) for own in tensors})
            return results

        try:
            with tracing(), _packed_copies.tracing(self.copies):
                graph.plans.trace(record, self.tensors)
        except Exception as error:  # if the fault is not the trace's, the eager run raises it too
            raise Uncapturable(str(error).partition("\n")[0] or repr(error)) from None
        # A replay gives new memory for each result, which is wrong for one that exists elsewhere.
        self.keeps_tensor |= effects.outlasts_garbage(
            lambda: not all(own.expired() for own in made)
        )
        return graph


def allow_packing(weights: Iterable[Tensor]) -> None:
    for own in weights:
        if type(own) is nn.Parameter and own.dim() > 1 and own.is_floating_point():
            _C.allow_packing(own.untyped_storage())


def _release_loading_memory() -> None:
    """The heap keeps much of the CPU's copies through which `torch.load` has read the weights."""
    ctypes.CDLL(None).malloc_trim(0)


def _release_eager_memory() -> None:
    """Replays have a workspace of their own, which would come on top of the eager call's blocks."""
    with contextlib.suppress(RuntimeError):  # a store that is down, which the replay will report
        torch.accelerator.empty_cache()


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """A trace must hold the casts of autocast itself, and only sees its own thread's ops."""
    _capture_hooks.before_capture()
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)


class Graphs:
    """Safe from any thread. It holds no weights: each replay is given those that the model has."""

    snapshot_kind: type[Snapshot] = Snapshot
    attempt_kind: type[Attempt] = Attempt

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._snapshots: list[Snapshot] = []  # the most recently used first
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._notes: OrderedDict[Hashable, _Note | str] = OrderedDict()  # or why it has no graph
        self._reasons: set[str] = set()
        self._changes = self._misses = 0
        self._calls_unwatched = self._calls = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, ()

    def clear(self) -> None:
        self._snapshots, self._changes, self._calls_unwatched = [], 0, 0
        self._drop_unreachable()

    def explain(self, model: nn.Module, reason: str) -> None:
        with self._lock:
            is_new = reason not in self._reasons and len(self._reasons) < _MOST_NOTES
            if is_new:
                self._reasons.add(reason)
        if is_new:
            message = f"torch_cairn.optimize: {type(model).__name__} runs eagerly: {reason}"
            warnings.warn(message, stacklevel=2)

    def run(self, model: nn.Module, call: Call) -> tuple[Any, Repeat | None]:
        """The call's result, and a way to repeat it if it found its graph."""
        eager = call.eager or call.function
        if self._calls_unwatched > 0:
            self._calls_unwatched -= 1
            return eager(), None
        try:
            attempt = self.attempt_kind(model, call, *self._read(model))
            graph = self._find(attempt.key)
            self._calls += 1
            is_due = graph is None or self._calls % _REPLAYS_UNMARKED == 0
            if is_due and not attempt.records_gradients():
                allow_packing(attempt.weights)
            attempt.check()
            if graph and (result := attempt.replay(graph)):
                self._note_replay(attempt, graph)
                return result[0], functools.partial(attempt.repeat, graph)
            result = self._trace_if_due(attempt, graph)
        except Uncapturable as error:
            reason = str(error)
        else:  # the eager run is outside the handler, so that its errors stand alone
            if result:
                return result[0], None
            if attempt.key in self._notes:
                return eager(), None
            return self._run_and_watch(attempt, eager), None
        self.explain(model, reason)
        return eager(), None

    def _note_replay(self, attempt: Attempt, graph: Graph) -> None:
        """The call has found its graph and replayed it."""

    def _trace_if_due(self, attempt: Attempt, graph: Graph | None) -> tuple[Any] | None:
        """`graph` is one that lacks a plan for this aliasing, or these layouts of the weights."""
        note = self._notes.get(attempt.key)
        if isinstance(note, str):
            raise Uncapturable(note)
        attempt.check_devices()
        is_trusted = attempt.snapshot.is_settled and not attempt.snapshot.needs_eager_call
        if graph or (attempt.call.is_worth_tracing and is_trusted):
            return self._trace_and_replay(attempt, note.written if note else [], graph)
        if note is None:
            return None
        note.calls_to_wait -= 1
        if note.calls_to_wait >= 0:
            return None
        note.traces += 1
        note.calls_to_wait = 4**note.traces
        if not self._graphs:
            _release_eager_memory()
        return self._trace_and_replay(attempt, note.written, None)

    def _read(self, model: nn.Module) -> tuple[Snapshot, tuple[Tensor, ...]]:
        known = self._snapshots
        for snapshot in known:
            if (weights := snapshot.read(model)) is not None:
                self._misses = 0
                break
        else:
            self._misses += 1
            if self._misses >= _MOST_MISSES:
                self._misses, self._calls_unwatched = 0, _CALLS_UNWATCHED
                raise Uncapturable(_KEEPS_CHANGING)
            snapshot = self.snapshot_kind(model)
            if (weights := snapshot.read(model)) is None:
                raise Uncapturable("another thread was changing it")
        if not known or snapshot is not known[0]:
            others = [other for other in known if other is not snapshot]
            self._snapshots = [snapshot, *others[: _MOST_SNAPSHOTS - 1]]
            self._drop_unreachable()
        return snapshot, weights

    def _drop_unreachable(self) -> None:
        with self._lock:
            dropped = [
                table.pop(key)
                for table in (self._graphs, self._notes)
                for key in list(table)
                if key[0] not in self._snapshots  # type: ignore[index]
            ]
        del dropped  # outside the lock, since freeing a graph waits for its replays

    def _find(self, key: Hashable) -> Graph | None:
        with self._lock:
            graph = self._graphs.get(key)
            if graph:
                self._graphs.move_to_end(key)
        return graph

    def _remember(self, key: Hashable, entry: Graph | _Note | str) -> None:
        is_graph = isinstance(entry, Graph)
        table: Any = self._graphs if is_graph else self._notes
        most = _MOST_GRAPHS if is_graph else _MOST_NOTES
        with self._lock:
            dropped = [table.pop(key, None)]
            table[key] = entry
            if len(table) > most:
                dropped.append(table.popitem(last=False))
        del dropped

    def _forget(self, key: Hashable) -> None:
        with self._lock:
            dropped = self._graphs.pop(key, None)
        del dropped

    def _refuse(self, key: Hashable, reason: str) -> None:
        self._forget(key)
        self._remember(key, reason)

    def _has_changed(self, attempt: Attempt) -> bool:
        if attempt.snapshot.read(attempt.model) is not None:
            attempt.snapshot.is_settled, self._changes = True, 0
            return False
        self._changes += 1
        if self._changes >= _MOST_CHANGES:
            self._calls_unwatched = _CALLS_UNWATCHED
            self.explain(attempt.model, _KEEPS_CHANGING)
        return True

    def _run_and_watch(self, attempt: Attempt, eager: Callable[[], Any]) -> Any:
        if self._calls == 1:
            _release_loading_memory()
        before = effects.versions(attempt.tensors)
        with attempt.watch():
            result = eager()
        if self._has_changed(attempt):
            return result
        if attempt.effect:
            self._remember(attempt.key, attempt.effect)
            self.explain(attempt.model, attempt.effect)
        elif not attempt.is_unsure:
            after = effects.versions(attempt.tensors)
            written = [i for i, old in enumerate(before) if after[i] != old]
            self._remember(attempt.key, _Note(written, 0, attempt.call.calls_to_wait))
        return result

    def _trace_and_replay(
        self, attempt: Attempt, written: list[int], known: Graph | None
    ) -> tuple[Any] | None:
        try:
            with attempt.watch():
                graph = attempt.trace(known, known.written if known else written)
        except Uncapturable as error:
            self._refuse(attempt.key, str(error))
            raise
        # Whatever else the function did, these are this call's ops, so they run once.
        result = attempt.replay(graph)
        is_repeated = known is not None or attempt.key in self._notes
        if attempt.effect:
            self._refuse(attempt.key, attempt.effect)
        elif self._has_changed(attempt) or attempt.is_unsure:
            self._forget(attempt.key)
            if attempt.is_unsure:
                self._remember(attempt.key, _Note(written))  # so that the next call tries again
        elif attempt.keeps_tensor and is_repeated:  # a first call may only be filling a cache
            self._refuse(attempt.key, "it makes or returns a tensor that it also keeps")
        elif attempt.keeps_tensor or not (is_repeated or attempt.call.is_likely_again):
            self._remember(attempt.key, _Note(written))
        else:
            self._remember(attempt.key, graph)
        return result


def graphs_of(model: nn.Module) -> Graphs:
    """`type(model)(...)` makes an instance that has none yet."""
    graphs: Graphs = vars(model).get(GRAPHS) or vars(model).setdefault(GRAPHS, Graphs())
    return graphs
