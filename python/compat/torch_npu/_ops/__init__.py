"""torch_npu's own ops, a family to a module. Importing a module defines its ops."""

import importlib
import pkgutil

from torch_npu._ops.library import functions

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["functions"]
