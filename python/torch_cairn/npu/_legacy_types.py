"""`FloatTensor`, `FloatStorage` and their kin, which name a dtype and the device together."""

from typing import Any

import torch
from torch._utils import classproperty
from torch.storage import _LegacyStorage

from torch_cairn.npu._device import DeviceLike, index_of

_DTYPES = {
    "BFloat16": torch.bfloat16,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Short": torch.int16,
}


class _TensorType(type):
    dtype: torch.dtype
    layout = torch.strided
    is_npu, is_cuda, is_sparse = True, False, False

    def __call__(cls, *args: Any, device: DeviceLike = None) -> torch.Tensor:
        where = torch.device("npu", index_of(device))
        made: torch.Tensor = torch.empty(0, dtype=cls.dtype, device=where).new(*args)
        return made

    def __instancecheck__(cls, instance: object) -> bool:
        is_dense = isinstance(instance, torch.Tensor) and instance.layout == torch.strided
        return is_dense and (instance.device.type, instance.dtype) == ("npu", cls.dtype)  # type: ignore[attr-defined]


def _tensor_type(name: str, dtype: torch.dtype) -> type:
    # `Tensor.type` reads the device and the dtype from the name that a type was made with.
    members = {"dtype": dtype, "__module__": "torch.npu", "__qualname__": name}
    return _TensorType(f"torch.npu.{name}", (), members)


def _storage_type(name: str, dtype: torch.dtype) -> type:
    # PyTorch reads the device from the name of the module.
    own = classproperty(lambda cls: dtype)
    members = {"dtype": own, "_dtype": own, "__module__": "torch.npu"}
    return type(name, (_LegacyStorage,), members)


TYPES = {
    f"{kind}{suffix}": make(f"{kind}{suffix}", dtype)
    for suffix, make in (("Tensor", _tensor_type), ("Storage", _storage_type))
    for kind, dtype in _DTYPES.items()
}
