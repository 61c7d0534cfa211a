"""The formats of quantised weights. docs/quantization.md has their layout."""

from typing import NamedTuple

import torch

PANEL = 16  # the rows that are packed together
VERSION = 1  # of the stored layout


class Format(NamedTuple):
    """The `format` argument of the `torch.ops.cairn` ops."""

    bits: int
    group: int
    subgroup: int
    scale_type: int
    has_offsets: int
    is_rotated: int = 0


class Scheme(NamedTuple):
    """The formats that a name such as "int4" stands for."""

    body: Format
    head: Format  # no later layer averages out an output head's errors


SCHEMES = {
    "int4": Scheme(body=Format(4, 4096, 32, 2, 1, 1), head=Format(6, 4096, 32, 2, 0, 1)),
    "int8": Scheme(body=Format(8, 32, 0, 2, 0, 1), head=Format(8, 32, 0, 2, 0, 1)),
}


def scheme_named(name: str) -> Scheme:
    if not isinstance(name, str) or name not in SCHEMES:
        known = " or ".join(map(repr, SCHEMES))
        raise ValueError(f"unknown quantisation format {name!r}: expected {known}")
    return SCHEMES[name]


def packed_shape(format: Format, rows: int, columns: int) -> tuple[int, int]:
    """A matrix's panels, and the bytes of each. Raises ValueError if the format is not valid."""
    try:
        panels, size = torch.ops.cairn.packed_size(format, rows, columns)
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    return panels, size
