"""The names of a call's tensors, and the JSON that says how its results were nested."""

import collections
import copy
import dataclasses
import enum
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_JSON_ATOMS = (type(None), bool, int, float, str)
_PRINTABLE = (*_JSON_ATOMS, bytes, range, slice, enum.Enum, torch.dtype, torch.device)


class Outputs(dict[Any, Any]):
    """A dict whose fields are also attributes and have positions, like transformers' outputs."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no output {name!r}; there are {list(self)}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(key)


def _fields_of(value: Any) -> Sequence[str]:
    """A named tuple's, whether Python's or PyTorch's."""
    return getattr(value, "__match_args__", ()) if isinstance(value, tuple) else ()


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if fields := _fields_of(value):
        return list(zip(fields, value, strict=False))
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or any(
        _holds_tensors(item) for _, item in _children(value) or ()
    )


def map_leaves(change: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    """An argument with each leaf changed. A container that holds no tensor is one leaf."""
    children = _children(value)
    if children is None or not _holds_tensors(value):
        return change(name, value)
    items = {key: map_leaves(change, f"{name}.{key}", item) for key, item in children}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(items.values())
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return items
    twin: Any = copy.copy(value)
    for key, item in items.items():
        if isinstance(value, Mapping):
            twin[key] = item
        else:
            object.__setattr__(twin, key, item)
    return twin


def _add_leaves(leaves: dict[str, Any], name: str, value: Any) -> None:
    if not isinstance(value, Tensor) and _holds_tensors(value):
        for key, item in _children(value) or ():
            _add_leaves(leaves, f"{name}.{key}", item)
    elif name in leaves:
        raise ValueError(f"the argument {name!r} is given twice")
    else:
        leaves[name] = value


def leaves_of(arguments: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for name, value in arguments:
        _add_leaves(leaves, name, value)
    return leaves


def name_positions(
    parameters: Sequence[str], rest: str | None, args: Sequence[Any]
) -> list[tuple[str, Any]]:
    """`rest` is the name of the parameter that takes any further positional arguments."""
    if len(args) > len(parameters) and rest is None:
        raise ValueError(
            f"{len(args)} positional arguments were given, but the parameters are {parameters}"
        )
    further = [(f"{rest}.{i}", own) for i, own in enumerate(args[len(parameters) :])]
    return [*zip(parameters, args, strict=False), *further]


def text_of(constant: Any) -> str:
    """The same for equal constants in any process. Most objects are known only by class."""
    if isinstance(constant, _PRINTABLE):
        return repr(constant)
    if isinstance(constant, tuple | list):
        return f"[{', '.join(map(text_of, constant))}]"
    if (fields := _children(constant)) is not None:
        return f"{{{', '.join(f'{key!r}: {text_of(own)}' for key, own in fields)}}}"
    if isinstance(constant, set | frozenset):
        return f"{{{', '.join(sorted(map(text_of, constant)))}}}"
    if inspect.isroutine(constant) or isinstance(constant, type):
        return f"<{getattr(constant, '__name__', 'function')}>"
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(constant, numpy.ndarray | numpy.generic):
        text = text_of(constant.tolist())
        return (
            f"<array {hashlib.sha256(text.encode()).hexdigest()[:16]}>" if constant.ndim else text
        )
    return f"<{type(constant).__name__}>"


def _is_cache(value: Any) -> bool:
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and isinstance(value, module.Cache)


def _nesting_of(tensors: dict[str, Tensor], name: str, value: Any) -> Any:
    label = name or "output"
    if isinstance(value, Tensor):
        if label in tensors:
            raise ValueError(f"two outputs have the name {label!r}")
        tensors[label] = value
        return ["tensor", label]
    if isinstance(value, _JSON_ATOMS) or _is_cache(value):
        return ["constant", None if _is_cache(value) else value]
    if (children := _children(value)) is None:
        raise TypeError(f"a model file cannot return {label!r}, a {type(value).__name__}")
    if isinstance(value, tuple | list) and not _fields_of(value):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return [kind, [_nesting_of(tensors, f"{label}.{key}", item) for key, item in children]]
    fields = [
        [
            key if isinstance(key, _JSON_ATOMS) else str(key),
            _nesting_of(tensors, f"{name}.{key}" if name else str(key), item),
        ]
        for key, item in children
        if isinstance(value, tuple) or not _is_cache(item)
    ]
    kind = "dict" if type(value) in (dict, collections.OrderedDict) else "record"
    return ["namedtuple" if isinstance(value, tuple) else kind, fields]


def split_results(results: Any) -> tuple[dict[str, Tensor], Any]:
    """The tensors by name, and the nesting that `join_results` takes."""
    tensors: dict[str, Tensor] = {}
    return tensors, _nesting_of(tensors, "", results)


@functools.lru_cache(maxsize=64)
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Outputs", fields, rename=True)


def join_results(nesting: Any, tensors: Mapping[str, Any]) -> Any:
    kind, contents = nesting
    if kind == "tensor":
        return tensors[contents]
    if kind == "constant":
        return contents
    if kind in ("tuple", "list"):
        items = [join_results(item, tensors) for item in contents]
        return items if kind == "list" else tuple(items)
    fields = {key: join_results(item, tensors) for key, item in contents}
    if kind == "namedtuple":
        return _named_tuple(tuple(fields))(*fields.values())
    return Outputs(fields) if kind == "record" else fields
