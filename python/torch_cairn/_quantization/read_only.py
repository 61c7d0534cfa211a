"""Refuses writes to quantised weights, and to the copies that stand in for views of them."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves, tree_map_only

_is_alias_of = vars(torch._C)["_is_alias_of"]

_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow")
_WRITERS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}


def refuse_write(how: str) -> NoReturn:
    """Quantising again would round away a change that is smaller than a step, as most are."""
    raise RuntimeError(
        f"a quantised weight cannot be changed in place (by {how}). Make the change, such as "
        "merging an adapter, in the float model and quantise that; for a transformers model, "
        "`model.dequantize()` gives one"
    )


def _is_write(name: str) -> bool:
    is_in_place = name.endswith("_") and not name.endswith("__")
    return name in _WRITERS or (is_in_place and name not in ("requires_grad_", "detach_"))


class ReadOnly(Tensor):
    """Dequantised values that the caller takes for a view of the weight."""

    @staticmethod
    def of(values: Tensor) -> Tensor:
        return Tensor._make_subclass(ReadOnly, values)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            name, operands = getattr(func, "__name__", ""), [*args, *kwargs.values()]
            written = [kwargs.get("out"), operands[0] if _is_write(name) else None]
            if any(isinstance(own, cls) for own in tree_leaves(written)):
                refuse_write(name)
            result = func(*args, **kwargs)
            source = operands[0]
            if not isinstance(source, cls) or not isinstance(result, Tensor | tuple | list):
                return result

            def guard(own: Tensor) -> Tensor:
                is_view = type(own) is Tensor and _is_alias_of(own, source)
                return cls.of(own) if is_view else own

            return (
                result if isinstance(result, torch.Size) else tree_map_only(Tensor, guard, result)
            )

    def __format__(self, specification: str) -> str:
        return format(self.as_subclass(Tensor), specification)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(self.as_subclass(Tensor), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)
