"""The fused ops of a layer. Each is one native program, or under torch.func its formula."""

import torch
from torch import Tensor

from torch_npu._ops.library import operator
from torch_npu._ops.programs import is_transformed, ops


@operator("(Tensor input, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)")
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalises the last axes, as many as `gamma` has. Also gives the reciprocal of their RMS."""
    if is_transformed():
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        scale = (wide.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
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
    if is_transformed():
        total = x1 + x2
        return *npu_rms_norm(total, gamma, epsilon), total
    y, rstd, total = ops.rms_norm(x1, x2, gamma, epsilon)
    return y, rstd, total


@operator("(Tensor input, int dim=-1) -> Tensor")
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """`silu` of the first half along `dim`, times the second half."""
    if is_transformed():
        gate, value = torch.unbind(input.unflatten(dim, (2, -1)), dim % input.dim())
        return torch.nn.functional.silu(gate) * value
    gated: Tensor = ops.swiglu(input, dim)
    return gated


@operator("(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor")
def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    """`input * r1 + turned * r2`, where each pair (x, y) of the last axis turns to (-y, x)."""
    if rotary_mode not in ("half", "interleave"):
        raise NotImplementedError(f"Cairn has rotary_mode half and interleave, not {rotary_mode}")
    if is_transformed():
        axis = -1 if rotary_mode == "interleave" else -2
        x, y = input.unflatten(-1, (-1, 2) if axis == -1 else (2, -1)).unbind(axis)
        return (input * r1 + torch.stack([-y, x], axis).flatten(-2) * r2).to(input.dtype)
    rotated: Tensor = ops.rotary(input, r1, r2, rotary_mode == "interleave", False)
    return rotated
