"""FSDP's `ShardedGradScaler`, with the device filled in. FSDP is imported at its first use."""

import functools
from typing import Any


@functools.cache
def _scaler_type() -> type:
    from torch.distributed.fsdp import sharded_grad_scaler

    class ShardedGradScaler(sharded_grad_scaler.ShardedGradScaler):
        __qualname__ = "ShardedGradScaler"

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(kwargs.pop("device", "npu"), *args, **kwargs)

    return ShardedGradScaler


def __getattr__(name: str) -> type:
    if name != "ShardedGradScaler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _scaler_type()
