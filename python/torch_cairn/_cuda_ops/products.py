"""Products of quantised factors, and the shape of `_grouped_mm` under torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_impls

_INT4_ZERO = 8


def _scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """float8 factors, with a scale for each row of `a` and each column of `b` in each group."""
    if (scale_a.dtype, scale_b.dtype) != (torch.float32,) * 2 or scale_result is not None:
        raise NotImplementedError("_scaled_grouped_mm on npu takes float32 row-wise scales only")
    if a.dim() == b.dim() == 2:
        product = torch._grouped_mm(a.float(), b.float(), offs)
        groups, rows, columns = product.shape
        product = product * scale_a.view(groups, rows, 1) * scale_b.view(groups, 1, columns)
        product = product if bias is None else product + bias
    else:
        rows_of_a = a.float() * scale_a.view(*a.shape[:-1], 1)
        columns_of_b = b.float() * scale_b.view(*b.shape[:-2], 1, b.shape[-1])
        product = torch._grouped_mm(rows_of_a, columns_of_b, offs, bias)
    return product.to(out_dtype or torch.bfloat16)


def _pack_int4(pairs: Tensor, inner_k_tiles: int) -> Tensor:
    """PyTorch fixes only the result's shape. Here the bytes stay in their order."""
    if pairs.dtype != torch.uint8 or pairs.dim() != 2 or inner_k_tiles not in (2, 4, 8):
        raise RuntimeError("int4 weights are a uint8 matrix, and innerKTiles is 2, 4 or 8")
    rows, depth = pairs.shape[0], 2 * pairs.shape[1]
    if rows % 8 or depth % (16 * inner_k_tiles):
        raise RuntimeError(
            f"int4 weights of {rows} x {depth} do not fill tiles of 8 x {16 * inner_k_tiles}"
        )
    words = pairs.clone(memory_format=torch.contiguous_format).view(torch.int32)
    return words.view(rows // 8, depth // (16 * inner_k_tiles), 32, inner_k_tiles // 2)


def _int4_mm(x: Tensor, packed: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    pairs = packed.view(8 * packed.shape[0], -1).view(torch.uint8)
    levels = torch.stack([pairs // 16, pairs % 16], -1).view(pairs.shape[0], -1, group_size)
    scales, zeros = scales_and_zeros.transpose(0, 1).float().split(1, -1)
    weight = (levels.float() - _INT4_ZERO) * scales + zeros
    return x.mm(weight.flatten(1).to(x.dtype).t())


def _fake_grouped_mm(mode: Any, op: Any, a: Tensor, b: Tensor, *rest: Any, **named: Any) -> Any:
    """PyTorch's own takes only what a card's kernel does: aligned bfloat16, with no bias."""
    if a.device.type != "npu":
        return NotImplemented
    given = dict(zip(("offs", "bias", "out_dtype"), rest, strict=False)) | named
    shape = [a.shape[-2], b.shape[-1]]
    if a.dim() == b.dim():
        shape.insert(0, (a if a.dim() == 3 else given["offs"]).shape[0])
    with mode:
        return a.new_empty(shape, dtype=given.get("out_dtype"))


def register_fake_kernel() -> None:
    fake_impls.register_op_impl(torch.ops.aten._grouped_mm.default)(_fake_grouped_mm)


KERNELS: dict[str, Callable[..., Any]] = {
    "_scaled_grouped_mm": _scaled_grouped_mm,
    "_convert_weight_to_int4pack": _pack_int4,
    "_weight_int4pack_mm": _int4_mm,
}
