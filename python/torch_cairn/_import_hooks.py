"""Runs code once a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.is_searching = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                # A new list, as another thread's import may be walking this one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self.action()

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def _after_running(spec: ModuleSpec, action: Callable[[], None]) -> None:
    """importlib's last word on a module, even one that fails, is to clear a flag on its spec."""
    kind = type(spec)

    def set_then_act(self: ModuleSpec, attribute: str, value: object) -> None:
        has_ended = attribute == "_initializing" and not value
        if has_ended:
            object.__setattr__(self, "__class__", kind)
        kind.__setattr__(self, attribute, value)
        if has_ended:
            action()

    object.__setattr__(spec, "__class__", type("Spec", (kind,), {"__setattr__": set_then_act}))


def after_import(name: str, action: Callable[[], None]) -> None:
    """The module may be the one that is importing Cairn now. Then `action` waits for its end."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is not None and getattr(spec, "_initializing", False):
        _after_running(spec, lambda: after_import(name, action))
    elif name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))
