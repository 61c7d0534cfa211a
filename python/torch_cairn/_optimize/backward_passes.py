"""Sees the backward passes that a step runs, for which PyTorch has no hook."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from torch_cairn._optimize.effects import outlasts_garbage

# Is given a pass's roots before it runs, and whether it sets `.grad`.
Observer = Callable[[Sequence[Any], bool], None]

_observers: ContextVar[tuple[Observer, ...]] = ContextVar("backward_observers", default=())


@functools.cache
def _wrap_engine() -> None:
    stock = vars(torch.autograd)["_engine_run_backward"]

    @functools.wraps(stock)
    def run(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            for observe in _observers.get():
                observe(roots, kwargs.get("accumulate_grad", True))
        return stock(roots, *args, **kwargs)

    vars(torch.autograd)["_engine_run_backward"] = run


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    _wrap_engine()
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


def _leaves_behind(roots: Sequence[Any]) -> Iterator[Tensor]:
    yield from (own for own in roots if isinstance(own, Tensor) and own.is_leaf)
    waiting: list[Any] = [own.grad_fn if isinstance(own, Tensor) else own.node for own in roots]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if isinstance(node, torch._C._functions.AccumulateGrad):
                yield node.variable


class UnknownLeaves:
    """The tensors that get a gradient in a trace, and are not among those that a replay is given.

    That is harmless for one that the step makes and drops.
    """

    def __init__(self, known: Iterable[Tensor]) -> None:
        self._known = set(map(id, known))
        self._found: list[tuple[weakref.ref[Tensor], Tensor | None]] = []

    def note(self, roots: Sequence[Any], sets_grad: bool) -> None:
        leaves = _leaves_behind(roots) if sets_grad else ()
        self._found += [
            (weakref.ref(own), own.grad) for own in leaves if id(own) not in self._known
        ]

    def restore(self) -> None:
        """A trace computes nothing, so the gradients that it gave them have no values."""
        for find, grad in reversed(self._found):
            if (leaf := find()) is not None:
                leaf.grad = grad

    def outlive_the_step(self) -> bool:
        return outlasts_garbage(lambda: any(find() is not None for find, _ in self._found))
