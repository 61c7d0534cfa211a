"""The packed layout in plain PyTorch, written from docs/quantization.md and not from the C code."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

SCALE_TYPES = [torch.float32, torch.float16, torch.bfloat16]


class Parts(NamedTuple):
    """In the order of `torch.ops.cairn.pack`'s arguments."""

    codes: torch.Tensor
    scales: torch.Tensor
    offsets: torch.Tensor | None
    subscales: torch.Tensor | None
    suboffsets: torch.Tensor | None


def ceil_div(count, size):
    return -(-count // size)


def random_parts(format, rows, columns):
    bits, group, subgroup, scale_type, has_offsets = format[:5]

    def floats():
        size = 2.0**-bits / (40 if subgroup else 1)
        return (torch.randn(rows, ceil_div(columns, group)) * size).to(SCALE_TYPES[scale_type])

    def multipliers():
        return torch.randint(-128, 128, (rows, ceil_div(columns, subgroup)), dtype=torch.int8)

    return Parts(
        torch.randint(2**bits, (rows, columns), dtype=torch.uint8),
        floats(),
        floats() * 2 ** (bits - 1) if has_offsets else None,
        multipliers() if subgroup else None,
        multipliers() if subgroup and has_offsets else None,
    )


def values_of(parts, format):
    bits, group, subgroup, _, has_offsets = format[:5]
    column = torch.arange(parts.codes.shape[1])

    def spread(by_group, by_subgroup):
        whole = by_group.float()[:, column // group]
        return whole * by_subgroup.float()[:, column // subgroup] if subgroup else whole

    codes, scales = parts.codes.float(), spread(parts.scales, parts.subscales)
    if has_offsets:
        return scales * codes + spread(parts.offsets, parts.suboffsets)
    return scales * (codes - 2 ** (bits - 1))


def _fields(format, columns):
    """A panel's contents in order, as (the part, its column or chunk)."""
    _, group, subgroup, _, has_offsets = format[:5]
    for chunk in range(ceil_div(columns, 32)):
        if chunk * 32 % group == 0:
            yield "scales", chunk * 32 // group
            if has_offsets:
                yield "offsets", chunk * 32 // group
        for column in range(chunk * 32, chunk * 32 + 32, subgroup) if subgroup else ():
            yield "subscales", column // subgroup
        if subgroup and has_offsets:
            yield "suboffsets", chunk
        yield "codes", chunk


def _bit_fields(bits):
    """For each line of a chunk: (the quad, its first bit, how many bits, where in the line)."""
    if bits == 8:
        return [[(quad, 0, 8, 0)] for quad in range(8)]
    lines = [[(2 * line, 0, 4, 0), (2 * line + 1, 0, 4, 4)] for line in range(4)]
    if bits == 5:
        lines.append([(quad, 4, 1, quad) for quad in range(8)])
    if bits == 6:
        lines += [[(4 * half + t, 4, 2, 2 * t) for t in range(4)] for half in range(2)]
    return lines


def pack(parts, format):
    rows, columns = parts.codes.shape
    pieces = []
    for name, place in _fields(format, columns):
        width = 32 if name == "codes" else 1
        part = getattr(parts, name)[:, place * width : (place + 1) * width]
        part = F.pad(part, (0, width - part.shape[1], 0, -rows % 16))
        if name != "codes":
            pieces.append(part.reshape(-1, 16).contiguous().view(torch.uint8))
            continue
        quads = part.reshape(-1, 16, 8, 4).permute(2, 0, 1, 3).flatten(2).int()
        for line in _bit_fields(format[0]):
            fields = [(quads[j] >> first) % 2**count << at for j, first, count, at in line]
            pieces.append(sum(fields).to(torch.uint8))
    return torch.cat(pieces, dim=1)


def unpack(packed, format, rows, columns):
    found, at = {name: [] for name in Parts._fields}, 0
    for name, _ in _fields(format, columns):
        if name != "codes":
            dtype = torch.int8 if name.startswith("sub") else SCALE_TYPES[format[3]]
            size = 16 * dtype.itemsize
            found[name].append(packed[:, at : at + size].flatten().clone().view(dtype)[:, None])
            at += size
            continue
        quads = torch.zeros(8, len(packed), 64, dtype=torch.int32)
        for line in _bit_fields(format[0]):
            for j, first, count, shift in line:
                quads[j] |= (packed[:, at : at + 64].int() >> shift) % 2**count << first
            at += 64
        found[name].append(quads.view(8, -1, 16, 4).permute(1, 2, 0, 3).reshape(-1, 32).byte())
    assert at == packed.shape[1]
    parts = Parts(*(torch.cat(own, dim=1)[:rows] if own else None for own in found.values()))
    return parts._replace(codes=parts.codes[:, :columns])


def rotation():
    def entry(i, j):
        return (-1) ** ((i & j).bit_count() + (j & 3 == 3) + (j & 12 == 12))

    return torch.tensor([[entry(i, j) for j in range(32)] for i in range(32)]).double()


def dequantize(packed, format, rows, columns):
    """Of one matrix, or of a stack."""
    if packed.dim() == 3:
        return torch.stack([dequantize(own, format, rows, columns) for own in packed])
    if not any(format[5:]):
        return values_of(unpack(packed.cpu(), format, rows, columns), format)
    rotated = values_of(unpack(packed.cpu(), format, rows, ceil_div(columns, 32) * 32), format)
    return (rotated.view(rows, -1, 32).double() @ rotation()).flatten(1)[:, :columns].float()


def relative_error(actual, expected):
    """Never NaN, which `max` would pass over."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf).item()
