"""`torch.cond` and its kin have a list of the autocast keys that they let through."""

import torch
from torch import _ops


def pass_through_autocast() -> None:
    key = torch._C.DispatchKey.AutocastPrivateUse1
    _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for op in _ops._higher_order_ops.values():
        if key not in op.py_kernels:
            op.fallthrough(key)
