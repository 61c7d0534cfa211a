"""Lets `flex_attention` take npu tensors. In eager mode it then runs PyTorch's own formula."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention

from torch_cairn._extensions.higher_order_ops import AUTOCAST


def autocast(x: Tensor) -> Tensor:
    is_cast = torch.is_autocast_enabled("npu") and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype("npu")) if is_cast else x


def _under_autocast(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
    query, key, value = map(autocast, (query, key, value))
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(AUTOCAST)):
        return flex_attention(query, key, value, *others)


def extend(module: ModuleType) -> None:
    stock = module._validate_device

    def validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.device.type != "npu":
            stock(query, key, value)

    vars(module)["_validate_device"] = validate_device
    flex_attention.py_impl(AUTOCAST)(_under_autocast)
