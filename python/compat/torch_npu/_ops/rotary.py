"""Rotary position embeddings."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.checks import (
    check_even,
    check_floats,
    check_indices,
    check_one_device,
    check_rank,
    check_shape,
)
from torch_npu._ops.library import atb_operator, operator, self_operator
from torch_npu._ops.programs import needs_formula, ops, widened

# Older releases call BSND "BSH".
_LAYOUTS = ("BSND", "SBND", "BNSD", "TND", "BSH")


def _is_interleaved(mode: str) -> bool:
    if mode not in ("half", "interleave"):
        raise NotImplementedError(f"Cairn has rotary_mode half and interleave, not {mode}")
    return mode == "interleave"


def _turned(x: Tensor, is_interleaved: bool) -> Tensor:
    axis, pairs = -1 if is_interleaved else -2, x.size(-1) // 2
    first, second = x.unflatten(-1, (pairs, 2) if is_interleaved else (2, pairs)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def _check_tables(name: str, x: Tensor, *tables: Tensor) -> None:
    check_floats(name, x, *tables)
    check_even(name, x, -1)
    for table in tables:
        pairs = zip(reversed(table.shape), reversed(x.shape), strict=False)
        fits = 0 < table.dim() <= x.dim() and all(own in (1, size) for own, size in pairs)
        if not fits or table.size(-1) != x.size(-1):
            raise RuntimeError(
                f"{name}: {list(table.shape)} should broadcast to {list(x.shape)}, "
                "and have its last axis"
            )


@self_operator(
    "(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor"
)
def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """`input * r1 + turned * r2`, where each pair (x, y) of the last axis turns to (-y, x).

    With a matrix `rotate`, `turned` is `input @ rotate`.
    """
    is_interleaved = _is_interleaved(rotary_mode)
    if rotate is None and not needs_formula(input, r1, r2):
        rotated: Tensor = ops.rotary(input, r1, r2, is_interleaved, False)
        return rotated
    _check_tables("npu_rotary_mul", input, r1, r2)
    wide = widened(input)
    if rotate is None:
        turned = _turned(wide, is_interleaved)
    else:
        check_shape("npu_rotary_mul", "rotate", rotate, [input.size(-1)] * 2)
        turned = wide @ rotate.to(wide.dtype)
    return (wide * r1 + turned * r2).to(input.dtype)


@operator(
    "(Tensor grad, Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') "
    "-> (Tensor, Tensor, Tensor)"
)
def npu_rotary_mul_backward(
    grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `npu_rotary_mul`'s input and its two tables."""
    name, is_interleaved = "npu_rotary_mul_backward", _is_interleaved(rotary_mode)
    _check_tables(name, self, r1, r2)
    check_shape(name, "grad", grad, self.shape)
    wide = widened(grad)
    return (
        (wide * r1 - _turned(wide * r2, is_interleaved)).to(self.dtype),
        (wide * self).sum_to_size(r1.shape).to(r1.dtype),
        (wide * _turned(self, is_interleaved)).sum_to_size(r2.shape).to(r2.dtype),
    )


@operator("(Tensor x, Tensor cos, Tensor sin) -> Tensor")
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Moves the even features before the odd ones, and then rotates by halves."""
    _check_tables("npu_interleave_rope", x, cos, sin)
    return npu_rotary_mul(x.unflatten(-1, (x.size(-1) // 2, 2)).mT.flatten(-2), cos, sin)


def _rotate_leading(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """Features beyond the tables' width stay as they are."""
    width = cos.size(-1)
    if width >= x.size(-1):
        return npu_rotary_mul(x, cos, sin, mode)
    return torch.cat([npu_rotary_mul(x[..., :width], cos, sin, mode), x[..., width:]], -1)


@operator(
    "(Tensor(a!) query, Tensor(b!) key, Tensor cos, Tensor sin, str layout='BSND', "
    "str rotary_mode='half') -> (Tensor(a!), Tensor(b!))"
)
def npu_apply_rotary_pos_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:
    """Rotates both in place. The tables broadcast, so every layout is computed alike."""
    if layout not in _LAYOUTS:
        raise RuntimeError(f"npu_apply_rotary_pos_emb: layout is one of {_LAYOUTS}, not {layout!r}")
    new_query, new_key = (_rotate_leading(x, cos, sin, rotary_mode) for x in (query, key))
    return query.copy_(new_query), key.copy_(new_key)


def _look_up(name: str, cos_sin_cache: Tensor, positions: Tensor) -> Tensor:
    """Each position's cosines and sines, as `[*positions.shape, 2, pairs]`."""
    check_one_device(name, cos_sin_cache, positions)
    check_indices(name, "positions", positions)
    check_rank(name, "cos_sin_cache", cos_sin_cache, 2)
    check_even(name, cos_sin_cache, -1)
    rows = cos_sin_cache.index_select(0, positions.flatten())
    return rows.view(*positions.shape, 2, rows.size(1) // 2)


def _rotate_heads(
    name: str, tensors: Sequence[Tensor], angles: Tensor, head_size: int, mode: str
) -> list[Tensor]:
    """Each tensor holds all the heads of each token, and `angles` is `[tokens, 2, pairs]`."""
    tokens, _, pairs = angles.shape
    if head_size < max(2 * pairs, 1):
        raise RuntimeError(f"{name}: cannot rotate {2 * pairs} features of a head of {head_size}")
    tables = torch.stack([angles, angles], -1 if _is_interleaved(mode) else -2)
    cos, sin = tables.view(tokens, 2, 1, 2 * pairs).unbind(1)
    results = []
    for x in tensors:
        heads = x.numel() // max(tokens * head_size, 1)
        leading = [math.prod(x.shape[:axes]) for axes in range(1, x.dim())]
        if tokens not in leading or x.numel() != tokens * heads * head_size:
            raise RuntimeError(
                f"{name}: shape {list(x.shape)} is not {tokens} tokens with heads of {head_size}"
            )
        rotated = _rotate_leading(x.reshape(tokens, heads, head_size), cos, sin, mode)
        results.append(rotated.reshape(x.shape))
    return results


@atb_operator(
    "(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox_style) -> ()"
)
def _npu_rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> None:
    """Rotates both in place. A row of the cache holds a position's cosines, then its sines."""
    name, mode = "_npu_rotary_embedding", "half" if is_neox_style else "interleave"
    angles = _look_up(name, cos_sin_cache, positions.flatten())
    new_query, new_key = _rotate_heads(name, (query, key), angles, head_size, mode)
    query.copy_(new_query)
    key.copy_(new_key)


def _merge_sections(angles: Tensor, sections: Sequence[int], is_interleaved: bool) -> Tensor:
    """Each pair of features takes its angle from one row of positions, such as time or height."""
    if min(sections) < 0 or sum(sections) != angles.size(-1):
        raise RuntimeError(
            f"npu_mrope: mrope_section {list(sections)} should add up to {angles.size(-1)}"
        )
    if not is_interleaved:
        return torch.cat([own[row] for row, own in enumerate(angles.split(list(sections), -1))], -1)
    if len(sections) != 3:
        raise RuntimeError("npu_mrope: cache_mode 'interleave' needs three sections")
    merged = angles[0].clone()
    for row in (1, 2):
        merged[..., row : 3 * sections[row] : 3] = angles[row, ..., row : 3 * sections[row] : 3]
    return merged


@operator(
    "(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, int head_size, *, "
    "int[]? mrope_section=None, str? rotary_mode='half', str? cache_mode='default') "
    "-> (Tensor, Tensor)"
)
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> tuple[Tensor, Tensor]:
    """`_npu_rotary_embedding` into new tensors, with a row of positions for each section."""
    name = "npu_mrope"
    if cache_mode not in (None, "default", "interleave"):
        raise RuntimeError(f"{name}: cache_mode is 'default' or 'interleave', not {cache_mode!r}")
    angles = _look_up(name, cos_sin_cache, positions)
    if mrope_section is not None and any(mrope_section):
        check_shape(name, "positions", positions, [len(mrope_section), *positions.shape[-1:]])
        angles = _merge_sections(angles, mrope_section, cache_mode == "interleave")
    else:
        check_rank(name, "positions, with no mrope_section,", positions, 1)
    mode = "interleave" if rotary_mode == "interleaved" else rotary_mode or "half"
    new_query, new_key = _rotate_heads(name, (query, key), angles, head_size, mode)
    return new_query, new_key
