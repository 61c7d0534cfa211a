"""Takes GGML's blocks apart into the codes and scales that `cairn::pack` takes. No value changes.

A decoder is given blocks as uint8 [rows, blocks, bytes], and keeps the first two axes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_FLOAT16 = 1  # as a format's scale type


class Fields(NamedTuple):
    """In the order of `cairn::pack`'s arguments."""

    codes: Array
    scales: Array
    offsets: Array | None = None
    subscales: Array | None = None
    suboffsets: Array | None = None


class BlockType(NamedTuple):
    format: tuple[int, int, int, int, int]
    decode: Callable[[Array], Fields]


def _half(blocks: Array, start: int) -> Array:
    return np.ascontiguousarray(blocks[..., start : start + 2]).view("<f2")


def _split(data: Array, bits: int, run: int) -> Array:
    """Each `run` bytes give a run of values from their lowest bits, then one from the next."""
    runs = data.reshape(*data.shape[:2], -1, run)
    parts = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -2).reshape(*data.shape[:2], -1)


def _five_bits(data: Array) -> Array:
    """A 32-bit mask of the fifth bits, and then the nibbles."""
    high = np.unpackbits(np.ascontiguousarray(data[..., :4]), bitorder="little")
    codes: Array = _split(data[..., 4:], 4, 16) | high.reshape(*data.shape[:2], 32) * np.uint8(16)
    return codes


def _with_minima(blocks: Array, codes: Array) -> Fields:
    """Q4_K and Q5_K have eight 6-bit scales and minima in 12 bytes. The last four of each lend
    their top two bits to the bytes of the first four."""
    scales, minima, shared = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    subscales = np.concatenate([scales & 63, (shared & 15) | (scales >> 6 << 4)], -1)
    suboffsets = np.concatenate([minima & 63, (shared >> 4) | (minima >> 6 << 4)], -1)
    offsets = (_half(blocks, 2).view(np.uint16) ^ 0x8000).view(np.float16)  # minima are subtracted
    return Fields(
        codes, _half(blocks, 0), offsets, subscales.view(np.int8), suboffsets.view(np.int8)
    )


def _q5_k(blocks: Array) -> Fields:
    high = _split(blocks[..., 16:48], 1, 32)
    return _with_minima(blocks, _split(blocks[..., 48:], 4, 32) | high * np.uint8(16))


def _q6_k(blocks: Array) -> Fields:
    codes = _split(blocks[..., :128], 4, 64) | _split(blocks[..., 128:192], 2, 32) * np.uint8(16)
    return Fields(codes, _half(blocks, 208), subscales=blocks[..., 192:208].view(np.int8))


# By GGML's names. A format is [bits, group, subgroup, scale type, has offsets].
BLOCK_TYPES = {
    "Q4_0": BlockType(
        (4, 32, 0, _FLOAT16, 0), lambda b: Fields(_split(b[..., 2:], 4, 16), _half(b, 0))
    ),
    "Q4_1": BlockType(
        (4, 32, 0, _FLOAT16, 1),
        lambda b: Fields(_split(b[..., 4:], 4, 16), _half(b, 0), _half(b, 2)),
    ),
    "Q5_0": BlockType(
        (5, 32, 0, _FLOAT16, 0), lambda b: Fields(_five_bits(b[..., 2:]), _half(b, 0))
    ),
    "Q5_1": BlockType(
        (5, 32, 0, _FLOAT16, 1), lambda b: Fields(_five_bits(b[..., 4:]), _half(b, 0), _half(b, 2))
    ),
    "Q8_0": BlockType((8, 32, 0, _FLOAT16, 0), lambda b: Fields(b[..., 2:] ^ 128, _half(b, 0))),
    "Q4_K": BlockType(
        (4, 256, 32, _FLOAT16, 1), lambda b: _with_minima(b, _split(b[..., 16:], 4, 32))
    ),
    "Q5_K": BlockType((5, 256, 32, _FLOAT16, 1), _q5_k),
    "Q6_K": BlockType((6, 256, 16, _FLOAT16, 0), _q6_k),
}
