"""Python numbers that change between replays, such as a learning rate.

While a step is traced, each such number is a `Scalar`, which records the arithmetic done with it.
Before a replay the same arithmetic runs on today's numbers, and fills the tensors that the graph
reads. Where Python needed the value itself, as for a branch, a guard says when the graph holds.
"""

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_cairn import _C
from torch_cairn._optimize.effects import outlasts_garbage
from torch_cairn._optimize.trees import Uncapturable

# Ops that give the same result for a number and for a tensor of rank 0.
_TAKE_TENSORS = {"add", "sub", "mul", "div", "pow", "lerp", "addcmul", "addcdiv", "clamp_min"}
_TAKE_TENSORS |= {"__rsub__", "__rdiv__", "__rpow__"}


class Formulas:
    """Values are numbered: first the inputs, then each distinct constant and operation."""

    def __init__(self, inputs: Sequence[float]) -> None:
        self._values: list[Any] = list(inputs)
        self._operations: list[tuple[int, Callable[..., Any], int, int]] = []
        self._numbers: dict[Hashable, int] = {}
        self._guards: dict[int, Any] = {}
        self._tensors: dict[tuple[int, torch.dtype], Tensor] = {}
        self._filler = _C.ScalarTensors()
        self.scalars: list[weakref.ref[Scalar]] = []

    def is_referenced(self) -> bool:
        """Whether a Scalar outlives its trace, in a place where the user expects a number."""
        self.scalars = [own for own in self.scalars if own() is not None]
        return outlasts_garbage(lambda: any(own() is not None for own in self.scalars))

    def type_of(self, scalar: "Scalar") -> type:
        return type(self._values[scalar.number])

    def _number_of(self, operand: "Scalar | float") -> int:
        if isinstance(operand, Scalar):
            return operand.use()
        if (key := repr(operand)) not in self._numbers:
            self._numbers[key] = len(self._values)
            self._values.append(operand)
        return self._numbers[key]

    def apply(
        self, function: Callable[..., Any], x: "Scalar | float", y: "Scalar | float"
    ) -> "Scalar":
        key = function, self._number_of(x), self._number_of(y)
        if key not in self._numbers:
            self._values.append(function(self._values[key[1]], self._values[key[2]]))
            self._numbers[key] = len(self._values) - 1
            self._operations.append((self._numbers[key], *key))
        return Scalar(self, self._numbers[key])

    def guard(self, scalar: "Scalar") -> Any:
        """Its value, which a replay then needs it to have."""
        return self._guards.setdefault(scalar.use(), self._values[scalar.number])

    def tensor(self, scalar: "Scalar", dtype: torch.dtype, device: torch.device) -> Tensor:
        if (key := (scalar.use(), dtype)) not in self._tensors:
            self._tensors[key] = torch.empty((), dtype=dtype, device=device)
            self._filler.add(key[0], self._tensors[key])
        return self._tensors[key]

    def fill_tensors(self, inputs: Sequence[float]) -> bool:
        """False if a guard fails, or if the arithmetic does: a guard may have kept it from that."""
        values = self._values
        values[: len(inputs)] = inputs
        try:
            for number, function, x, y in self._operations:
                values[number] = function(values[x], values[y])
        except (ArithmeticError, TypeError):
            return False
        for number, expected in self._guards.items():
            if values[number] != expected:
                return False
        self._filler.fill(values)
        return True


class Scalar:
    """It is no subclass of float, since C code would then read its value without a guard."""

    def __init__(self, formulas: Formulas, number: int) -> None:
        self.formulas, self.number = formulas, number
        self.is_stale = False  # after a scheduler's step, which only runs once the replay is queued
        formulas.scalars.append(weakref.ref(self))

    def use(self) -> int:
        if self.is_stale:
            raise Uncapturable("it reads its optimiser's settings after its scheduler's step")
        return self.number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes the branch that it takes in an eager call."""
        return self.formulas.type_of(self)

    def __repr__(self) -> str:
        return repr(self.formulas.guard(self))

    def __format__(self, spec: str) -> str:
        return format(self.formulas.guard(self), spec)

    def __neg__(self) -> "Scalar":
        return self.formulas.apply(operator.mul, self, -1)

    def __float__(self) -> float:
        return float(self.formulas.guard(self))

    def __int__(self) -> int:
        return int(self.formulas.guard(self))

    def __bool__(self) -> bool:
        return bool(self.formulas.guard(self.formulas.apply(operator.ne, self, 0)))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function.__name__, dict(kwargs or {})
        tensors = [own for own in tree_leaves(args) if isinstance(own, Tensor)]
        is_real = tensors and all(own.is_floating_point() and not own.is_cpu for own in tensors)
        pure = name if name.startswith("__") else name.removesuffix("_")
        if (
            is_real
            and pure in _TAKE_TENSORS
            and isinstance(args[0], Tensor)
            and "out" not in kwargs
        ):
            result = _with_tensors(pure, args, kwargs, torch.result_type(tensors[0], tensors[-1]))
            return result if pure == name else args[0].copy_(result)
        if name.startswith("_fused_") and isinstance(rate := kwargs.get("lr"), Scalar):
            kwargs["lr"] = rate.formulas.tensor(rate, torch.float32, tensors[0].device)
        args, kwargs = tree_map_only(Scalar, lambda own: own.formulas.guard(own), (args, kwargs))
        return function(*args, **kwargs)


def _with_tensors(name: str, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """As with a Python number, 16-bit floats are computed in float32 and rounded once."""
    wide, device = torch.promote_types(dtype, torch.float32), args[0].device

    def widened(own: Any) -> Any:
        if isinstance(own, Scalar):
            return own.formulas.tensor(own, wide, device)
        return own.to(wide) if isinstance(own, Tensor) else own

    first, *others = map(widened, args)
    kwargs = {key: widened(own) for key, own in kwargs.items()}
    if (factor := kwargs.pop("alpha", kwargs.pop("value", None))) is not None:
        others[0] = others[0] * factor
    result: Tensor = getattr(first, name)(*others, **kwargs)
    return result.to(dtype)


def _method(function: Callable[..., Any], is_reflected: bool, is_guarded: bool) -> Any:
    def method(self: Scalar, other: Any) -> Any:
        if not isinstance(other, Scalar | int | float):
            return NotImplemented
        result = self.formulas.apply(function, *((other, self) if is_reflected else (self, other)))
        return self.formulas.guard(result) if is_guarded else result

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Scalar, f"__{_name}__", _method(getattr(operator, _name), False, False))
    setattr(Scalar, f"__r{_name}__", _method(getattr(operator, _name), True, False))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Scalar, f"__{_name}__", _method(getattr(operator, _name), False, True))


class Counter(Tensor):
    """Stands for an optimiser's count of steps, which is a tensor on the CPU."""

    start: Scalar
    added: int

    @staticmethod
    def starting_at(start: Scalar) -> "Counter":
        counter = Tensor._make_subclass(Counter, torch.empty((), device="cpu"))
        counter.start, counter.added = start, 0
        return counter

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, self = function.__name__, args[0]
        if name in ("item", "__float__", "__int__") and isinstance(self, Counter):
            value = self.start.formulas.apply(operator.add, self.start, self.added)
            return value if name == "item" else getattr(value, name)()
        if name == "add_" and isinstance(self, Counter) and type(args[1]) is int and not kwargs:
            self.added += args[1]
            return self
        raise NotImplementedError(f"its optimiser uses {name} on a count of steps")
