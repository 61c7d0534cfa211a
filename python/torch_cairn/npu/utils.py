"""What code for cards asks about the chip and its toolkit. Cairn answers as an Ascend 910B."""

import math
import re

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
    "get_cann_version",
    "get_soc_version",
    "is_support_inf_nan",
    "npu_check_overflow",
    "set_device",
    "set_stream",
    "stream",
    "synchronize",
]

# No CANN is installed. Code for cards reads this to choose among that toolkit's features.
CANN_VERSION = "9.0.0"

_ASCEND_910B1 = 220
_CANN_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")


def get_soc_version() -> int:
    return _ASCEND_910B1


def get_cann_version(module: str = "CANN") -> str:
    """Empty for anything that is not a part of CANN."""
    return CANN_VERSION if module in _CANN_MODULES else ""


def _release_of(version: str) -> tuple[int, int, bool, int]:
    """8.1.RC2 comes after 8.0.9, and before 8.1.0."""
    parts = re.match(r"(\d+)\.(\d+)(?:\.([A-Z]*)(\d+))?", version)
    if not parts:
        raise ValueError(f"Expected a version such as 8.1.RC1 or 8.5.0, but got {version!r}")
    return int(parts[1]), int(parts[2]), not parts[3], int(parts[4] or 0)


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    own = get_cann_version(module)
    return bool(own) and _release_of(own) >= _release_of(version)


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
