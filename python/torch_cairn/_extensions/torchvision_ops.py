"""torchvision's ops are host calls, whose CPU kernels take no mixed dtypes and few 16-bit ones."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_cairn._extensions.higher_order_ops import AUTOCAST

_POOLS = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
_DIFFERENTIABLE = (*_POOLS, "deform_conv2d")
_FORWARD = ("nms", "box_iou_rotated", *_DIFFERENTIABLE)
_NARROW = (torch.float16, torch.bfloat16)

_library = torch.library.Library("torchvision", "IMPL")


def _in_float32(run: Callable[..., Any], *arguments: Any) -> Any:
    """Floats come back in the first argument's dtype, as they do on a GPU."""
    dtype = arguments[0].dtype
    results = run(
        *tree_map_only(Tensor, lambda x: x.float() if x.dtype in _NARROW else x, arguments)
    )
    if dtype not in _NARROW:
        return results
    return tree_map_only(Tensor, lambda y: y.to(dtype) if y.is_floating_point() else y, results)


def _under_autocast(op: Callable[..., Any], *arguments: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(AUTOCAST)):
        return _in_float32(op, *arguments)


def _on_device(host_call: Any, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    return _in_float32(partial(host_call.call_boxed, keys), *arguments)


def _lacks_kernel(name: str, key: str) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return hasattr(torch.ops.torchvision, name) and not has_kernel(f"torchvision::{name}", key)


def extend(_: ModuleType) -> None:
    for name in (*_FORWARD, *(f"_{name}_backward" for name in _DIFFERENTIABLE)):
        if _lacks_kernel(name, "PrivateUse1"):
            host_call = torch.library.get_kernel(f"torchvision::{name}", "PrivateUse1")
            _library.impl(name, partial(_on_device, host_call), "PrivateUse1", with_keyset=True)
        if name in _FORWARD and _lacks_kernel(name, "AutocastPrivateUse1"):
            op = getattr(torch.ops.torchvision, name).default
            _library.impl(name, partial(_under_autocast, op), "AutocastPrivateUse1")
