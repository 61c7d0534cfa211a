"""Normalisation over the last axes."""

from torch import Tensor

from torch_npu._ops.checks import check_floats, check_shape
from torch_npu._ops.library import operator
from torch_npu._ops.programs import needs_formula, ops, widened


def _normalised_axes(name: str, x: Tensor, gamma: Tensor) -> list[int]:
    check_floats(name, x, gamma)
    check_shape(name, "gamma", gamma, x.shape[-max(gamma.dim(), 1) :])
    return list(range(-gamma.dim(), 0))


@operator("(Tensor input, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)")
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
    if x1.dtype != x2.dtype:
        raise RuntimeError(f"x1 and x2 should have one dtype, not {x1.dtype} and {x2.dtype}")
    if needs_formula(x1, x2, gamma):
        check_shape("npu_add_rms_norm", "x2", x2, x1.shape)
        total = x1 + x2
        return *npu_rms_norm(total, gamma, epsilon), total
    y, rstd, total = ops.rms_norm(x1, x2, gamma, epsilon)
    return y, rstd, total
