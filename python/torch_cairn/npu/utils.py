"""What code for cards asks about the chip. Cairn answers as an Ascend 910B."""

import math

import torch

from torch_cairn.npu._device import (
    DeviceLike,
    current_device,
    device,
    device_of,
    index_of,
    set_device,
    synchronize,
)
from torch_cairn.npu.streams import current_stream, default_stream, set_stream, stream

__all__ = [
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_of",
    "get_soc_version",
    "is_support_inf_nan",
    "npu_check_overflow",
    "set_device",
    "set_stream",
    "stream",
    "synchronize",
]

_ASCEND_910B1 = 220


def get_soc_version() -> int:
    return _ASCEND_910B1


def is_support_inf_nan() -> bool:
    """An overflow gives infinity, and not the largest finite value as on older chips."""
    return True


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    if isinstance(grad, torch.Tensor):
        return not grad.isfinite().all().item()
    return not math.isfinite(grad)


def _get_device_index(
    named: DeviceLike | device, optional: bool = False, allow_cpu: bool = False
) -> int:
    if isinstance(named, int | device):
        return named if isinstance(named, int) else named.idx
    where = torch.device("npu" if named is None else named)
    if allow_cpu and where.type == "cpu":
        return -1
    if where.type == "npu" and where.index is None and not optional:
        raise ValueError(f"Expected a device with an index, but got {named!r}")
    return index_of(where)
