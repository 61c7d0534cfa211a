"""`torch.cond` and its kin have a list of the autocast keys that they let through."""

import torch
from torch import _ops

AUTOCAST: torch._C.DispatchKey = vars(torch._C.DispatchKey)["AutocastPrivateUse1"]


def pass_through_autocast() -> None:
    _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(AUTOCAST)
    for op in _ops._higher_order_ops.values():
        if AUTOCAST not in op.py_kernels:
            op.fallthrough(AUTOCAST)
