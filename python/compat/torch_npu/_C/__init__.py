"""The names in torch_npu's extension module that its users reach for."""

import torch

from torch_cairn import npu
from torch_npu._C import _distributed_c10d as _distributed_c10d
from torch_npu._missing import missing

_npu_get_deterministic_level = npu.get_deterministic_level
_npu_get_soc_version = npu.get_soc_version
_npu_getDevice = npu.current_device
_npu_getDeviceCount = npu.device_count
_npu_is_support_inf_nan = npu.utils.is_support_inf_nan
_npu_setDevice = npu.set_device
_npu_setOption = npu.set_option
_storage_Use_Count = torch._C._storage_Use_Count


def _npu_getCurrentRawStream(device: int) -> int:
    return npu.current_stream(device).npu_stream


def _weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory. Unlike a card's, the result keeps it alive, so it never dangles."""
    return tensor.detach()


def __getattr__(name: str) -> None:
    raise missing(__name__, name)
