"""Puts other libraries' functions behind ones that keep to the budget."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

Function = Callable[..., Any]

is_on = False  # whether there is a RAM budget


def _under_budget(stock: Function, own: Function) -> Function:
    @functools.wraps(stock)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return own(stock, *args, **kwargs) if is_on else stock(*args, **kwargs)

    return choose


def wrap(owner: object, name: str, own: Function) -> None:
    """Under a budget, calls of the attribute go to `own`, with the stock function first.

    A release that lacks the attribute is left to itself.
    """
    if hasattr(owner, name):
        setattr(owner, name, _under_budget(getattr(owner, name), own))


def _forward(*args: Any, _target: Function, **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


def wrap_in_place(function: Function, own: Function) -> None:
    """The same for a function that others may have imported by name already: its code changes."""
    inner = inspect.unwrap(function)
    stock = FunctionType(inner.__code__, inner.__globals__, inner.__name__, inner.__defaults__)
    stock.__kwdefaults__ = inner.__kwdefaults__
    inner.__signature__ = inspect.signature(inner)
    inner.__kwdefaults__ = {"_target": _under_budget(stock, own)}
    inner.__code__ = _forward.__code__
