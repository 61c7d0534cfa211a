"""Puts one of a model's tensors on a device.

Cairn reads a tensor whose rows and columns are only moved, and under a RAM budget leaves it in the
file. Any other goes through the gguf package and the host.
"""

import math
import os
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from torch_cairn import _C
from torch_cairn._quantization.formats import Format, packed_shape
from torch_cairn._quantization.gguf.conversions import SHAPE_ERRORS, Conversion, arrangement
from torch_cairn._quantization.gguf.file import Array, Stored, damaged
from torch_cairn._quantization.weight import KERNEL_DTYPES, QuantizedWeight

_CHUNK = 32  # the fewest columns that can share a scale
_BAND = 1 << 19  # values: few enough to stay in cache, and enough to hide Python's cost

# The types that stay packed, by GGML's names.
FORMATS = {
    kind.name: Format(*numbers)
    for kind in gguf.GGMLQuantizationType
    if (numbers := _C.gguf_format(kind))
}


def _group_after(columns: Array, group: int) -> int:
    """The most columns that still share a scale once they have been moved."""
    runs = np.flatnonzero(np.diff(columns) != 1) + 1
    return math.gcd(group, *runs.tolist(), *columns[runs].tolist(), int(columns[0]))


class PendingTensor:
    """A tensor that has not been read. transformers' loader takes `[...]` of it, as of a tensor in
    safetensors, and then calls `to` with its place in the device map."""

    def __init__(
        self, conversion: Conversion, transposed: bool | None, must_be_finite: bool
    ) -> None:
        """`transposed` is how the model holds a packed weight here, or None if it holds none."""
        self.conversion, self.source = conversion, conversion.sources[0]
        self.columns, self.must_be_finite = self.source.shape[-1], must_be_finite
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
        packing, found = FORMATS.get(self.source.type.name), self.arrangement
        if packing is None or found is None or found.transposed != transposed:
            return None
        if len(found.shape) > 2 or len({own.type for own in self.conversion.sources}) > 1:
            return None
        if found.columns is None:
            return packing
        group = _group_after(found.columns, packing.group)
        return packing._replace(group=group) if group >= _CHUNK else None

    def _fill(self, out: Tensor, group: int | None = None) -> Tensor:
        found = self.arrangement
        _C.load_gguf(
            out,
            os.fsencode(self.source.path),
            [(own.name, own.type, own.start, own.rows) for own in self.conversion.sources],
            (math.prod(found.shape[:-1]), found.shape[-1], self.columns),
            found.runs.tolist(),
            None if found.columns is None else found.columns.tolist(),
            self.must_be_finite,
            group,
        )
        return out

    def _packed(self, packing: Format, device: torch.device, dtype: torch.dtype) -> Tensor:
        (*experts, rows), transposed = self.arrangement.shape, self.arrangement.transposed
        size = *experts, *packed_shape(packing, rows, self.columns)
        packed = self._fill(torch.empty(size, dtype=torch.uint8, device=device), packing.group)
        weight = QuantizedWeight(packed, packing, rows, self.columns, dtype, transposed)
        return weight.as_parameter()

    def _read(self, source: Stored, rows: Array) -> Array:
        try:
            with np.errstate(invalid="ignore"):
                values: Array = gguf.dequantize(source.read(rows), source.type)
        except NotImplementedError:
            raise ValueError(
                f"{source.path}: the tensor {source.name} has the type {source.type.name}, which "
                "the gguf package cannot read. Use a file of another type"
            ) from None
        if self.must_be_finite and not np.isfinite(values).all():
            raise damaged(source.path, f"the tensor {source.name} holds NaN or infinity")
        return values

    def _fill_from_host(self, out: Tensor) -> None:
        """A band of rows at a time."""
        numbers, columns = self.arrangement.row_numbers(), self.arrangement.columns
        step = max(_BAND // self.columns, 1)
        for start in range(0, len(numbers), step):
            rows = numbers[start : start + step]
            band = np.empty((len(rows), self.columns), np.float32)
            for own in self.conversion.sources:
                if (is_own := (rows >= 0) & (rows < own.rows)).any():
                    band[is_own] = self._read(own, rows[is_own])
                rows = rows - own.rows
            values = torch.from_numpy(band if columns is None else band[:, columns])
            out.view(-1, self.columns)[start : start + step].copy_(values)

    def _widened(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        out = torch.empty(*self.arrangement.shape, self.columns, dtype=dtype, device=device)
        is_known = all(_C.gguf_can_widen(own.type) for own in self.conversion.sources)
        if is_known and device.type == "npu" and dtype in (*KERNEL_DTYPES, torch.float64):
            self._fill(out)
        else:
            self._fill_from_host(out)
        return out.mT if self.arrangement.transposed else out

    def _converted(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        sources = self.conversion.sources
        arrays = [self._read(own, np.arange(own.rows)).reshape(own.shape) for own in sources]
        values = self._checked(self.conversion.run, arrays)
        return torch.from_numpy(np.ascontiguousarray(values)).to(device, dtype)

    def element_size(self) -> float:
        """In bytes, in the file."""
        return self.source.row_bytes / self.columns

    def __getitem__(self, everything: object) -> "PendingTensor":
        return self

    def to(self, device: Any, dtype: torch.dtype) -> Tensor:
        device = torch.device(device)
        if self.arrangement is None:
            return self._converted(device, dtype)
        if self.format is None or device.type != "npu":
            return self._widened(device, dtype)
        with torch.inference_mode(False):  # or the weight could not take part in training
            return self._packed(self.format, device, dtype)
