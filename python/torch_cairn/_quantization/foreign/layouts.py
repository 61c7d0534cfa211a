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


def from_nibbles(words: Tensor, axis: int) -> Tensor:
    """The int8 values that are packed along `axis`."""
    return (_nibble_codes(words.movedim(axis, -1)).view(torch.int8) - 8).movedim(-1, axis)


def packed_axis(op: str, weight: Tensor, depth: int) -> int | None:
    """Along which of its last two axes a weight [..., K, N] holds int4, given that K is `depth`."""
    if weight.dim() >= 2 and weight.shape[-2] == depth:
        return -1 if weight.dtype == torch.int32 else None
    if weight.dim() >= 2 and weight.dtype == torch.int32 and 8 * weight.shape[-2] == depth:
        return -2
    raise RuntimeError(
        f"{op}: rows of {depth} values cannot be multiplied by a {weight.dtype} weight of shape "
        f"{list(weight.shape)}"
    )


def unpacked_weight(op: str, weight: Tensor, depth: int) -> Tensor:
    axis = packed_axis(op, weight, depth)
    return weight if axis is None else from_nibbles(weight, axis)


def dequantized(integers: Tensor, scale: Tensor, offset: Tensor | None, group: int) -> Tensor:
    """float32 `(integers + offset) * scale` for [K, N]. A row of those serves `group` rows."""

    def spread(factor: Tensor) -> Tensor:
        if factor.dim() < 2 or factor.shape[0] == 1:
            return factor.float()
        return factor.float()[:, None].expand(-1, group, -1).flatten(0, 1)[: integers.shape[0]]

    return (integers.float() if offset is None else integers + spread(offset)) * spread(scale)


class Layout(NamedTuple):
    """How a weight [N, K] is stored, with a scale and any offset that broadcast to [N, groups].

    A stack of experts has a leading axis on all three.
    """

    bits: int  # 4 or 8
    group: int
    nibble_axis: int | None = None  # along which an int32 holds eight values; else they are int8
    offset_sign: int = 1  # a zero point is subtracted

    def shape(self, weight: Tensor) -> list[int]:
        sizes = enumerate(weight.shape[-2:])
        return [size * (8 if axis == self.nibble_axis else 1) for axis, size in sizes]

    def format(self, scale: Tensor, offset: Tensor | None = None) -> list[int]:
        """A scale times an offset needs float32 to stay exact."""
        is_kept = offset is None and scale.dtype in _SCALE_TYPES
        scale_type = _SCALE_TYPES.index(scale.dtype) if is_kept else 0
        return [self.bits, self.group, 0, scale_type, int(offset is not None)]

    def pack(self, weight: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
        if weight.dim() == 3:
            parts = [own for own in (weight, scale, offset) if own is not None]
            return torch.stack([self.pack(*expert) for expert in zip(*parts, strict=True)])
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
    return parts[0].new_empty([*parts[0].shape[:-2], *size], dtype=torch.uint8)


# An op, so that torch.compile sees no copy as a constant, and asks for it at each call.
_library = torch.library.Library("cairn", "FRAGMENT")
_library.define(
    "packed_copy(Tensor[] parts, int bits, int group, int? nibble_axis, int offset_sign) -> Tensor"
)
_library.impl("packed_copy", _packed_copy, "CompositeExplicitAutograd")
torch.library.register_fake("cairn::packed_copy", _fake_packed_copy, lib=_library)
