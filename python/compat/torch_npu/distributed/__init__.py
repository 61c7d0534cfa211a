"""What torch_npu adds to `torch.distributed`."""

from torch.distributed import batch_isend_irecv, gather, gather_object, is_available

from torch_npu._missing import missing
from torch_npu.distributed.distributed_c10d import (
    all_gather_into_tensor_uneven,
    is_hccl_available,
    reduce_scatter_tensor_uneven,
)

__all__ = [
    "all_gather_into_tensor_uneven",
    "batch_isend_irecv",
    "gather",
    "gather_object",
    "is_available",
    "is_hccl_available",
    "reduce_scatter_tensor_uneven",
]


def __getattr__(name: str) -> None:
    raise missing(__name__, name)
