"""Makes one test for each dtype and format that a method is marked with."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch

Method = Callable[..., Any]


class Dtypes:
    def __init__(self, *args: torch.dtype) -> None:
        if not args:
            raise RuntimeError("No dtypes given")
        if not all(isinstance(dtype, torch.dtype) for dtype in args):
            raise RuntimeError(f"Unknown dtype in {args}")
        self.args = args

    def __call__(self, fn: Method) -> Method:
        vars(fn)["dtypes"] = self.args
        return fn


class Formats:
    def __init__(self, *args: int) -> None:
        if not args:
            raise RuntimeError("No formats given")
        self.args = args

    def __call__(self, fn: Method) -> Method:
        vars(fn)["formats"] = self.args
        return fn


def feed_data(func: Method, new_name: str, *args: Any, **kwargs: Any) -> Method:
    """A method that takes only `self`, and calls `func` with these arguments."""

    @functools.wraps(func)
    def test(self: object) -> Any:
        return func(self, *args, **kwargs)

    test.__name__ = new_name
    # Or pytest would look for a fixture for each of `func`'s parameters.
    vars(test)["__signature__"] = inspect.signature(test, follow_wrapped=False)
    return test


def _parameter_for(kind: str, method: Method) -> str:
    """The one whose name has `kind` in it, such as `npu_format`."""
    names = [name for name in inspect.signature(method).parameters if kind in name]
    if len(names) != 1:
        raise RuntimeError(f"{method.__name__} needs one parameter for its {kind}, but has {names}")
    return names[0]


def instantiate_tests(arg: type, **kwargs: object) -> type:
    """Replaces each marked method of the class with tests named like `test_add_float16_29`."""
    for name, method in list(vars(arg).items()):
        choices = {
            _parameter_for(kind, method): getattr(method, f"{kind}s")
            for kind in ("dtype", "format")
            if inspect.isfunction(method) and hasattr(method, f"{kind}s")
        }
        if not choices:
            continue
        delattr(arg, name)
        fixed = {"device": "npu"} if "device" in inspect.signature(method).parameters else {}
        for values in itertools.product(*choices.values()):
            full = "_".join([name, *(str(value).removeprefix("torch.") for value in values)])
            chosen = dict(zip(choices, values, strict=True))
            setattr(arg, full, feed_data(method, full, **fixed, **chosen))
    return arg
