"""Activations, and gated linear units."""

from torch import Tensor
from torch.nn import functional

from torch_npu._ops.checks import check_even, check_floats
from torch_npu._ops.library import operator
from torch_npu._ops.programs import needs_formula, ops, widened


def _halves(name: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    check_floats(name, x)
    check_even(name, x, dim)
    left, right = x.unflatten(dim, (2, x.size(dim) // 2)).unbind(dim % x.dim())
    return widened(left), widened(right)


@operator("(Tensor input, int dim=-1) -> Tensor")
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """`silu` of the first half along `dim`, times the second half."""
    if needs_formula(input):
        gate, value = _halves("npu_swiglu", input, dim)
        return (functional.silu(gate) * value).to(input.dtype)
    gated: Tensor = ops.swiglu(input, dim)
    return gated


@operator(
    "(Tensor input, int dim=-1, int approximate=1, bool activate_left=False) -> (Tensor, Tensor)"
)
def npu_geglu(
    input: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[Tensor, Tensor]:
    """One half along `dim` times `gelu` of the other, and then that `gelu`."""
    if approximate not in (0, 1):
        raise RuntimeError(f"npu_geglu: approximate is 0 (erf) or 1 (tanh), not {approximate}")
    left, right = _halves("npu_geglu", input, dim)
    gate, value = (left, right) if activate_left else (right, left)
    gelu = functional.gelu(gate, approximate="tanh" if approximate else "none")
    return (gelu * value).to(input.dtype), gelu.detach().to(input.dtype)
