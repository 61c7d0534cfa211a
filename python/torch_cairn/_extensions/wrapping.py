"""For the places where a library has no hook."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def wrap(owner: object, name: str, own: Function) -> None:
    """Calls of the function or method go to `own`, with the stock one first.

    A release that lacks it is left to itself.
    """
    stock = getattr(owner, name, None)
    if stock is None:
        return

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        return own(stock, *args, **kwargs)

    setattr(owner, name, call)
