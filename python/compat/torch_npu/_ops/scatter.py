"""Writes of rows that skip padding, with no wait for the stream and no pass over the table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.checks import check_indices, check_one_device, check_shape
from torch_npu._ops.library import operator

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WITHOUT_KERNELS = (torch.uint16, torch.uint32, torch.uint64)


def movable(tensor: Tensor) -> Tensor:
    """The tensor, or its bits as integers if no native kernel moves its dtype."""
    size = tensor.element_size()
    if tensor.dtype in _WITHOUT_KERNELS or (size == 1 and tensor.is_floating_point()):
        return tensor.view(_INTEGERS[size])
    return tensor


class RowWriter:
    """Writes row `i` at `places[i]`, unless one of those coordinates is negative.

    No shape may depend on the places, so a padded row becomes a repeat of the last real one. If
    all are padding, they write the table's first row back.
    """

    def __init__(self, places: Tensor) -> None:
        is_real = places.amin(1) >= 0
        order = torch.arange(places.size(0), device=places.device)
        last = (order * is_real).amax() if places.size(0) else 0
        self._sources = torch.where(is_real, order, last)
        self._has_real = is_real.any()
        self.places = places.index_select(0, self._sources) * self._has_real

    def write(self, table: Tensor, index: Sequence[Tensor | slice], rows: Tensor) -> None:
        """`index` holds functions of `self.places` that are 0 where it is, and whole slices."""
        if rows.numel() == 0:
            return
        table, rows = movable(table), movable(rows.detach())
        first = table[tuple(own if isinstance(own, slice) else 0 for own in index)]
        table[tuple(index)] = torch.where(
            self._has_real, rows.index_select(0, self._sources), first
        )


def check_same_dtype(name: str, table: Tensor, rows: Tensor) -> None:
    if table.dtype != rows.dtype:
        raise RuntimeError(f"{name}: cannot move rows between {rows.dtype} and {table.dtype}")


@operator("(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)")
def npu_scatter_nd_update_(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """`self[*indices[i]] = updates[i]` for each `i`: the last axis holds coordinates."""
    name = "npu_scatter_nd_update"
    check_one_device(name, self, indices, updates)
    check_indices(name, "indices", indices)
    check_same_dtype(name, self, updates)
    if indices.dim() == 0 or not 0 < indices.size(-1) <= self.dim():
        raise RuntimeError(
            f"{name}: the last axis of indices {list(indices.shape)} should hold "
            f"from 1 to {self.dim()} coordinates"
        )
    row = self.shape[indices.size(-1) :]
    check_shape(name, "updates", updates, [*indices.shape[:-1], *row])
    writer = RowWriter(indices.reshape(-1, indices.size(-1)))
    writer.write(self, writer.places.unbind(1), updates.reshape(writer.places.size(0), *row))
    return self


@operator("(Tensor self, Tensor indices, Tensor updates) -> Tensor")
def npu_scatter_nd_update(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """`npu_scatter_nd_update_` on a copy."""
    return npu_scatter_nd_update_(self.detach().clone(), indices, updates)
