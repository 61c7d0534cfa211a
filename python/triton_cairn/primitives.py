"""The functions of libdevice that the translator knows, on operands that share one type."""

from typing import Any

import triton.language as tl
from triton.language import core

FLOAT_SYMBOLS = """
    exp exp2 exp10 expm1 log log2 log10 log1p sqrt rsqrt cbrt sin cos tan asin acos atan sinh cosh
    tanh asinh acosh atanh erf erfc lgamma tgamma floor ceil trunc rint round logb j0 j1 y0 y1
"""
FLOAT_PAIR_SYMBOLS = "atan2 hypot fmod remainder copysign nextafter fdim"


@core.builtin
def call(symbol: Any, *operands: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """The result has the operands' type, which is a float or an integer of 32 or 64 bits."""
    types = tuple(operand.dtype for operand in operands)
    symbols = {types: (core._unwrap_if_constexpr(symbol), types[0])}
    return core.extern_elementwise("", "", list(operands), symbols, True, _semantic=_semantic)
