"""Which ops Inductor lowers. Any other stays Cairn's native op, with eager mode's errors."""

import operator
from typing import Any

import torch
from torch import fx
from torch._inductor.lowering import fallbacks, lowerings
from torch._ops import OpOverload

from torch_cairn import _C
from torch_cairn._compile import helpers
from torch_cairn._compile.nodes import is_on_npu, value_of

_POINTWISE = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor
    ceil clamp_max clamp_min convert_element_type copysign cos cosh div eq erf erfc exp exp2 expm1
    floor fmod ge gt hypot isinf isnan le lgamma log log10 log1p log2 logical_and logical_not
    logical_or logical_xor lt maximum minimum mul ne neg pow reciprocal relu remainder round rsqrt
    sigmoid sign signbit sin sinh sqrt square sub tan tanh trunc where
    _unsafe_index _unsafe_masked_index
"""
_REDUCTIONS = "amax amin any argmax argmin max mean min prod sum var var_mean"
_MOVES = "cat clone constant_pad_nd copy repeat rev select_scatter slice_scatter"
_VIEWS = """
    alias expand permute reshape select slice split split_with_sizes squeeze unbind unsqueeze view
"""
_CONSTANTS = "full iota scalar_tensor"

# On integers these raise for a zero divisor or a negative exponent, or round another way.
_FOR_FLOATS = ("div", "fmod", "pow", "remainder")

_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)

_SHORT_FLOATS = (torch.float16, torch.bfloat16)

# Each gives its first argument's values, and differs only in strides or storage.
SAME_VALUES = (helpers.laid_out, helpers.moved, helpers.unchanged)


def _is_among(node: fx.Node, names: str) -> bool:
    op = node.target
    return (
        isinstance(op, OpOverload)
        and op.namespace in ("aten", "prims")
        and op._opname in names.split()
        and op in lowerings
        and op not in fallbacks
        and not op._schema.is_mutable
    )


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(value_of(node.args[0]), list | tuple) and is_view(node.all_input_nodes[0])
    return node.target in SAME_VALUES or _is_among(node, _VIEWS)


def is_constant(node: fx.Node) -> bool:
    return _is_among(node, _CONSTANTS)


def is_move(node: fx.Node) -> bool:
    """It computes nothing, so it is worth a kernel only beside an op that does."""
    return node.target is helpers.copy or _is_among(node, _MOVES)


def rounds_its_numbers(node: fx.Node) -> bool:
    """Eager mode makes them 16-bit values first, where a kernel would keep them as float32."""
    return _is_among(node, "add full scalar_tensor sub") and value_of(node).dtype in _SHORT_FLOATS


def _differs_from_eager(node: fx.Node) -> bool:
    if _is_among(node, "any"):  # Inductor's is always a bool
        return bool(value_of(node).dtype != torch.bool)
    if _is_among(node, "pow"):  # eager mode's is `rsqrt`, also at -0 and -inf
        return bool(node.args[1] == -0.5)
    if _is_among(node, "div mul") and (dtype := value_of(node).dtype) in _SHORT_FLOATS:
        # Inductor would round a wider factor, such as a float or size that changes, to 16 bits.
        return any(
            not isinstance(factor, torch.Tensor) or (factor.dim() == 0 and factor.dtype != dtype)
            for factor in map(value_of, node.all_input_nodes)
        )
    return False


def computes(node: fx.Node) -> bool:
    if _differs_from_eager(node):
        return False
    if _is_among(node, _REDUCTIONS):
        # A kernel's order of summing follows the strides, which level 2 rules out.
        return _C.get_deterministic_level() < 2
    if _is_among(node, _POINTWISE):
        is_for_floats = node.target._opname in _FOR_FLOATS  # type: ignore[union-attr]
        is_rounded = node.kwargs.get("rounding_mode") is not None
        return not is_for_floats or (value_of(node).is_floating_point() and not is_rounded)
    return node.target is helpers.fma


def fits_in_kernel(value: Any, is_input: bool) -> bool:
    if isinstance(value, torch.SymInt) or type(value) is int:
        return is_input
    return (
        isinstance(value, torch.Tensor)
        and (is_on_npu(value) or (is_input and value.is_cpu and value.dim() == 0))
        and value.layout == torch.strided
        and value.dtype in _DTYPES
        and not value.is_neg()
        and not any(type(size) is int and size == 0 for size in value.shape)
    )
