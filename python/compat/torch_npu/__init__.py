"""`import torch_npu`, for code written for Ascend cards. The device behind it is Cairn's."""

import sys
from importlib.metadata import version

from torch_cairn import npu
from torch_npu import _C
from torch_npu._attention import npu_fusion_attention

__version__ = version("torch-npu")
__all__ = ["_C", "npu", "npu_fusion_attention"]

sys.modules["torch_npu.npu"] = npu
