"""Sends `linear` and `embedding` of torchao's integer tensors on npu to Cairn's kernels.

The tensors stay torchao's own, so it saves, loads and moves them as ever. Each function here gives
None for what it leaves to torchao.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchao.quantization.quantize_ import common, workflows
from torchao.quantization.quantize_.workflows.intx import intx_unpacked_to_int8_tensor as intx

from torch_cairn._quantization.foreign import (
    layouts,
    npu_ops,  # noqa: F401  (torchao calls them)
    products,
)

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_UP_TO_4_BITS = [getattr(torch, f"int{bits}") for bits in range(1, 5)]


def _prescaled(x: Tensor, weight: Any) -> Tensor:
    return x if weight.act_pre_scale is None else (x * weight.act_pre_scale).to(x.dtype)


def _has_row_scales(weight: Any) -> bool:
    return bool(weight.block_size[-1] >= weight.shape[-1])


def _has_group_scales(weight: Any) -> bool:
    return bool(weight.block_size[0] == 1 and weight.block_size[1] % layouts.CHUNK == 0)


def _in_groups(
    x: Tensor, weight: Any, bias: Tensor | None, bits: int, nibble_axis: int | None = None
) -> Tensor:
    factors = [own for own in (weight.scale, weight.zero_point) if own is not None]
    factors = factors if nibble_axis is None else [own.t() for own in factors]
    layout = layouts.Layout(bits, weight.block_size[1], nibble_axis, offset_sign=-1)
    return products.per_group_linear(x, layout, (weight.qdata, *factors), bias)


def _with_int8_activations(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """torchao's own product prints its input, and copies the weight, at each call."""
    quantized = common._choose_quant_func_and_quantize_tensor(
        _prescaled(x, weight),
        weight.act_quant_kwargs,
        scale=weight.act_quant_scale,
        zero_point=weight.act_quant_zero_point,
    )
    rows = quantized.qdata.reshape(-1, x.shape[-1])
    if weight.act_quant_kwargs.mapping_type.name == "ASYMMETRIC":
        # A row of ones gives the weights' sums in the same pass over them.
        rows = torch.cat([rows, rows.new_ones(1, rows.shape[1])])
        sums = torch._int_mm(rows, weight.qdata.t())
        sums = sums[:-1] - quantized.zero_point.reshape(-1, 1) * sums[-1]
    else:
        sums = torch._int_mm(rows, weight.qdata.t())
    y = sums.float() * quantized.scale.reshape(-1, 1) * weight.scale.flatten()
    return products.finish(y, x, bias)


def _int8_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
    if not _has_row_scales(weight):
        is_packable = _has_group_scales(weight) and weight.act_quant_kwargs is None
        return _in_groups(_prescaled(x, weight), weight, bias, 8) if is_packable else None
    if weight.act_quant_kwargs is not None and x.numel() > 0:  # torchao cannot round no rows
        return _with_int8_activations(x, weight, bias)
    return products.per_row_linear(_prescaled(x, weight), weight.qdata, weight.scale, None, bias)


def _intx_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
    if not _has_row_scales(weight) and not _has_group_scales(weight):
        return None
    if weight.activation_quantization is not None and x.numel() > 0:
        x = intx._apply_int8_act_asym_per_token_quant_dequant(x)
    if _has_row_scales(weight):
        offset = -weight.zero_point.float()
        return products.per_row_linear(x, weight.qdata, weight.scale, offset, bias)
    return _in_groups(x, weight, bias, 4 if weight.target_dtype in _UP_TO_4_BITS else 8)


def _int4_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
    """torchao quantises with a zero point that is subtracted, and then hands it to
    `npu_weight_quant_batchmatmul` as an offset, which is added. Here it is subtracted."""
    return _in_groups(_prescaled(x, weight), weight, bias, 4, nibble_axis=1)


def _look_up(weight: Any, indices: Tensor) -> Tensor | None:
    """Widens only the rows that are picked."""
    if weight.block_size[0] != 1:
        return None

    def pick(table: Tensor) -> Tensor:
        return functional.embedding(indices, table).float()

    values: Tensor = pick(weight.qdata).unflatten(-1, (weight.scale.shape[-1], -1))
    if weight.zero_point is not None:
        values = values - pick(weight.zero_point)[..., None]
    return (values * pick(weight.scale)[..., None]).flatten(-2).to(weight.dtype)


def _is_npu_matrix(weight: Any, kind: type[Tensor]) -> bool:
    return isinstance(weight, kind) and weight.device.type == "npu" and weight.dim() == 2


def _put_first(kind: Any, function: Any, handler: Callable[..., Tensor | None]) -> None:
    is_op = isinstance(function, torch._ops.OpOverload)
    original = (kind._ATEN_OP_TABLE if is_op else kind._TORCH_FN_TABLE)[kind].get(function)
    if original is None:
        return

    def run(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = handler(*args, **kwargs)
        return original(func, types, args, kwargs) if result is None else result

    (kind.implements if is_op else kind.implements_torch_function)(function)(run)


def _add_linear(kind: Any, product: Callable[[Tensor, Any, Tensor | None], Tensor | None]) -> None:
    def linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
        fits = _is_npu_matrix(weight, kind) and input.shape[-1:] == weight.shape[-1:]
        return product(input, weight, bias) if fits and input.dtype in _FLOATS else None

    _put_first(kind, functional.linear, linear)
    _put_first(kind, torch.ops.aten.linear.default, linear)


def _add_embedding(kind: Any) -> None:
    def as_op(weight: Any, indices: Tensor, *for_gradients: object) -> Tensor | None:
        return _look_up(weight, indices) if _is_npu_matrix(weight, kind) else None

    def as_function(indices: Tensor, weight: Any, **options: object) -> Tensor | None:
        return as_op(weight, indices) if options.get("max_norm") is None else None

    _put_first(kind, torch.ops.aten.embedding.default, as_op)
    _put_first(kind, functional.embedding, as_function)


def register() -> None:
    _add_linear(workflows.Int8Tensor, _int8_linear)
    _add_linear(workflows.IntxUnpackedToInt8Tensor, _intx_linear)
    _add_linear(workflows.Int4PlainInt32Tensor, _int4_linear)
    _add_embedding(workflows.Int8Tensor)
    _add_embedding(workflows.IntxUnpackedToInt8Tensor)
