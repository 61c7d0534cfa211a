"""The fused ops of a transformer layer. Each is one native program."""

from torch import Tensor

from torch_npu._programs import ops


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalises the last axes, as many as `gamma` has. Also gives the reciprocal of their RMS."""
    y, rstd, _ = ops.rms_norm(input, None, gamma, epsilon)
    return y, rstd


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_rms_norm` of `x1 + x2`, and then that sum."""
    if x1.dtype != x2.dtype:
        raise RuntimeError(f"x1 and x2 should have one dtype, not {x1.dtype} and {x2.dtype}")
    y, rstd, total = ops.rms_norm(x1, x2, gamma, epsilon)
    return y, rstd, total


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """`silu` of the first half along `dim`, times the second half."""
    gated: Tensor = ops.swiglu(input, dim)
    return gated


def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    """`input * r1 + turned * r2`, where each pair (x, y) of the last axis turns to (-y, x)."""
    if rotary_mode not in ("half", "interleave"):
        raise NotImplementedError(f"Cairn has rotary_mode half and interleave, not {rotary_mode}")
    rotated: Tensor = ops.rotary(input, r1, r2, rotary_mode == "interleave", False)
    return rotated
