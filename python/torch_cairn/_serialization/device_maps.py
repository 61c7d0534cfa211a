"""Keeps `device_map="auto"` from handing Accelerate what is beyond the machine's memory.

Under a budget the device holds a model of any size, and leaves its weights in their files.
"""

import sys
from typing import Any

import torch

from torch_cairn import _C
from torch_cairn._serialization.wrapping import Function, wrap


def _free_memory(stock: Function, device_module: Any, device_index: int) -> Any:
    if device_module not in (torch.accelerator, torch.get_device_module("npu")):
        return stock(device_module, device_index)
    return max(_C.memory_limit(device_index) - torch.accelerator.memory_reserved(device_index), 0)


def register() -> None:
    wrap(sys.modules["accelerate.utils.modeling"], "get_accelerator_free_memory", _free_memory)
