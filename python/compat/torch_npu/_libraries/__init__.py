"""Corrects what other libraries get wrong once they find torch_npu. docs/libraries.md lists it.

Each fix is applied when its module has been imported, and only if that module has the code that
it corrects.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch_cairn._import_hooks import after_import
from torch_npu._libraries import diffusers_fixes, pytorch_fixes, transformers_fixes


def _apply(name: str, needed: str, fix: Callable[[Any], None]) -> None:
    module = sys.modules.get(name)
    if hasattr(module, needed):
        fix(module)


def register() -> None:
    for name, needed, fix in (
        *pytorch_fixes.FIXES,
        *transformers_fixes.FIXES,
        *diffusers_fixes.FIXES,
    ):
        after_import(name, partial(_apply, name, needed, fix))
