"""The Python state that a model's ops may depend on.

That is whatever the model's attributes lead to, and the class attributes, globals and closures
that its own code names. Tensors on the npu count only as objects, since each replay reads them.
"""

import dis
import functools
import gc
import multiprocessing.queues
import os
import queue
import random
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sized
from concurrent.futures import Executor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.utils.data import Dataset, Sampler

# The attribute in which a model keeps its graphs.
GRAPHS = "_cairn_graphs"

# A larger container is data, such as a vocabulary, and only its length is checked.
MOST_ITEMS = 4096
# How far to follow objects other than modules.
_DEEPEST = 6

_LIBRARIES = {"numpy", "peft", "torch", "torch_cairn", "torch_npu", "torchao", "transformers"}
_LIBRARIES |= {"accelerate", "diffusers", "huggingface_hub", *sys.stdlib_module_names}
# The standard library's objects, such as loggers and locks, are not looked into.
_OPAQUE = sys.stdlib_module_names - {"types", "argparse", "collections"}
ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_CODE: tuple[type, ...] = (type, types.FunctionType, types.MethodType, functools.partial)
_CODE += (staticmethod, classmethod, property)
COLLECTIONS = (dict, list, tuple, set, deque)
_BY_VALUE = (*COLLECTIONS, random.Random, torch.Generator)
# These lead to other objects, which only the garbage collector lists for them all.
_HOLDERS: tuple[type, ...] = (set, frozenset, deque, types.MappingProxyType, MappingView)
_HOLDERS += (types.BuiltinMethodType, types.MethodWrapperType)
_QUEUES: tuple[type, ...] = (queue.Queue, queue.SimpleQueue, Executor)
_QUEUES += (multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
_NUMPY = ("ndarray", "Generator", "RandomState")
_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# nn.Module's other bookkeeping has no part in a forward pass without gradients.
_IGNORED = (set(vars(nn.Module())) | {GRAPHS, "generation_config"}) - {"training"}
# transformers installs these for good, and they only collect the outputs that a call asks for.
# A lazy module's is gone after the first call, which is always eager.
# Its checkpointing has one that only makes the embeddings require gradients.
_PURE_HOOKS = (
    "transformers.utils.output_capturing",
    "torch.nn.modules.lazy",
    "transformers.modeling_utils",
)


def _module_of(code: object) -> str:
    name = getattr(code, "__module__", None)
    return name if isinstance(name, str) else ""  # Cython's function type has a descriptor there


def _package(code: object) -> str:
    return _module_of(code).partition(".")[0]


def _is_library(module: str) -> bool:
    """A library's globals are not a model's settings. `__main__` is never one."""
    return module.partition(".")[0] in _LIBRARIES


def _is_installed(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def _is_users(module: str) -> bool:
    return not (
        _is_library(module) or _is_installed(module.partition(".")[0]) or _is_installed(module)
    )


def _overrides_library(kind: type, name: str) -> bool:
    """If so, the library's code may call it, and that is not read."""
    bases = [base for base in kind.__mro__ if _is_library(_module_of(base))]
    return not hasattr(nn.Module, name) and any(name in vars(base) for base in bases)


def _has_plain_attributes(own: object) -> bool:
    """Whether `vars` gives the dict that the adapter reads. A thread-local's or proxy's is not."""
    found = next(
        (vars(base)["__dict__"] for base in type(own).__mro__ if "__dict__" in vars(base)), None
    )
    is_native = isinstance(found, types.GetSetDescriptorType | types.MemberDescriptorType)
    return is_native and object.__getattribute__(own, "__dict__") is vars(own)


def has_hook(module: nn.Module) -> bool:
    hooks = [hook for name in _HOOKS for hook in list(vars(module)[name].values())]
    return any(getattr(hook, "__module__", None) not in _PURE_HOOKS for hook in hooks)


def has_global_hooks() -> bool:
    return bool(every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The globals that it uses, and every name, which may be of a module's variable."""
    steps = list(_instructions(code))
    variables = {own.argval for own in steps if "GLOBAL" in own.opname}
    kinds = [*dis.hasname, *(dis.hasconst if "getattr" in variables else ())]
    return variables, {
        own.argval for own in steps if own.opcode in kinds and type(own.argval) is str
    }


@functools.lru_cache(maxsize=1024)
def _imports_in(code: types.CodeType, package: str) -> set[str]:
    """The full names of the modules that its own import statements give or pass through."""
    found = set()
    steps = [own for own in _instructions(code) if own.opname != "EXTENDED_ARG"]
    for level, own in zip(steps, steps[2:], strict=False):
        if own.opname == "IMPORT_NAME":
            start = package.rsplit(".", level.argval - 1)[0] if level.argval else ""
            name = f"{start}.{own.argval}".strip(".")
            found |= {name, name.partition(".")[0]}
    return found


def _may_be_used(kind: type, name: str) -> bool:
    """Not Python's own entries in a class, what makes its instances, or what a loader calls."""
    if not name.startswith("__") or name == "__call__":
        return True
    is_method = isinstance(vars(kind)[name], types.FunctionType)
    return is_method and not (name.endswith("init__") or issubclass(kind, (Dataset, Sampler)))


def in_cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


class _Slots:
    """An object's attributes, as much like a dict as `Walk` needs."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def get(self, name: str) -> object:
        return getattr(self._owner, name, None)

    def __contains__(self, name: str) -> bool:
        return hasattr(self._owner, name)

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._owner, name, value)


_Namespace = Mapping[str, Any] | _Slots


class Walk:
    """Breadth first, so that each container comes after one that holds it."""

    def __init__(self, model: nn.Module) -> None:
        self.containers: list[Any] = []
        self.tensors: list[Tensor] = []
        self.other_tensors: list[Tensor] = []
        self.by_value: list[Any] = []
        self.kept: list[Any] = []
        self.variables: list[tuple[_Namespace, str]] = []
        self.classes: list[type] = []
        self.cells: list[types.CellType] = []
        self.imports: set[str] = set()  # which a first call may add to sys.modules
        self.obstacle: str | None = None
        self.may_seed = False
        self.has_queue = False  # which other threads change, so only following a call tells its use
        self._seen: dict[int, Any] = {}
        self._waiting: deque[tuple[Any, int]] = deque([(model, 0)])
        self._code: list[Any] = []
        self._names = {"forward", "__call__"}  # in the code that has been read
        self._unnamed: defaultdict[str, list[Any]] = defaultdict(list)  # by name and package
        # The user's own modules, each with the names that are watched in it. Any code may be
        # handed one, so every name counts.
        self._modules: dict[types.ModuleType, set[str]] = {}
        while self._waiting:
            self._drain()
            while self._code:
                self._read_code(self._code.pop())
                self._drain()
            for module, watched in self._modules.items():
                self._watch(vars(module), self._names - watched)
                watched |= self._names

    def _drain(self) -> None:
        while self._waiting:
            self._visit(*self._waiting.popleft())

    def _follow(self, items: Iterable[Any], depth: int) -> None:
        for item in items:
            if type(item) in ATOMS:
                self.kept.append(item)
            elif id(item) not in self._seen:
                self._waiting.append((item, depth))

    def _open(self, container: Any, items: Any, depth: int) -> None:
        self.containers.append(container)
        self.kept.append(type(container))
        if isinstance(items, dict):
            self.kept += dict.keys(items)
            items = dict.values(items)
        self._follow(list(items), depth + 1)

    def _leave_closed(self, own: object) -> None:
        self._seen[id(own)] = own
        self.kept.append(own)

    def _visit(self, own: Any, depth: int) -> None:
        if id(own) in self._seen:
            return
        self._seen[id(own)] = own
        kind = type(own)
        if depth <= _DEEPEST:
            self._look_behind(own)
        if isinstance(own, nn.Module):
            self._visit_module(own)
        elif isinstance(own, Tensor):
            self._visit_tensor(own)
        elif depth > _DEEPEST or (isinstance(own, tuple) and ATOMS.issuperset(map(type, own))):
            self.kept.append(own)
        elif isinstance(own, dict | list | tuple) and (len(own) <= MOST_ITEMS or depth < 0):
            self._open(own, own, depth)
        elif isinstance(own, _BY_VALUE) or (_package(kind) == "numpy" and kind.__name__ in _NUMPY):
            self.by_value.append(own)
        elif _package(kind) in ("builtins", "itertools") and hasattr(kind, "__next__"):
            self.kept.append(own)
            self.obstacle = f"it holds an iterator, a {kind.__name__}, whose state cannot be seen"
        elif isinstance(own, _CODE):
            self.kept.append(own)
            self._code.append(own)
        elif kind.__dictoffset__ and _package(kind) not in _OPAQUE and kind is not types.ModuleType:
            if _has_plain_attributes(own):
                # A Triton kernel holds its file's globals. Only those that its code names count.
                if "__globals__" in vars(own):
                    self._leave_closed(vars(own)["__globals__"])
                self._open(own, vars(own), depth)
            else:
                self.kept.append(own)
                self._watch(_Slots(own), list(getattr(own, "__dict__", ())))
            self._follow([kind], 0)
        else:
            self.kept.append(own)
            if _package(kind) not in _LIBRARIES:
                slots = [vars(base).get("__slots__", ()) for base in kind.__mro__]
                self._watch(_Slots(own), [name for names in slots for name in names])

    def _look_behind(self, own: Any) -> None:
        """At what it leads to, other than by a dict's, list's or tuple's items."""
        kind = type(own)
        self.has_queue |= isinstance(own, _QUEUES)
        if isinstance(own, COLLECTIONS) and not _is_library(_module_of(kind)):
            if _has_plain_attributes(own) and vars(own) is not own:
                self._watch({"attributes": vars(own)}, ["attributes"])
            self._follow([kind], 0)
        if isinstance(own, _HOLDERS) and not (isinstance(own, Sized) and len(own) > MOST_ITEMS):
            held = [item for item in gc.get_referents(own) if type(item) not in ATOMS]
            if held := [item for item in held if not isinstance(item, types.ModuleType)]:
                self._watch({"held": held}, ["held"])
        elif kind is types.FunctionType and not _is_library(_module_of(own)):
            self._open(own, vars(own), 1)
        elif kind is types.ModuleType and _is_users(own.__name__):
            self._modules[own] = set()

    def _visit_module(self, module: nn.Module) -> None:
        attributes = dict(vars(module))
        self.containers.append(module)
        self.kept += attributes
        self._follow([attributes[name] for name in _MEMBERS], -1)  # however many there are
        self._follow([type(module), *(v for k, v in attributes.items() if k not in _IGNORED)], 0)
        if len(self.containers) == 1:
            return  # the model's own hooks run round its forward method, and so outside its graphs
        for name in _HOOKS:
            hooks = attributes[name]
            self.containers.append(hooks)
            self.kept += [*hooks, *hooks.values()]
        if has_hook(module):
            self.obstacle = f"its {type(module).__name__} has a forward hook"

    def _visit_tensor(self, tensor: Tensor) -> None:
        self._open(tensor, vars(tensor), 0)
        # A wrapper's memory is in its attributes. A lazy tensor changes class once it has any.
        if hasattr(tensor, "__tensor_flatten__") or nn.parameter.is_lazy(tensor):
            return
        if tensor.device.type == "npu" and tensor.numel() > 0:
            self.tensors.append(tensor)
        else:
            self.other_tensors.append(tensor)

    def _watch(self, namespace: _Namespace, names: Iterable[str]) -> list[Any]:
        found = [name for name in names if name in namespace]
        self.variables += [(namespace, name) for name in found]
        values = [namespace.get(name) for name in found]
        self._follow(values, 1)
        return values

    def _put_off(self, kind: type, name: str) -> bool:
        """An installed class's method is read only once other code may call it. Those that load,
        save or train a model lead to the globals of half the packages that are installed."""
        method = vars(kind)[name]
        if name in self._names or _package(kind) in self._names or not isinstance(method, _CODE):
            return False
        if _overrides_library(kind, name):
            return False
        self.variables.append((vars(kind), name))
        self.kept.append(method)
        self._unnamed[name].append(method)
        self._unnamed[_package(kind)].append(method)
        return True

    def _take_up(self, names: set[str]) -> None:
        self._names |= names
        for name in self._unnamed.keys() & names:
            self._follow(self._unnamed.pop(name), 1)

    def _read_code(self, code: Any) -> None:
        if isinstance(code, type):
            self.classes.append(code)
            self._follow(code.__bases__, 0)
            names = [name for name in vars(code) if _may_be_used(code, name)]
            # An optimised model's class has the module name of the class that it extends.
            is_library = _is_library(_module_of(code)) or GRAPHS in vars(code)
            if not is_library and _is_installed(_module_of(code)):
                names = [name for name in names if not self._put_off(code, name)]
            self._watch(vars(code), ["forward", "__call__"] if is_library else names)
        elif isinstance(code, types.MethodType):
            self._watch({"method": code.__func__, "owner": code.__self__}, ["method", "owner"])
        elif isinstance(code, functools.partial):
            parts = {"function": code.func, "args": code.args, "keywords": code.keywords}
            self._watch(parts, parts)
        elif isinstance(code, staticmethod | classmethod):
            self._code.append(code.__func__)
        elif isinstance(code, property):
            self._code.append(code.fget)
        elif isinstance(code, types.FunctionType):
            self._read_function(code)

    def _read_function(self, function: types.FunctionType) -> None:
        if isinstance(vars(function).get("__wrapped__"), types.FunctionType):
            self._watch(vars(function), ["__wrapped__"])
        if _is_library(function.__globals__.get("__name__", "")):
            return
        variables, names = _names_in(function.__code__)
        self.may_seed |= "manual_seed" in names
        # With getattr, it may call any method of its package's classes.
        self._take_up(names | {_package(function)} if "getattr" in variables else names)
        imports = {
            name
            for name in _imports_in(
                function.__code__, function.__globals__.get("__package__") or ""
            )
            if _is_users(name) or name.partition(".")[0] == _package(function)
        }
        self.imports |= imports
        self.cells += function.__closure__ or ()
        values = [*map(in_cell, function.__closure__ or ()), *map(sys.modules.get, imports)]
        self._follow(values, 1)
        self._watch_modules([*values, *self._watch(function.__globals__, variables)], names)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if not ATOMS.issuperset(map(type, defaults)):
            self._watch(_Slots(function), ["__defaults__", "__kwdefaults__"])

    def _watch_modules(self, values: list[Any], names: set[str]) -> None:
        """The named variables of any module among the values, and of those that it leads to."""
        done = set()
        while values:
            own = values.pop()
            if isinstance(own, types.ModuleType) and not (own in done or _is_library(own.__name__)):
                done.add(own)
                values += self._watch(vars(own), names)
