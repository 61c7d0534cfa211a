"""Normalisation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu._ops.checks import check_floats, check_shape
from torch_npu._ops.library import operator, self_operator
from torch_npu._ops.programs import needs_formula, ops, widened


def _normalised_axes(name: str, x: Tensor, gamma: Tensor) -> list[int]:
    check_floats(name, x, gamma)
    check_shape(name, "gamma", gamma, x.shape[-max(gamma.dim(), 1) :])
    return list(range(-gamma.dim(), 0))


def _check_terms(name: str, x1: Tensor, x2: Tensor) -> None:
    if x1.dtype != x2.dtype:
        raise RuntimeError(f"x1 and x2 should have one dtype, not {x1.dtype} and {x2.dtype}")
    check_shape(name, "x2", x2, x1.shape)


@self_operator("(Tensor input, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)")
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalises the last axes, as many as `gamma` has. Also gives the reciprocal of their RMS."""
    if needs_formula(input, gamma):
        axes, wide = _normalised_axes("npu_rms_norm", input, gamma), widened(input)
        scale = (wide.square().mean(axes, keepdim=True) + epsilon).rsqrt()
        return (wide * scale * gamma).to(input.dtype), scale.detach()
    y, rstd, _ = ops.rms_norm(input, None, gamma, epsilon)
    return y, rstd


@operator("(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor, Tensor)")
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_rms_norm` of `x1 + x2`, and then that sum."""
    _check_terms("npu_add_rms_norm", x1, x2)
    if needs_formula(x1, x2, gamma):
        total = x1 + x2
        return *npu_rms_norm(total, gamma, epsilon), total
    y, rstd, total = ops.rms_norm(x1, x2, gamma, epsilon)
    return y, rstd, total


@operator("(Tensor self, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)")
def npu_gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """`npu_rms_norm` with the weight `1 + gamma`."""
    return npu_rms_norm(self, widened(gamma) + 1, epsilon)


@operator("(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)")
def npu_rms_norm_backward(
    dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `npu_rms_norm`'s input and, in float32, of its `gamma`."""
    name = "npu_rms_norm_backward"
    axes = _normalised_axes(name, self, gamma)
    check_shape(name, "dy", dy, self.shape)
    rows = self.shape[: -len(axes)]
    check_shape(name, "rstd, flattened,", rstd.flatten(), [math.prod(rows)])
    rstd, weight = widened(rstd).reshape(*rows, *[1] * len(axes)), widened(gamma)
    if not needs_formula(dy, self, gamma, rstd):
        grad_x, grad_gamma = ops.rms_norm_backward(dy, self, weight, rstd)
        return grad_x, grad_gamma
    normalised, grad = widened(self) * rstd, dy * weight
    grad_x = (grad - normalised * (grad * normalised).mean(axes, keepdim=True)) * rstd
    return grad_x.to(self.dtype), (dy * normalised).sum_to_size(gamma.shape).to(weight.dtype)


def _like(wide: Tensor, *parameters: Tensor | None) -> list[Tensor | None]:
    """PyTorch's norms take few mixtures of dtypes."""
    return [None if own is None else own.to(wide.dtype) for own in parameters]


@operator(
    "(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
    "float eps=1e-5) -> Tensor"
)
def npu_layer_norm_eval(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, in the input's dtype."""
    check_floats("npu_layer_norm_eval", input)
    shape = [normalized_shape] if isinstance(normalized_shape, int) else list(normalized_shape)
    is_mixed = any(own is not None and own.dtype != input.dtype for own in (weight, bias))
    x = widened(input) if is_mixed else input
    weight, bias = _like(x, weight, bias)
    return functional.layer_norm(x, shape, weight, bias, eps).to(input.dtype)


@operator(
    "(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, float epsilon=1e-5, "
    "bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_add_layer_norm(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float = 1e-5,
    additional_output: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The layer norm of `x1 + x2`, its mean and reciprocal deviation, and that sum.

    A card sets the sum only with `additional_output`.
    """
    _normalised_axes("npu_add_layer_norm", x1, gamma)
    _check_terms("npu_add_layer_norm", x1, x2)
    total = widened(x1) + x2
    weight, bias = _like(total, gamma, beta)
    y, mean, rstd = torch.native_layer_norm(total, gamma.shape, weight, bias, epsilon)
    rows = (*x1.shape[: -gamma.dim()], 1)
    return y.to(x1.dtype), mean.detach().view(rows), rstd.detach().view(rows), total.to(x1.dtype)


@operator(
    "(Tensor input, Tensor? weight, Tensor? bias, int group, float eps=1e-5) "
    "-> (Tensor, Tensor, Tensor)"
)
def npu_group_norm_silu(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """`silu` of a group norm, and each group's mean and reciprocal deviation."""
    check_floats("npu_group_norm_silu", input)
    if input.dim() < 2 or group <= 0 or input.size(1) % group:
        raise RuntimeError(
            f"npu_group_norm_silu: the channels of {list(input.shape)} do not make {group} groups"
        )
    x = widened(input).contiguous()
    weight, bias = _like(x, weight, bias)
    sizes = x.size(0), x.size(1), math.prod(x.shape[2:])
    y, mean, rstd = torch.native_group_norm(x, weight, bias, *sizes, group, eps)
    dtype = input.dtype
    return functional.silu(y).to(dtype), mean.detach().to(dtype), rstd.detach().to(dtype)
