"""torch_npu's two ops for quantised weights. Importing this puts them in `torch.ops.npu`, where
torchao expects them whether or not `torch_npu` has been imported."""

import torch
from torch import Tensor

from torch_cairn import _C
from torch_cairn._quantization.foreign import encodings, layouts, products

_MATMUL = "npu_weight_quant_batchmatmul"
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def _can_be_read(tensor: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or type(tensor) not in (Tensor, torch.nn.Parameter)
    return not (is_traced or tensor.is_meta or tensor.numel() == 0 or _C.is_capturing())


def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """Packs each eight values along the last axis, all in -8..7, into one int32."""
    if weight.dtype != torch.int32 or weight.dim() not in (2, 3) or weight.shape[-1] % 8:
        raise RuntimeError(
            "npu_convert_weight_to_int4pack takes int32 matrices whose width is a multiple of 8, "
            f"not {weight.dtype} {tuple(weight.shape)}"
        )
    if _can_be_read(weight):
        least, most = int(weight.amin()), int(weight.amax())
        if least < -8 or most > 7:
            raise RuntimeError(
                f"npu_convert_weight_to_int4pack takes values in -8..7, not {least}..{most}"
            )
    return layouts.to_nibbles(weight)


def _nibble_axis(x: Tensor, weight: Tensor) -> int | None:
    """The axis of `weight.t()` that is packed."""
    if x.dtype not in _FLOATS or weight.dtype not in (torch.int8, torch.int32):
        raise RuntimeError(
            f"{_MATMUL} takes a float32, bfloat16 or float16 x and an int8 or int32 weight, not "
            f"{x.dtype} and {weight.dtype}"
        )
    if x.dim() >= 1 and weight.dim() == 2 and x.shape[-1] > 0:
        if x.shape[-1] == weight.shape[0]:
            return None if weight.dtype == torch.int8 else 0
        if x.shape[-1] == 8 * weight.shape[0] and weight.dtype == torch.int32:
            return 1
    raise RuntimeError(
        f"{_MATMUL} takes x [M, K] and weight [K, N], or in int32 [K, N / 8] or [K / 8, N], not "
        f"{tuple(x.shape)} and {tuple(weight.shape)}"
    )


def _check_factor(name: str, factor: Tensor | None, shapes: list[tuple[int, ...]]) -> None:
    if factor is not None and not factor.is_floating_point():
        raise NotImplementedError(f"Cairn's {_MATMUL} takes a float {name}, not {factor.dtype}")
    if factor is not None and not any(factor.shape == own for own in shapes):
        expected = " or ".join(map(str, shapes))
        raise RuntimeError(f"{_MATMUL}: {name} is {tuple(factor.shape)}; expected {expected}")


def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: encodings.Dtype | None = None,
) -> Tensor:
    """`x @ ((weight + antiquant_offset) * antiquant_scale) + bias`.

    With `quant_scale`, that times `quant_scale` plus `quant_offset`, rounded to int8.
    """
    encodings.check_stored_as(_MATMUL, "weight_dtype", weight_dtype, weight)
    axis, group = _nibble_axis(x, weight), antiquant_group_size
    depth, width = x.shape[-1], weight.shape[1] * (8 if axis == 0 else 1)
    if group < 0 or group % layouts.CHUNK:
        raise RuntimeError(f"{_MATMUL}: antiquant_group_size is {group}; expected a multiple of 32")
    if quant_offset is not None and quant_scale is None:
        raise RuntimeError(f"{_MATMUL}: quant_offset needs a quant_scale")
    if quant_scale is not None and quant_scale.dtype == torch.int64:
        if quant_offset is None:
            quant_offset = encodings.decode_offset(quant_scale).float()
        quant_scale = encodings.decode_scale(quant_scale)
    per_column: list[tuple[int, ...]] = [(1, width), (width,), (1, 1), (1,)]
    per_group: list[tuple[int, ...]] = [(-(-depth // group), width)] if group else []
    _check_factor("antiquant_scale", antiquant_scale, per_group + per_column)
    _check_factor("antiquant_offset", antiquant_offset, [tuple(antiquant_scale.shape)])
    _check_factor("quant_scale", quant_scale, per_column)
    _check_factor("quant_offset", quant_offset, per_column)
    _check_factor("bias", bias, per_column)

    x = x if quant_scale is None else x.float()
    bias = None if bias is None else bias.flatten().expand(width)
    has_groups = antiquant_scale.dim() == 2 and antiquant_scale.shape[0] > 1
    if x.is_cpu and weight.is_cpu:
        integers = layouts.unpacked_weight(_MATMUL, weight, depth)
        dense = layouts.dequantized(integers, antiquant_scale, antiquant_offset, group)
        y = products.finish(x.float() @ dense, x, bias)
    elif axis is None and not has_groups:
        y = products.per_row_linear(x, weight.t(), antiquant_scale, antiquant_offset, bias)
    else:
        group = group if has_groups else depth + -depth % layouts.CHUNK
        factors = [own for own in (antiquant_scale, antiquant_offset) if own is not None]
        parts = weight.t(), *(torch.atleast_2d(own).t() for own in factors)
        layout = layouts.Layout(8 if axis is None else 4, group, axis)
        y = products.per_group_linear(x, layout, parts, bias)
    if quant_scale is None:
        return y
    y = y * quant_scale.flatten()
    y = y if quant_offset is None else y + quant_offset.flatten()
    return y.round().clamp(-128, 127).to(torch.int8)


_library = torch.library.Library("npu", "FRAGMENT")
for _function, _arguments in (
    (npu_convert_weight_to_int4pack, "Tensor weight, int inner_k_tiles=0"),
    (
        npu_weight_quant_batchmatmul,
        "Tensor x, Tensor weight, Tensor antiquant_scale, Tensor? antiquant_offset=None,"
        " Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? bias=None,"
        " int antiquant_group_size=0, int inner_precise=0, int? weight_dtype=None",
    ),
):
    _name = _library.define(f"{_function.__name__}({_arguments}) -> Tensor")
    _library.impl(_name, _function, "CompositeImplicitAutograd")
