"""Makes Ascend's additions to Triton's language importable under their own names.

Programs try these names to learn what they run on, so a name exists only while no other backend
has the kernels. That is asked at each lookup: asking at import would start CUDA.
"""

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from triton_cairn import selection

_EXTRA = "triton.language.extra"
_PACKAGES = ("cann", "ascend")  # the second is the name in earlier releases
_DIALECT = "triton_cairn.ascend"
_ADDED_NAMES = {
    "triton.language": (
        "compile_hint",
        "extract_slice",
        "get_element",
        "insert_slice",
        "multibuffer",
        "parallel",
        "tanh",
    ),
    "triton.language.math": ("tanh",),
    _EXTRA: _PACKAGES,
}


def _look_up(module: str, name: str) -> Any:
    if name not in _ADDED_NAMES[module] or not selection.is_preferred():
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    if module == _EXTRA:
        return importlib.import_module(f"{module}.{name}")
    return getattr(importlib.import_module(_DIALECT), name)


class _Importer:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "triton.testing":
            # Triton imports its backends before its language, and this module just after.
            for module in _ADDED_NAMES.keys() & sys.modules.keys():
                vars(sys.modules[module]).setdefault("__getattr__", partial(_look_up, module))
            # From now on it is the last resort. A new list, as this import is walking the old one.
            sys.meta_path = [*(finder for finder in sys.meta_path if finder is not self), self]
        parent, _, package = name.rpartition(".")
        if parent == _EXTRA and package in _PACKAGES and selection.is_preferred():
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        dialect = importlib.import_module(_DIALECT)
        vars(module).update({name: getattr(dialect, name) for name in dialect.__all__})
        vars(module)["extension"] = dialect
        sys.modules[f"{module.__name__}.extension"] = dialect
        sys.modules[f"{module.__name__}.libdevice"] = dialect.libdevice


def register() -> None:
    sys.meta_path.insert(0, _Importer())
