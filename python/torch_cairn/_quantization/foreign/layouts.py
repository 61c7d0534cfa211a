"""Integer weights with a scale for each group, and the op that gives their packed copy."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_cairn import _packed_copies

CHUNK = 32  # the kernels' groups are multiples of this many columns
_SCALE_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # as a format numbers them


def to_nibbles(values: Tensor) -> Tensor:
    """Eight values in -8..7 to an int32 along the last axis, the first in the lowest bits."""
    low, high = torch.unbind(values.unflatten(-1, (-1, 2)), -1)
    return (low % 16 + high * 16).to(torch.int8).contiguous().view(torch.int32)


def _nibble_codes(words: Tensor) -> Tensor:
    """The values that `to_nibbles` was given, plus 8."""
    pairs = words.clone(memory_format=torch.contiguous_format).view(torch.uint8) ^ 0x88
    return torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)


class Layout(NamedTuple):
    """How a weight [N, K] is stored, with a scale and any offset that broadcast to [N, groups]."""

    bits: int  # 4 or 8
    group: int
    nibble_axis: int | None = None  # along which an int32 holds eight values; else they are int8
    offset_sign: int = 1  # a zero point is subtracted

    def shape(self, weight: Tensor) -> list[int]:
        return [
            size * (8 if axis == self.nibble_axis else 1) for axis, size in enumerate(weight.shape)
        ]

    def format(self, scale: Tensor, offset: Tensor | None = None) -> list[int]:
        """A scale times an offset needs float32 to stay exact."""
        is_kept = offset is None and scale.dtype in _SCALE_TYPES
        scale_type = _SCALE_TYPES.index(scale.dtype) if is_kept else 0
        return [self.bits, self.group, 0, scale_type, int(offset is not None)]

    def pack(self, weight: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
        middle, packing = 1 << self.bits - 1, self.format(scale, offset)
        if self.nibble_axis is None:
            codes = weight.view(torch.uint8) + middle  # which wraps round
        else:
            codes = _nibble_codes(weight.movedim(self.nibble_axis, 1)).movedim(1, self.nibble_axis)
        shape = codes.shape[0], -(-codes.shape[1] // self.group)
        scale = scale.to(_SCALE_TYPES[packing[3]]).expand(shape)
        if offset is not None:
            offset = (offset.float() * self.offset_sign - middle) * scale
        packed: Tensor = torch.ops.cairn.pack(codes, scale, offset, None, None, packing)
        return packed


@functools.cache
def _packer(*fields: Any) -> _packed_copies.Packer:
    """One for each layout, since copies are found by it."""
    return Layout(*fields).pack


def _packed_copy(parts: list[Tensor], *fields: Any) -> Tensor:
    return _packed_copies.packed(_packer(*fields), *parts)


def _fake_packed_copy(parts: list[Tensor], *fields: Any) -> Tensor:
    layout = Layout(*fields)
    rows, columns = map(int, layout.shape(parts[0]))
    size = torch.ops.cairn.packed_size(layout.format(*parts[1:]), rows, columns)
    return parts[0].new_empty(size, dtype=torch.uint8)


# An op, so that torch.compile sees no copy as a constant, and asks for it at each call.
_library = torch.library.Library("cairn", "FRAGMENT")
_library.define(
    "packed_copy(Tensor[] parts, int bits, int group, int? nibble_axis, int offset_sign) -> Tensor"
)
_library.impl("packed_copy", _packed_copy, "CompositeExplicitAutograd")
torch.library.register_fake("cairn::packed_copy", _fake_packed_copy, lib=_library)
