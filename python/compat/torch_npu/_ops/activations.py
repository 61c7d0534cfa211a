"""Activations, and gated linear units."""

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu._ops.checks import check_even, check_floats, check_shape
from torch_npu._ops.library import operator, self_operator
from torch_npu._ops.programs import needs_formula, ops, widened


def _halves(name: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    check_floats(name, x)
    check_even(name, x, dim)
    left, right = x.unflatten(dim, (2, x.size(dim) // 2)).unbind(dim % x.dim())
    return left, right


@self_operator("(Tensor input, int dim=-1) -> Tensor")
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """`silu` of the first half along `dim`, times the second half."""
    if needs_formula(input):
        gate, value = _halves("npu_swiglu", input, dim)
        return (functional.silu(widened(gate)) * value).to(input.dtype)
    gated: Tensor = ops.swiglu(input, dim)
    return gated


@operator("(Tensor grad_output, Tensor self, int dim=-1) -> Tensor")
def npu_swiglu_backward(grad_output: Tensor, self: Tensor, dim: int = -1) -> Tensor:
    """The gradient of `npu_swiglu`'s input."""
    if not needs_formula(grad_output, self):
        grad_input: Tensor = ops.swiglu_backward(grad_output, self, dim)
        return grad_input
    gate, value = _halves("npu_swiglu_backward", self, dim)
    check_shape("npu_swiglu_backward", "grad_output", grad_output, gate.shape)
    opened = widened(gate).sigmoid()
    grad = grad_output * opened
    return torch.cat([grad * value * (1 + gate * (1 - opened)), grad * gate], dim).to(self.dtype)


@operator(
    "(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) -> (Tensor, Tensor)"
)
def npu_geglu(
    self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[Tensor, Tensor]:
    """One half along `dim` times `gelu` of the other, and then that `gelu`."""
    if approximate not in (0, 1):
        raise RuntimeError(f"npu_geglu: approximate is 0 (erf) or 1 (tanh), not {approximate}")
    left, right = _halves("npu_geglu", self, dim)
    gate, value = (left, right) if activate_left else (right, left)
    gelu = functional.gelu(widened(gate), approximate="tanh" if approximate else "none")
    return (gelu * value).to(self.dtype).contiguous(), gelu.detach().to(self.dtype).contiguous()


@operator("(Tensor input, *, str approximate='none') -> Tensor")
def npu_gelu_mul(input: Tensor, *, approximate: str = "none") -> Tensor:
    """`gelu` of the last axis's first half, times its second half."""
    gate, value = _halves("npu_gelu_mul", input, -1)
    return (
        (functional.gelu(widened(gate), approximate=approximate) * value)
        .to(input.dtype)
        .contiguous()
    )


@operator("(Tensor self, *, str approximate='none') -> Tensor")
def npu_gelu(self: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(self, approximate=approximate).contiguous()


@operator("(Tensor self) -> Tensor")
def npu_fast_gelu(self: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`."""
    check_floats("npu_fast_gelu", self)
    wide = widened(self)
    return (wide * (1.702 * wide).sigmoid()).to(self.dtype).contiguous()


@operator("(Tensor self) -> Tensor")
def npu_silu(self: Tensor) -> Tensor:
    return functional.silu(self).contiguous()
