"""torch_npu's odds and ends."""

from torch_cairn._ignored import say_once
from torch_npu._missing import missing
from torch_npu.utils import collect_env
from torch_npu.utils.combine_tensors import (
    get_part_combined_tensor,
    is_combined_tensor_valid,
    npu_combine_tensors,
)

__all__ = [
    "collect_env",
    "get_part_combined_tensor",
    "is_combined_tensor_valid",
    "npu_combine_tensors",
    "reset_thread_affinity",
    "set_thread_affinity",
]

_UNBOUND = "its threads keep to the cores that the process has"


def set_thread_affinity(core_range: object = None) -> None:
    say_once("set_thread_affinity", _UNBOUND)


def reset_thread_affinity() -> None:
    say_once("reset_thread_affinity", _UNBOUND)


def __getattr__(name: str) -> None:
    raise missing(__name__, name)
