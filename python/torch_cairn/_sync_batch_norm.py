"""The ops of nn.SyncBatchNorm, which have no CPU kernel to be host calls of."""

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("aten", "IMPL", "PrivateUse1")


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def _scale(invstd: Tensor, weight: Tensor | None, x: Tensor) -> Tensor:
    return _by_channel(invstd if weight is None else invstd * weight, x)


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _other_axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each argument with a plural name has a row for each rank."""
    total = counts.to(means.dtype).sum()
    shares = (counts / total)[:, None]
    mean = (means * shares).sum(0)
    spreads = invstds.pow(-2) - eps + (means - mean).square()
    variance = (spreads * shares).where(shares > 0, 0).sum(0)
    for running, new in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + new * momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats(x: Tensor, means: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *others, count = rest
    others.append(means.new_full(means.shape[:1], count))
    return batch_norm_gather_stats_with_counts(x, means, *others)


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    y = (x - _by_channel(mean, x)) * _scale(invstd, weight, x)
    return (y if bias is None else y + _by_channel(bias, x)).to(x.dtype)


def _batch_norm_elemt_out(*arguments: Any, out: Tensor) -> Tensor:
    result = batch_norm_elemt(*arguments)
    return out.resize_(result.shape).copy_(result)


def batch_norm_backward_reduce(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = _wide(grad).sum(_other_axes(x))
    along = (grad * (x - _by_channel(mean, x))).sum(_other_axes(x))
    dtype = (mean if weight is None else weight).dtype
    return total, along, (along * invstd).to(dtype), total.to(dtype, copy=True)


def batch_norm_backward_elemt(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    along: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    slope = _by_channel(along * invstd.square() / count, x)
    rest = grad - _by_channel(total / count, x) - (x - _by_channel(mean, x)) * slope
    return (rest * _scale(invstd, weight, x)).to(x.dtype)


def register() -> None:
    for name, kernel in globals().items():
        if name.startswith("batch_norm_"):
            _library.impl(name, kernel)
    _library.impl("batch_norm_elemt.out", _batch_norm_elemt_out)
