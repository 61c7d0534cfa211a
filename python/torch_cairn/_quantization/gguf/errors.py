"""transformers reads a GGUF file's configuration before it knows the device. A damaged file fails
there, with whatever NumPy or `struct` raises, so that error is replaced by one that says why."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def _explaining(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def run(*arguments: Any, **options: Any) -> Any:
        try:
            return read(*arguments, **options)
        except Exception:
            if arguments and importlib.util.find_spec("gguf"):
                from torch_cairn._quantization.gguf.file import read_table

                read_table(arguments[0])
            raise

    return run


def explain(module: str, function: str) -> None:
    """The function takes the file's path first."""
    names = vars(sys.modules[module])
    if function in names:
        names[function] = _explaining(names[function])
