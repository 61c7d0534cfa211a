"""DLPack for npu tensors. PyTorch's own export neither knows the device nor waits for it."""

import functools
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from torch_cairn import _C

_export = torch.Tensor.__dlpack__
_device = torch.Tensor.__dlpack_device__


@functools.wraps(_export)
def _export_when_ready(self: torch.Tensor, **options: Any) -> Any:
    target = options.get("dl_device")
    stays = self.device.type == "npu" and (target is None or target[0] == DLDeviceType.kDLExtDev)
    # PyTorch refuses these two, in its own words.
    if stays and not (self.requires_grad or self.is_conj()):
        self = _C.lend(self.clone() if options.pop("copy", None) else self)
    return _export(self, **options)


@functools.wraps(_device)
def _device_of(self: torch.Tensor) -> Any:
    if self.device.type == "npu":
        return DLDeviceType.kDLExtDev, self.device.index
    return _device(self)


def register() -> None:
    torch.Tensor.__dlpack__ = _export_when_ready  # type: ignore[method-assign]
    torch.Tensor.__dlpack_device__ = _device_of  # type: ignore[method-assign]
