"""Ascend's additions to Triton's language, written in the language itself."""

import functools
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from triton.language import core

from triton_cairn import libdevice

__all__ = [
    "compile_hint",
    "extract_slice",
    "get_element",
    "insert_slice",
    "libdevice",
    "multibuffer",
    "parallel",
]

tanh = libdevice.tanh


@core.builtin
def compile_hint(*arguments: Any, _semantic: Any = None, **options: Any) -> None:
    """Advice to a card's compiler, which changes no result."""


multibuffer = compile_hint


def _range_for_sub_blocks() -> Any:
    """Triton knows a loop's iterator by its identity, so `parallel` must be `tl.range` itself."""
    initialize = tl.range.__init__

    @functools.wraps(initialize)
    def initialize_any(*arguments: Any, bind_sub_block: Any = False, **options: Any) -> None:
        initialize(*arguments, **options)

    tl.range.__init__ = initialize_any
    return tl.range


parallel = _range_for_sub_blocks()


@triton.constexpr_function
def _resized(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [size if index == axis else extent for index, extent in enumerate(shape)]


@triton.constexpr_function
def _ones(rank: int) -> list[int]:
    return [1] * rank


@triton.constexpr_function
def _is_whole(extent: int, offset: Any, size: int, stride: Any) -> bool:
    """Whether a slice is surely all of an axis. One that surely leaves the axis is refused."""
    if not isinstance(offset, int) or not isinstance(stride, int):
        return False
    if stride < 1 or offset < 0 or offset + (size - 1) * stride >= extent:
        raise ValueError(
            f"a slice of {size} from {offset} by steps of {stride} does not fit an axis of {extent}"
        )
    return size == extent


@triton.jit
def _along(values: tl.tensor, axis: tl.constexpr, rank: tl.constexpr) -> tl.tensor:
    return tl.reshape(values, _resized(_ones(rank), axis, values.shape[0]))


@triton.jit
def _pick(block: tl.tensor, indices: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    spread = _along(indices, axis, len(block.shape))
    shape: tl.constexpr = _resized(block.shape, axis, indices.shape[0])
    return tl.gather(block, tl.broadcast_to(spread, shape), axis)


@triton.jit
def extract_slice(
    ful: tl.tensor, offsets: tl.tuple, sizes: tl.tuple, strides: tl.tuple
) -> tl.tensor:
    rank: tl.constexpr = len(ful.shape)
    tl.static_assert(
        len(offsets) == rank and len(sizes) == rank and len(strides) == rank,
        "a slice needs an offset, a size and a stride for each axis",
    )
    for axis in tl.static_range(rank):
        if not _is_whole(ful.shape[axis], offsets[axis], sizes[axis], strides[axis]):
            ful = _pick(ful, offsets[axis] + tl.arange(0, sizes[axis]) * strides[axis], axis)
    return ful


@triton.jit
def insert_slice(
    ful: tl.tensor, sub: tl.tensor, offsets: tl.tuple, sizes: tl.tuple, strides: tl.tuple
) -> tl.tensor:
    rank: tl.constexpr = len(ful.shape)
    tl.static_assert(
        len(offsets) == rank and len(sizes) == rank and len(strides) == rank,
        "a slice needs an offset, a size and a stride for each axis",
    )
    is_replaced = tl.full(_ones(rank), True, tl.int1)
    for axis in tl.static_range(rank):
        tl.static_assert(sub.shape[axis] == sizes[axis], "the sizes must be the inserted block's")
        if not _is_whole(ful.shape[axis], offsets[axis], sizes[axis], strides[axis]):
            distance = tl.arange(0, ful.shape[axis]) - offsets[axis]
            index = distance // strides[axis]
            is_inside = (distance >= 0) & (index < sizes[axis]) & (distance % strides[axis] == 0)
            is_replaced &= _along(is_inside, axis, rank)
            if sizes[axis] > 1:
                sub = _pick(sub, tl.where(is_inside, index, 0), axis)
    return tl.where(is_replaced, sub.to(ful.dtype), ful)


@triton.jit
def get_element(src: tl.tensor, indice: tl.tuple) -> tl.tensor:
    ones: tl.constexpr = _ones(len(src.shape))
    return tl.reshape(extract_slice(src, indice, ones, ones), [1]).item()
