"""Rotary position embeddings."""

import torch
from torch import Tensor

from torch_npu._ops.checks import check_even, check_floats
from torch_npu._ops.library import operator
from torch_npu._ops.programs import needs_formula, ops, widened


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


@operator(
    "(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor"
)
def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """`input * r1 + turned * r2`, where each pair (x, y) of the last axis turns to (-y, x).

    With a matrix `rotate`, `turned` is `input @ rotate`.
    """
    if rotary_mode not in ("half", "interleave"):
        raise NotImplementedError(f"Cairn has rotary_mode half and interleave, not {rotary_mode}")
    if rotate is None and not needs_formula(input, r1, r2):
        rotated: Tensor = ops.rotary(input, r1, r2, rotary_mode == "interleave", False)
        return rotated
    _check_tables("npu_rotary_mul", input, r1, r2)
    wide, half = widened(input), input.size(-1) // 2
    if rotate is None:
        axis = -1 if rotary_mode == "interleave" else -2
        x, y = wide.unflatten(-1, (half, 2) if axis == -1 else (2, half)).unbind(axis)
        turned = torch.stack([-y, x], axis).flatten(-2)
    else:
        turned = wide @ rotate.to(wide.dtype)
    return (wide * r1 + turned * r2).to(input.dtype)
