"""multiprocessing would fail on an npu tensor with words about file descriptors."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type == "npu":
        raise NotImplementedError("Cairn cannot share npu tensors between processes: send .cpu()")
    return reductions.reduce_storage(storage)


def register() -> None:
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
