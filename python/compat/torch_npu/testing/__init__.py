"""The helpers that tests written for torch_npu import."""

import importlib
from types import ModuleType

from torch_npu._missing import missing


def __getattr__(name: str) -> ModuleType:
    if name in ("common_distributed", "common_utils", "decorator", "testcase"):
        return importlib.import_module(f"{__name__}.{name}")
    raise missing(__name__, name)
