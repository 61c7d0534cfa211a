"""`torch.amp`, with the device filled in."""

from torch_cairn.npu.amp import autocast_mode, grad_scaler, sharded_grad_scaler
from torch_cairn.npu.amp.autocast_mode import autocast, custom_bwd, custom_fwd
from torch_cairn.npu.amp.grad_scaler import GradScaler

__all__ = [
    "GradScaler",
    "autocast",
    "autocast_mode",
    "custom_bwd",
    "custom_fwd",
    "grad_scaler",
    "sharded_grad_scaler",
]
