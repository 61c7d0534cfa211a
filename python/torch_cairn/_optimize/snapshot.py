"""A quick check that the Python state which a walk found is unchanged."""

import contextlib
import pickle
import random
import sys
from typing import Any

import torch
from torch import Tensor, nn

from torch_cairn import _C
from torch_cairn._optimize.walk import ATOMS, COLLECTIONS, MOST_ITEMS, Walk, in_cell


def value_of(own: Any) -> object:
    """For what can change without holding other objects."""
    if isinstance(own, COLLECTIONS):
        if len(own) > MOST_ITEMS:
            return len(own)
        return [item if type(item) in ATOMS else id(item) for item in own]
    if isinstance(own, random.Random):
        return own.getstate()
    if isinstance(own, torch.Generator):  # a replay moves an npu generator on, as it should
        return own.get_state().numpy().tobytes() if own.device.type == "cpu" else None
    if type(own).__name__ == "Generator":
        return repr(own.bit_generator.state)
    if type(own).__name__ == "RandomState":
        return [part.tobytes() if hasattr(part, "shape") else part for part in own.get_state()]
    if not isinstance(own, Tensor):
        return own.shape, own.tobytes() if own.size <= MOST_ITEMS else None
    values: object = None if own.is_inference() else own._version
    if own.is_cpu and own.layout == torch.strided and own.numel() <= MOST_ITEMS:
        with contextlib.suppress(RuntimeError):  # Python has no numbers for packed dtypes
            values = pickle.dumps(own.tolist())
    return own.shape, own.dtype, own.device, values


class Snapshot:
    """It keeps neither the model's modules nor its tensors alive."""

    def __init__(self, model: nn.Module, walk: Walk | None = None) -> None:
        walk = walk or Walk(model)
        self.obstacle = walk.obstacle  # to any graph
        self.has_queue = walk.has_queue
        # A trace would ignore a seed, and hand on tensors that have no values yet.
        self.needs_eager_call = walk.may_seed or walk.has_queue
        self.follows_draws = self.needs_eager_call  # see effects.Draws
        self.is_settled = False  # whether a call has been seen to leave it as it is
        self._kept, self._by_value = walk.kept, walk.by_value
        self._variables = list({(id(own), key): (own, key) for own, key in walk.variables}.values())
        self._cells = walk.cells
        self._variables += [(sys.modules, name) for name in walk.imports]
        self._count = len(walk.tensors)
        self._values = [value_of(own) for own in (*walk.other_tensors, *walk.by_value)]
        tensors = walk.tensors + walk.other_tensors
        self._addresses = _C.Snapshot(self._roots(model), walk.containers, tensors)

    def _roots(self, model: nn.Module) -> list[Any]:
        variables = [namespace.get(name) for namespace, name in self._variables]
        return [model, *variables, *map(in_cell, self._cells)]

    def read(self, model: nn.Module) -> tuple[Tensor, ...] | None:
        """The model's npu tensors, or None if it has changed."""
        tensors = self._addresses.read(self._roots(model))
        if tensors is None or not self._values:
            return tensors
        values = [value_of(own) for own in (*tensors[self._count :], *self._by_value)]
        return tensors[: self._count] if values == self._values else None
