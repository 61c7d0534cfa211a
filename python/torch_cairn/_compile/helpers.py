"""What the output code calls in the place of functions that only Inductor can lower."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_SEEDED_KINDS = {"rand": 0, "randn": 1, "bits": 2}


def seeds(count: int, device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (count,), device=device)


def seed(device: torch.device) -> Tensor:
    return seeds(1, device)[0]


def random(size: Sequence[int], seed: Tensor, mode: str, align_dtype: object = None) -> Tensor:
    """A function of the seed alone, so a backward pass that is given it draws the same again."""
    on_npu = seed.to("npu") if seed.is_cpu else seed
    drawn: Tensor = torch.ops.cairn.draw_seeded(_SEEDED_KINDS[mode], size, on_npu)
    return drawn.to(seed.device)


def narrow_uniform(drawn: Tensor, dtype: torch.dtype) -> Tensor:
    return drawn.clamp(max=1 - torch.finfo(dtype).eps / 2).to(dtype)


def randint(low: int, high: int, size: Sequence[int], seed: Tensor) -> Tensor:
    bits = random(size, seed, "bits")
    if high - low < 2**63:
        return bits.remainder(high - low) + low
    return bits.where((bits >= low) & (bits < high), bits.remainder(high))


def fma(a: Tensor, b: Tensor | float, c: Tensor) -> Tensor:
    return torch.addcmul(c, a, b) if isinstance(b, Tensor) else torch.add(c, a, alpha=b)


def max_pool(x: Tensor, kernel: Sequence[int], *settings: Any) -> tuple[Tensor, Tensor]:
    """Gives indices where Inductor expects offsets. Only `max_pool_indices` ever reads them."""
    pool = getattr(torch.ops.aten, f"max_pool{len(kernel)}d_with_indices")
    values, indices = pool(x, kernel, *settings)
    return values, indices


def max_pool_indices(indices: Tensor, *settings: Any) -> Tensor:
    return indices


def mm_plus_mm(mat1: Tensor, mat2: Tensor, mat3: Tensor, mat4: Tensor) -> Tensor:
    return mat1.mm(mat2) + mat3.mm(mat4)


def grouped_mm(x: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return torch._grouped_mm(x, weight, offs.int())


def grouped_mm_backward(
    x: Tensor, weight: Tensor, offs: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    grad_x = grouped_mm(grad, weight.mT, offs)
    if weight.stride(1) == 1:  # laid out like the weight, so that autograd need not copy it
        return grad_x, grouped_mm(grad.t(), x, offs).mT
    return grad_x, grouped_mm(x.t(), grad, offs)


def cat_slice_cat(cat_input: list[Tensor], size: int) -> Tensor:
    joined = torch.cat(cat_input, 1)
    return torch.cat([joined, joined[:, :size]], 1)


def unchanged(input_: Any) -> Any:
    return input_


def laid_out(x: Tensor, order: list[int]) -> Tensor:
    """`x`, dense, with its axes in this order from the outermost in."""
    return x if x.permute(order).is_contiguous() else copy(x, order)


def copy(x: Tensor, order: list[int] | None, serial: int = 0) -> Tensor:
    """A new tensor, dense, with its axes in `order` if that is given."""
    if order is None:
        return x.clone()
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _span(x: Tensor) -> Tensor:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided([last + 1 if x.numel() else 0], [1])


def copy_with_strides(x: Tensor) -> Tensor:
    """With what lies in its gaps, which a user's kernel may read."""
    return _span(x).clone().as_strided(x.shape, x.stride())


def strided(x: Tensor, strides: Sequence[int], device: str) -> Tensor:
    """`x` as a generated kernel expects it. A native op may choose other strides than it traced."""
    axes = zip(x.shape, x.stride(), strides, strict=True)
    has_strides = all(size == 1 or own == wanted for size, own, wanted in axes)
    if has_strides and x.device == torch.device(device) and not x.is_neg():
        return x
    made = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    made[distinct].copy_(x[distinct])
    return made


def moved(x: Tensor, order: list[int]) -> Tensor:
    """`copy(x, order)` where nothing else needs the storage, so it is taken over if it fits."""
    fills_storage = x.storage_offset() == 0 and x.untyped_storage().nbytes() == x.nbytes
    is_plain = not x.is_conj() and not x.is_neg()
    return x if fills_storage and is_plain and x.permute(order).is_contiguous() else copy(x, order)


def assign(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)` for two views of one storage."""
    places = [(x.storage_offset(), x.shape, x.stride(), x.dtype) for x in (target, source)]
    if target.untyped_storage()._cdata != source.untyped_storage()._cdata:
        return target.copy_(source)
    is_same = places[0] == places[1] and not any(
        x.is_conj() or x.is_neg() for x in (target, source)
    )
    return target if is_same else target.copy_(source.clone())
