"""LU factorisation without pivoting, and the choice of an SVD driver.

Each kernel's first argument is the host call, which serves whatever the CPU's kernel takes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., Any]

_SVD_DRIVERS = (None, "gesvd", "gesvdj", "gesvda")


def _eliminate(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The packed factors, the pivots, and the place of each matrix's first zero pivot, from 1."""
    if not (matrices.is_floating_point() or matrices.is_complex()):
        raise NotImplementedError(f"LU factorisation does not take {matrices.dtype}")
    factors, count = matrices.clone(), min(matrices.shape[-2:])
    for k in range(count):
        pivot, column = factors[..., k, k, None, None], factors[..., k + 1 :, k, None]
        column.div_(pivot.masked_fill(pivot == 0, 1))
        factors[..., k + 1 :, k + 1 :].sub_(column * factors[..., k, None, k + 1 :])
    places = torch.arange(1, count + 1, dtype=torch.int32, device=matrices.device)
    is_zero = factors.diagonal(dim1=-2, dim2=-1) == 0
    first_zero = (places * (is_zero & (is_zero.cumsum(-1) == 1))).sum(-1, dtype=torch.int32)
    return factors, places.expand(is_zero.shape), first_zero


def _store(outs: dict[str, Tensor], results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    pairs = zip(outs.values(), results, strict=True)
    return tuple(out.resize_(result.shape).copy_(result) for out, result in pairs)


def _lu_factor(
    host_call: Kernel, x: Tensor, pivot: bool = True, check_errors: bool = False, **outs: Tensor
) -> Any:
    if pivot:
        return host_call(x, check_errors=check_errors, **outs)
    results = _store(outs, _eliminate(x))
    if check_errors:
        name = "torch.linalg.lu_factor_ex"
        torch.ops.aten._linalg_check_errors(results[2], name, is_matrix=x.dim() == 2)
    return results


def _lu(host_call: Kernel, x: Tensor, pivot: bool = True, **outs: Tensor) -> Any:
    if pivot:
        return host_call(x, **outs)
    factors, pivots, _ = _eliminate(x)
    return _store(outs, torch.lu_unpack(factors, pivots.contiguous(), unpack_pivots=False))


def _svd(host_call: Kernel, *arguments: Any, driver: str | None = None, **outs: Tensor) -> Any:
    if driver not in _SVD_DRIVERS:
        raise RuntimeError(f"torch.linalg.svd: unknown svd driver {driver}")
    return host_call(*arguments, **outs)


BEFORE_HOST_CALL: dict[str, Kernel] = {
    "linalg_lu_factor_ex.out": _lu_factor,
    "linalg_lu.out": _lu,
    "_linalg_svd.U": _svd,
}
