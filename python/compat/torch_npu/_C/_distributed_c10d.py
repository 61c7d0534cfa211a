"""Where code for cards finds the "hccl" backend's class."""

from torch_cairn._hccl import ProcessGroupHCCL
from torch_npu._missing import missing

__all__ = ["ProcessGroupHCCL"]


def __getattr__(name: str) -> None:
    raise missing(__name__, name)
