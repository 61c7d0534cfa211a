"""How far apart two tensors, arrays or numbers are. All the arithmetic is on the CPU."""

from typing import Any

import torch


def is_array(value: object) -> bool:
    """A tensor, or NumPy's array or scalar of numbers."""
    kind = getattr(getattr(value, "dtype", None), "kind", "O")
    return isinstance(value, torch.Tensor) or (hasattr(value, "__array__") and kind in "biufc")


def on_cpu(value: Any) -> torch.Tensor:
    """Dense, and with all the digits of a Python number."""
    if not isinstance(value, torch.Tensor):
        if is_array(value):
            return torch.from_numpy(value.__array__().copy())  # it may have negative strides
        dtype = {float: torch.float64, complex: torch.complex128}.get(type(value))
        return torch.tensor(value, dtype=dtype, device="cpu")
    tensor = value.detach().cpu()
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def errors(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Absolute differences. Equal infinities and two NaNs agree, and one NaN is infinitely far."""
    first, second = widened(x), widened(y)
    gaps = (first - second).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    if x.dtype == y.dtype == torch.int64:
        return gaps.maximum((x != y).double())  # float64 cannot tell large neighbours apart
    return gaps.masked_fill((first == second) | (first.isnan() & second.isnan()), 0)


def why_not_close(x: torch.Tensor, y: torch.Tensor, limit: float) -> str | None:
    """A card's rule, for tensors of one shape and dtype.

    The share of elements that exceed the limit may be `limit` too, either by their absolute or by
    their relative errors. No bfloat16 element may, and bools and NaNs must agree everywhere.
    """
    gaps, first, second = errors(x, y), widened(x), widened(y)
    if x.dtype == torch.bool:
        wrong, allowed = int(gaps.count_nonzero()), 0.0
    elif x.dtype == torch.bfloat16:
        wrong, allowed = int((gaps > limit + limit * second.abs().nan_to_num(0, 0)).sum()), 0.0
    elif not first.isnan().equal(second.isnan()):
        return "NaNs are in different places"
    else:
        scale = torch.maximum(first.abs(), second.abs()).nan_to_num(1, 1)
        scale += 6e-8 if x.dtype == torch.float16 else 1e-9
        wrong = int(min((gaps > limit).sum(), (gaps > limit * scale).sum()))
        allowed = x.numel() * limit
    if wrong <= allowed:
        return None
    return f"{wrong} of {x.numel()} elements differ, by up to {gaps.max().item():g}"
