"""The ops that reach the quantised kernels: products and embedding look-ups."""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_cairn._quantization.weight import (
    FUNCTIONS,
    KERNEL_DTYPES,
    OPERATORS,
    QuantizedWeight,
    handles,
)

aten = torch.ops.aten
_quantized_linear = torch.ops.cairn.quantized_linear.default


def _is_packed(weight: object, axes: int, transposed: bool) -> TypeGuard[QuantizedWeight]:
    return (
        isinstance(weight, QuantizedWeight)
        and weight.transposed == transposed
        and weight.packed.dim() == axes
    )


def _fits(x: Tensor, weight: QuantizedWeight) -> bool:
    """Where it does not, PyTorch's own op gives the result or the error."""
    if isinstance(x, QuantizedWeight) or x.is_nested or x.layout != torch.strided:
        return False
    return x.dtype in KERNEL_DTYPES and x.ndim > 0 and x.size(-1) == weight.columns


def _product(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Any:
    if not _fits(x, weight) or (bias is not None and bias.shape != (weight.rows,)):
        return NotImplemented
    if bias is not None and bias.dtype != x.dtype:
        bias = bias.to(x.dtype)
    return _quantized_linear(x, weight.packed, weight.format, weight.rows, bias)


def _grouped_product(x: Tensor, weight: QuantizedWeight, ends: Tensor) -> Tensor:
    result: Tensor = _quantized_linear(x, weight.packed, weight.format, weight.rows, None, ends)
    return result


@handles(FUNCTIONS, F.linear)
@handles(OPERATORS, aten.linear.default)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
    if options or not _is_packed(weight, 2, transposed=False):
        return NotImplemented
    return _product(input, weight, bias)


@handles(FUNCTIONS, torch.matmul, Tensor.matmul, Tensor.__matmul__)
@handles(OPERATORS, aten.mm.default)
def _matmul(input: Tensor, other: Tensor, **options: Any) -> Any:
    if options or not _is_packed(other, 2, transposed=True):
        return NotImplemented
    return _product(input, other)


@handles(FUNCTIONS, torch.addmm)
@handles(OPERATORS, aten.addmm.default)
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *more: Any, **options: Any) -> Any:
    if more or options or not _is_packed(mat2, 2, transposed=True) or mat1.dim() != 2:
        return NotImplemented
    return _product(mat1, mat2, input)


@handles(FUNCTIONS, F.multi_head_attention_forward)
def _attention(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Any:
    """Its own products are seen only below autograd, where strided inputs would make them `bmm`."""
    dense_query = query.contiguous()
    dense_key = dense_query if key is query else key.contiguous()
    dense_value = dense_key if value is key else value.contiguous()
    return F.multi_head_attention_forward(dense_query, dense_key, dense_value, *more, **options)


@handles(FUNCTIONS, torch.bmm)
def _bmm(input: Tensor, mat2: Tensor, *more: Any, **options: Any) -> Any:
    """Experts that all take as many tokens."""
    if more or options or not _is_packed(mat2, 3, transposed=True) or not _fits(input, mat2):
        return NotImplemented
    if input.dim() != 3 or input.shape[0] != mat2.shape[0]:
        return NotImplemented
    experts, tokens = input.shape[:2]
    ends = torch.arange(1, experts + 1, device=input.device) * tokens
    return _grouped_product(input.flatten(0, 1), mat2, ends).unflatten(0, (experts, tokens))


@handles(FUNCTIONS, torch._grouped_mm)
def grouped_mm(
    input: Tensor, mat2: Tensor, offs: Tensor | None = None, *more: Any, **options: Any
) -> Any:
    if offs is None or any(own is not None for own in (*more, *options.values())):
        return NotImplemented
    if not _is_packed(mat2, 3, transposed=True) or not _fits(input, mat2) or input.dim() != 2:
        return NotImplemented
    return _grouped_product(input, mat2, offs)


@handles(OPERATORS, aten.embedding.default)
def _look_up(weight: Tensor, indices: Tensor, *for_gradient: Any) -> Any:
    if not _is_packed(weight, 2, transposed=False):
        return NotImplemented
    return weight.look_up(indices)


@handles(FUNCTIONS, F.embedding)
def _embedding(input: Tensor, weight: Tensor, max_norm: float | None = None, **_: Any) -> Any:
    return _look_up(weight, input) if max_norm is None else NotImplemented


@handles(OPERATORS, aten.index_select.default)
def _index_select(weight: Tensor, dim: int, index: Tensor) -> Any:
    return _look_up(weight, index) if dim in (0, -2) and index.dim() == 1 else NotImplemented


@handles(OPERATORS, aten.index.Tensor)
def _index(weight: Tensor, indices: list[Tensor | None]) -> Any:
    """`weight[ids]` reads only the rows, or the experts, that it picks."""
    ids = indices[0]
    if not isinstance(weight, QuantizedWeight) or len(indices) != 1 or ids is None:
        return NotImplemented
    if ids.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if weight.packed.dim() == 3:
        return weight.but(packed=weight.packed[ids]) if ids.dim() == 1 else NotImplemented
    ids = ids.to(weight.device)
    return _look_up(weight, torch.where(ids < 0, ids + weight.rows, ids))
