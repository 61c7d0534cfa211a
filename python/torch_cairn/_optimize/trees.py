"""Nested arguments and results, as their tensors and a hashable description of the rest."""

import dataclasses
import enum
import operator
import types
from collections import OrderedDict, UserDict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

Spec = tuple[Any, ...]

_CONSTANTS = frozenset(
    {type(None), bool, int, str, bytes, range, types.EllipsisType, types.BuiltinFunctionType}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
)
_NAMED = (enum.Enum, type)

# Classes whose instances are no more than their attributes. Dataclasses are too.
records: list[type] = [types.SimpleNamespace, UserDict, torch.distributions.Distribution]


class Uncapturable(Exception):
    """Its text finishes the sentence "The model runs eagerly, because ..."."""


class _Node(enum.Enum):
    CONSTANT = enum.auto()
    FLOAT = enum.auto()
    TENSOR = enum.auto()
    REPEAT = enum.auto()
    TUPLE = enum.auto()
    MUTABLE = enum.auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and specs are hashed at each call


_CONSTANT, _FLOAT, _TENSOR, _REPEAT, _TUPLE, _MUTABLE = _Node


class Tree:
    """An object that occurs twice, or that `within` has too, stays one object in `rebuild`."""

    def __init__(self, value: Any, within: "Tree | None" = None) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = list(within.objects) if within else []
        self._numbers: dict[int, int] = dict(within._numbers) if within else {}
        self.spec = self._describe(value)

    def layouts(self) -> Hashable:
        return tuple([(own.shape, own.stride(), own.dtype, own.device) for own in self.tensors])

    def describes(self, value: Any) -> bool:
        """Whether the value still has the same objects in the same places."""
        try:
            other = Tree(value)
        except Uncapturable:
            return False
        return other.spec == self.spec and all(map(operator.is_, other.objects, self.objects))

    def copy(self) -> Any:
        """The value again, with new containers round the same tensors."""
        return rebuild(self.spec, iter(self.tensors), [])

    def _describe(self, value: Any) -> Spec:
        kind = type(value)
        if kind in _CONSTANTS:
            return _CONSTANT, value, kind
        if kind is float:
            return _FLOAT, value.hex()  # which tells -0.0 from 0.0, and makes NaNs equal
        if kind is not Tensor:  # which these checks are slow for
            if isinstance(value, tuple):
                return _TUPLE, kind, tuple([self._describe(item) for item in value])
            if isinstance(value, _NAMED):
                return _CONSTANT, value, kind
        if id(value) in self._numbers:
            return _REPEAT, self._numbers[id(value)]
        self._numbers[id(value)] = len(self.objects)
        self.objects.append(value)
        if not isinstance(value, Tensor):
            return self._describe_mutable(value)
        if kind not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            raise Uncapturable(f"it takes or returns a {kind.__name__} with layout {value.layout}")
        if value.is_nested:
            raise Uncapturable("it takes or returns a nested tensor")
        for name in vars(value) if kind is Tensor else ():
            if name[0] != "_":
                raise Uncapturable(f"it takes or returns a tensor with the attribute {name}")
        self.tensors.append(value)
        return (_TENSOR,)

    def _describe_mutable(self, value: Any) -> Spec:
        kind = type(value)
        if kind is list:
            return _MUTABLE, kind, self._describe_pairs(enumerate(value)), ()
        if kind is dict or kind is OrderedDict:
            return _MUTABLE, kind, self._describe_pairs(value.items()), ()
        if hasattr(value, "__dict__") and isinstance(value, tuple(records)):
            attributes = vars(value)
        elif dataclasses.is_dataclass(value):
            slots = [field.name for field in dataclasses.fields(value)]
            attributes = getattr(value, "__dict__", None) or {
                name: getattr(value, name) for name in slots
            }
        else:
            raise Uncapturable(f"it takes or returns a {kind.__name__}, which a graph cannot hold")
        items = value.items() if isinstance(value, dict) else ()
        return _MUTABLE, kind, self._describe_pairs(items), self._describe_pairs(attributes.items())

    def _describe_pairs(self, pairs: Any) -> Spec:
        return tuple([(key, self._describe(item)) for key, item in pairs])


def rebuild(spec: Spec, tensors: Iterator[Tensor], objects: list[Any]) -> Any:
    """`objects` starts as those of the tree that the spec was made within, and is added to."""
    node = spec[0]
    if node is _CONSTANT:
        return spec[1]
    if node is _TENSOR:
        objects.append(next(tensors))
        return objects[-1]
    if node is _FLOAT:
        return float.fromhex(spec[1])
    if node is _REPEAT:
        return objects[spec[1]]
    kind = spec[1]
    if node is _TUPLE:
        items = [rebuild(item, tensors, objects) for item in spec[2]]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    value = kind.__new__(kind)
    objects.append(value)
    for key, item in spec[2]:
        if kind is list:
            value.append(rebuild(item, tensors, objects))
        else:
            value[key] = rebuild(item, tensors, objects)
    for name, item in spec[3]:
        if hasattr(value, "__dict__"):
            vars(value)[name] = rebuild(item, tensors, objects)
        else:
            object.__setattr__(value, name, rebuild(item, tensors, objects))
    return value
