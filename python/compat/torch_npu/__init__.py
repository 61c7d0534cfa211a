"""`import torch_npu`, for code written for Ascend cards. The device behind it is Cairn's."""

import importlib
import sys
from typing import Any

from torch_cairn import _ignored, npu
from torch_cairn._quantization.foreign.npu_ops import (
    npu_convert_weight_to_int4pack,
    npu_weight_quant_batchmatmul,
)
from torch_npu import _C, _dtypes, _libraries, _ops, utils
from torch_npu._missing import missing
from torch_npu._ops.formats import Format

__version__ = utils.collect_env.get_torch_npu_version()

__all__ = ["_C", "Format", "npu", "npu_convert_weight_to_int4pack", "npu_weight_quant_batchmatmul"]
__all__ += _ops.functions

globals().update(_ops.functions, **_dtypes.CODES)
_libraries.register()
for _name, _module in list(sys.modules.items()):
    if _name == "torch.npu" or _name.startswith("torch.npu."):
        sys.modules[_name.replace("torch", "torch_npu", 1)] = _module
_ignored.check_environment()


def __getattr__(name: str) -> Any:
    if name in ("_inductor", "contrib", "distributed", "profiler", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise missing(__name__, name)
