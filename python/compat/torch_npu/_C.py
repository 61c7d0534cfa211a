"""The names in torch_npu's extension module that its users reach for."""

from torch_cairn import npu

_npu_get_deterministic_level = npu.get_deterministic_level
