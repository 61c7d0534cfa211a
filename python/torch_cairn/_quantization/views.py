"""The ops that leave a weight packed: moves, copies, and views of whole panels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_cairn._quantization.formats import PANEL
from torch_cairn._quantization.weight import OPERATORS, QuantizedWeight, handles

aten = torch.ops.aten


def _is_row_axis(weight: QuantizedWeight, dim: int) -> bool:
    return dim % weight.dim() == weight.dim() - (1 if weight.transposed else 2)


def _is_stack_axis(weight: QuantizedWeight, dim: int) -> bool:
    return weight.dim() == 3 and dim in (0, -3)


@handles(OPERATORS, aten.detach.default, aten.alias.default)
def _alias(weight: QuantizedWeight) -> Tensor:
    return weight.but()


@handles(OPERATORS, aten.clone.default)
def _clone(weight: QuantizedWeight, memory_format: torch.memory_format | None = None) -> Any:
    if memory_format == torch.contiguous_format and weight.transposed:
        return NotImplemented
    return weight.but(packed=weight.packed.clone())


@handles(OPERATORS, aten._to_copy.default)
def _to_copy(
    weight: QuantizedWeight,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    **options: Any,
) -> Any:
    """A cast changes only the dtype that the weight presents, and shares its bytes."""
    dtype = dtype or weight.dtype
    if not dtype.is_floating_point or dtype.itemsize < 2:
        return NotImplemented
    if memory_format == torch.contiguous_format and weight.transposed:
        return NotImplemented
    packed = weight.packed.to(device or weight.device, copy=dtype == weight.dtype)
    return weight.but(packed=packed, dtype=dtype)


@handles(OPERATORS, aten.copy_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """The bytes stay where they are, for the graphs that hold them."""
    if not isinstance(target, QuantizedWeight):
        return NotImplemented
    if isinstance(source, QuantizedWeight) and _are_alike([target, source]):
        target.packed.copy_(source.packed)
        torch.autograd.graph.increment_version(target.packed)  # no op does, below autograd
        return target
    # DistributedDataParallel starts by copying each parameter from the first rank.
    changes_nothing = torch.equal(target.dequantize(), source.to(target.device, target.dtype))
    return target if changes_nothing else NotImplemented


@handles(OPERATORS, aten.empty_like.default)
def _empty_like(weight: QuantizedWeight, device: torch.device | None = None, **options: Any) -> Any:
    """`Module.to_empty` makes room for a checkpoint."""
    if not weight.is_meta or device is None or options.get("dtype") not in (None, weight.dtype):
        return NotImplemented
    return weight.but(packed=torch.empty_like(weight.packed, device=device))


@handles(OPERATORS, aten.equal.default)
def _equal(one: QuantizedWeight, other: QuantizedWeight) -> Any:
    is_same = _are_alike([one, other]) and torch.equal(one.packed, other.packed)
    return is_same or NotImplemented  # other bytes may hold the same values


@handles(OPERATORS, aten.transpose.int)
def _transpose(weight: QuantizedWeight, dim0: int, dim1: int) -> Any:
    axes = weight.dim()
    if {dim if dim < 0 else dim - axes for dim in (dim0, dim1)} != {-2, -1}:
        return NotImplemented
    return weight.but(transposed=not weight.transposed)


@handles(OPERATORS, aten.t.default)
def _t(weight: QuantizedWeight) -> Any:
    return _transpose(weight, 0, 1)


@handles(OPERATORS, aten.permute.default)
def _permute(weight: QuantizedWeight, dims: Sequence[int]) -> Any:
    is_transpose = list(dims) == ([1, 0] if weight.dim() == 2 else [0, 2, 1])
    return _transpose(weight, -2, -1) if is_transpose else NotImplemented


@handles(OPERATORS, aten.select.int)
def _select(weight: QuantizedWeight, dim: int, index: int) -> Any:
    if _is_stack_axis(weight, dim):
        return weight.but(packed=weight.packed[index])
    if weight.dim() == 2 and _is_row_axis(weight, dim) and -weight.rows <= index < weight.rows:
        return weight.look_up(torch.full((), index % weight.rows, device=weight.device))
    return NotImplemented


@handles(OPERATORS, aten.slice.Tensor)
def _slice(
    weight: QuantizedWeight,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    if weight.dim() != 2 or not _is_row_axis(weight, dim) or step != 1:
        return NotImplemented
    if isinstance(start, torch.SymInt) or isinstance(end, torch.SymInt):
        return NotImplemented
    start, end, _ = slice(start, end).indices(weight.rows)
    if end <= start:
        return NotImplemented
    if start % PANEL == 0:
        panels = weight.packed[start // PANEL : -(-end // PANEL)]
        return weight.but(packed=panels, rows=end - start)
    values = weight.look_up(torch.arange(start, end, device=weight.device))
    return values.mT if weight.transposed else values


@handles(OPERATORS, aten.split_with_sizes.default)
def _split_with_sizes(weight: QuantizedWeight, sizes: Sequence[int], dim: int = 0) -> Any:
    if sum(sizes) != weight.rows or any(size <= 0 for size in sizes):
        return NotImplemented
    ends = [sum(sizes[: count + 1]) for count in range(len(sizes))]
    parts = [_slice(weight, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]
    return NotImplemented if parts[0] is NotImplemented else parts


@handles(OPERATORS, aten.split.Tensor)
def _split(weight: QuantizedWeight, size: int, dim: int = 0) -> Any:
    if size <= 0:
        return NotImplemented
    sizes = [min(size, weight.rows - start) for start in range(0, weight.rows, size)]
    return _split_with_sizes(weight, sizes, dim)


def _are_alike(weights: Sequence[Tensor]) -> bool:
    if not all(isinstance(own, QuantizedWeight) for own in weights):
        return False
    return len({(own.format, own.shape, own.transposed) for own in weights}) == 1  # type: ignore[attr-defined]


@handles(OPERATORS, aten.stack.default)
def _stack(weights: Sequence[QuantizedWeight], dim: int = 0) -> Any:
    if not _are_alike(weights) or weights[0].dim() != 2 or dim != 0:
        return NotImplemented
    return weights[0].but(packed=torch.stack([own.packed for own in weights]))


@handles(OPERATORS, aten.cat.default)
def _cat(weights: Sequence[QuantizedWeight], dim: int = 0) -> Any:
    first = weights[0]
    if not _are_alike(weights) or not _is_row_axis(first, dim) or first.rows % PANEL:
        return NotImplemented
    packed = torch.cat([own.packed for own in weights], dim=-2)
    return first.but(packed=packed, rows=first.rows * len(weights))
