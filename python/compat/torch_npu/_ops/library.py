"""Gives an op its two names: one in `torch_npu`, and one in `torch.ops.npu`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

functions: dict[str, Callable[..., Any]] = {}

_library = torch.library.Library("npu", "FRAGMENT")
_atb_library = torch.library.Library("atb", "FRAGMENT")


def operator(schema: str) -> Callable[[Function], Function]:
    """`schema` is what follows the op's name. Autograd and torch.compile see the function's ops."""

    def define(function: Function) -> Function:
        _library.define(function.__name__ + schema)
        _library.impl(
            function.__name__ + schema.partition("(")[0], function, "CompositeImplicitAutograd"
        )
        functions[function.__name__] = function
        return function

    return define


def self_operator(schema: str) -> Callable[[Function], Function]:
    """For an op whose first argument is `input` in a card's manual, and `self` in its schema."""

    def define(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if "self" in kwargs:
                return function(*args, input=kwargs.pop("self"), **kwargs)
            return function(*args, **kwargs)

        operator(schema)(function)
        operator(".self" + schema.replace("Tensor input", "Tensor self", 1))(call)
        return function

    return define


def atb_operator(schema: str) -> Callable[[Function], Function]:
    """For an op that a card has in `torch.ops.atb`, which is then its third name."""

    def define(function: Function) -> Function:
        name = _atb_library.define(function.__name__ + schema)
        _atb_library.impl(name, function, "CompositeImplicitAutograd")
        return operator(schema)(function)

    return define
