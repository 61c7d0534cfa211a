"""Reads one of a model's tensors from a file. A band of rows at a time goes to the device."""

import math
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from torch_cairn._quantization.formats import PANEL, Format
from torch_cairn._quantization.gguf.blocks import BLOCK_TYPES, Array
from torch_cairn._quantization.gguf.conversions import SHAPE_ERRORS, Conversion, arrangement
from torch_cairn._quantization.gguf.file import Stored, damaged
from torch_cairn._quantization.weight import QuantizedWeight

_CHUNK = 32  # the fewest columns that can share a scale
_BAND = 1 << 19  # values: few enough to stay in cache, and enough to hide Python's cost


def _bands(rows: int, columns: int) -> Iterator[slice]:
    step = max(_BAND // columns // PANEL, 1) * PANEL
    return (slice(first, first + step) for first in range(0, rows, step))


def _widen(source: Stored, data: Array) -> Array:
    try:
        with np.errstate(invalid="ignore"):
            values: Array = gguf.dequantize(data, source.type)
    except NotImplementedError:
        raise ValueError(
            f"{source.path}: the tensor {source.name} has the type {source.type.name}, which the "
            "gguf package cannot read. Use a file of another type"
        ) from None
    if not np.isfinite(values).all():
        raise damaged(source.path, f"the tensor {source.name} holds NaN or infinity")
    return values


def _group_after(columns: Array, group: int) -> int:
    """The most columns that still share a scale once they have been moved."""
    runs = np.flatnonzero(np.diff(columns) != 1) + 1
    return math.gcd(group, *runs.tolist(), *columns[runs].tolist(), int(columns[0]))


def _move_columns(
    fields: list[Array | None], columns: Array, packing: Format
) -> list[Array | None]:
    steps = 1, packing.group, packing.group, packing.subgroup, packing.subgroup
    return [
        None if own is None else own.take(columns[::step] * own.shape[1] // len(columns), 1)
        for own, step in zip(fields, steps, strict=True)
    ]


class PendingTensor:
    """A tensor that has not been read. transformers' loader takes `[...]` of it, as of a tensor in
    safetensors, and then calls `to` with its place in the device map."""

    def __init__(self, conversion: Conversion, transposed: bool | None) -> None:
        """`transposed` is how the model holds a packed weight here, or None if it holds none."""
        self.conversion, self.source = conversion, conversion.sources[0]
        self.columns = self.source.shape[-1]
        self.arrangement = self._checked(arrangement, conversion)
        self.format = self._format(transposed)

    def _checked(self, function: Any, argument: Any) -> Any:
        try:
            return function(argument)
        except SHAPE_ERRORS as error:
            name, shape = self.source.name, self.source.shape
            cause = f"the tensor {name} has the shape {shape}, which does not fit the model"
            raise damaged(self.source.path, cause) from error

    def _format(self, transposed: bool | None) -> Format | None:
        kind, found = BLOCK_TYPES.get(self.source.type.name), self.arrangement
        if kind is None or found is None or found.transposed != transposed or found.rows.ndim > 2:
            return None
        packing = Format(*kind.format)
        if found.columns is None:
            return packing
        group = _group_after(found.columns, packing.group)
        return packing._replace(group=group) if group >= _CHUNK else None

    def _read(self, rows: Array) -> Array:
        if len(self.conversion.sources) == 1:
            return self.source.read(rows)
        data, first = np.empty((len(rows), self.source.row_bytes), np.uint8), 0
        for own in self.conversion.sources:
            if (is_own := (rows >= first) & (rows < first + own.rows)).any():
                data[is_own] = own.read(rows[is_own] - first)
            first += own.rows
        return data

    def _pack(self, rows: Array, packing: Format, device: torch.device) -> Tensor:
        size = gguf.GGML_QUANT_SIZES[self.source.type][1]
        blocks = self._read(rows).reshape(len(rows), -1, size)
        decoded = BLOCK_TYPES[self.source.type.name].decode(blocks)
        fields = [None if own is None else own.reshape(len(rows), -1) for own in decoded]
        if not all(own is None or np.isfinite(own).all() for own in fields[1:3]):
            names = " or ".join(own.name for own in self.conversion.sources)
            raise damaged(self.source.path, f"a scale of the tensor {names} is NaN or infinite")
        columns = self.arrangement.columns
        arrays = fields if columns is None else _move_columns(fields, columns, packing)
        # On the device, since CPU tensors of this size fragment the heap, which then keeps growing.
        tensors = [None if own is None else torch.from_numpy(own).to(device) for own in arrays]
        packed: Tensor = torch.ops.cairn.pack(*tensors, packing)
        return packed

    def _packed(self, packing: Format, device: torch.device, dtype: torch.dtype) -> Tensor:
        *experts, rows = self.arrangement.rows.shape
        size = torch.ops.cairn.packed_size(packing, rows, self.columns)
        packed = torch.empty(*experts, *size, dtype=torch.uint8, device=device)
        for matrix, numbers in zip(
            packed.view(-1, *size), self.arrangement.rows.reshape(-1, rows), strict=True
        ):
            for band in _bands(rows, self.columns):
                panels = matrix[band.start // PANEL : band.stop // PANEL]
                panels.copy_(self._pack(numbers[band], packing, device))
        transposed = self.arrangement.transposed
        return QuantizedWeight(
            packed, packing, rows, self.columns, dtype, transposed
        ).as_parameter()

    def _widened(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        found = self.arrangement
        if found is None or found.columns is not None or found.transposed:
            arrays = [
                _widen(own, own.read(np.arange(own.rows))).reshape(own.shape)
                for own in self.conversion.sources
            ]
            values = self._checked(self.conversion.run, arrays)
            return torch.from_numpy(np.ascontiguousarray(values)).to(device, dtype)
        rows = found.rows.flatten()
        dense = torch.empty(len(rows), self.columns, dtype=dtype, device=device)
        for band in _bands(len(rows), self.columns):
            dense[band].copy_(torch.from_numpy(_widen(self.source, self._read(rows[band]))))
        return dense.view(*found.rows.shape, self.columns)

    def element_size(self) -> float:
        """In bytes, in the file."""
        return self.source.row_bytes / self.columns

    def __getitem__(self, everything: object) -> "PendingTensor":
        return self

    def to(self, device: Any, dtype: torch.dtype) -> Tensor:
        device = torch.device(device)
        if self.format is None or device.type != "npu":
            return self._widened(device, dtype)
        with torch.inference_mode(False):  # or the weight could not take part in training
            return self._packed(self.format, device, dtype)
