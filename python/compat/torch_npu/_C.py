"""The names in torch_npu's extension module that its users reach for."""

from torch_cairn import npu
from torch_npu._missing import missing

_npu_get_deterministic_level = npu.get_deterministic_level


def __getattr__(name: str) -> None:
    raise missing(__name__, name)
