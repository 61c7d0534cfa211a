"""What a model's calls may change, saved so that export can see changes and undo them."""

import collections
import dataclasses
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_cairn import _C
from torch_cairn._optimize.snapshot import value_of
from torch_cairn._optimize.trees import Tree, Uncapturable
from torch_cairn._optimize.walk import Walk, in_cell

# A larger CPU tensor or array is a table, and not a counter, so no copy of it is kept.
_MOST_BYTES_SAVED = 1 << 20

_ABSENT = object()


@dataclasses.dataclass
class Change:
    name: str
    # The npu tensors that others took the place of, or None if anything else changed.
    replaced: list[Tensor] | None


def walk_of(model: nn.Module, others: Iterable[Any] = ()) -> Walk:
    """Unlike optimize, export traces through hooks, so their variables count too."""
    root = nn.Module()
    hooks = [
        hook
        for module in model.modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    ]
    vars(root).update({f"start{i}": own for i, own in enumerate([model, *hooks, *others])})
    return Walk(root)


def _items_of(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, list):
        return dict(enumerate(owner))
    return dict(owner.items() if isinstance(owner, dict) else vars(owner))


def _put_back(owner: Any, items: dict[Any, Any]) -> None:
    if isinstance(owner, list):
        owner[:] = items.values()
    elif isinstance(owner, type):
        for name in vars(owner).keys() - items.keys():
            delattr(owner, name)
        for name, item in items.items():
            if vars(owner).get(name, _ABSENT) is not item:
                setattr(owner, name, item)
    else:
        table = owner if isinstance(owner, dict) else vars(owner)
        for key in table.keys() - items.keys():
            del table[key]
        for key, item in items.items():
            table[key] = item


def _place(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _change(name: str, old: Any, new: Any) -> Iterator[Change]:
    """Nothing, if the new value is as good as the old one."""
    try:
        before, after = Tree(old), Tree(new)
    except Uncapturable:
        yield Change(name, None)
        return
    if before.spec != after.spec:
        yield Change(name, None)
        return
    pairs = zip(before.tensors, after.tensors, strict=True)
    if replaced := [own for own, other in pairs if _place(own) != _place(other)]:
        yield Change(name, None if any(own.is_cpu for own in replaced) else replaced)


def _contents_of(own: Any) -> Any:
    if isinstance(own, dict | list | set | collections.deque):
        return own.copy()
    if isinstance(own, random.Random):
        return own.getstate()
    if isinstance(own, Tensor):
        is_small = own.layout == torch.strided and own.nbytes <= _MOST_BYTES_SAVED
        return own.detach().clone() if is_small else None
    return own.copy() if getattr(own, "nbytes", _MOST_BYTES_SAVED) < _MOST_BYTES_SAVED else None


def _refill(own: Any, contents: Any) -> None:
    if isinstance(own, dict | list | set | collections.deque):
        own.clear()
        (own.update if isinstance(own, dict | set) else own.extend)(contents)
    elif isinstance(own, random.Random):
        own.setstate(contents)
    elif contents is not None and own.shape == contents.shape:
        own[...] = contents


class Checkpoint:
    """The Python objects that a walk found. It launches no op, so a trace may be open."""

    def __init__(self, walk: Walk) -> None:
        owners = [own for own in (*walk.containers, *walk.classes) if not isinstance(own, tuple)]
        self._owners = [(own, _items_of(own)) for own in owners]
        self._variables: list[tuple[Any, str, Any]] = [
            (namespace, name, namespace.get(name))
            for namespace, name in walk.variables
            if not isinstance(namespace, types.MappingProxyType)  # a class's
        ]
        self._cells = [(cell, in_cell(cell)) for cell in walk.cells]
        self._tensors = [(own, own.data) for own in walk.tensors]
        self._values = [
            (own, value_of(own), _contents_of(own)) for own in (*walk.other_tensors, *walk.by_value)
        ]

    def roll_back(self) -> list[Change]:
        changes: list[Change] = []
        for owner, items in self._owners:
            now = _items_of(owner)
            keys = [k for k in items | now if items.get(k, _ABSENT) is not now.get(k, _ABSENT)]
            for key in keys:
                changes += _change(_label(owner, key), items.get(key), now.get(key, _ABSENT))
            if keys:
                _put_back(owner, items)
        for namespace, name, old in self._variables:
            if namespace.get(name) is not old:
                changes += _change(f"the variable {name}", old, namespace.get(name))
                namespace[name] = old
        for cell, old in self._cells:
            if in_cell(cell) is not old:
                changes += _change("a closure's variable", old, in_cell(cell))
                cell.cell_contents = old
        for tensor, data in self._tensors:
            if _place(tensor) != _place(data):
                changes.append(Change("a tensor's data", [data]))
                tensor.data = data
        for own, value, contents in self._values:
            if value_of(own) != value:
                changes.append(Change(f"a {type(own).__name__} on the CPU", None))
                _refill(own, contents)
        return changes


def _label(owner: Any, key: Any) -> str:
    if isinstance(owner, list):
        return "a list's items"
    if isinstance(owner, dict):
        return repr(key)
    return f"{(owner if isinstance(owner, type) else type(owner)).__name__}.{key}"


class DeviceState:
    """The generators, and the contents of the buffers that calls write in place."""

    def __init__(self, device: torch.device, walk: Walk) -> None:
        self._device = device
        generators = [own for own in walk.by_value if isinstance(own, torch.Generator)]
        generators += [torch.default_generator, _C.default_generator(device.index)]
        self._generators = [(own, own.get_state()) for own in generators]
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}

    def __contains__(self, address: int) -> bool:
        return address in self._saved

    def add(self, sizes: dict[int, int]) -> None:
        """The buffers, which are given by address, must outlive this object."""
        for address, size in sizes.items():
            if address not in self._saved:
                storage = torch._C._construct_storage_from_data_pointer(address, self._device, size)
                own = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
                self._saved[address] = own, own.clone()

    def restore(self) -> None:
        for generator, state in self._generators:
            generator.set_state(state)
        for own, contents in self._saved.values():
            own.copy_(contents)
