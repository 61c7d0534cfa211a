"""Runs a test with a process for each of two to four devices."""

from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase

from torch_cairn import npu

_MOST_RANKS = 4


class NPUDTensorTestBase(DTensorTestBase):
    @property
    def device_type(self) -> str:
        return "npu"

    @property
    def world_size(self) -> int:
        count = npu.device_count()
        return count if 1 < count < _MOST_RANKS else _MOST_RANKS
