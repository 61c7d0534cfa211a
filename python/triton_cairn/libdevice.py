"""CUDA's libdevice, as kernels call it.

Each function first brings its operands to one type. Floats of under 32 bits, which CUDA's refuse,
are widened for the call and the result is rounded back.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import triton.language as tl
from triton.language import core
from triton.language.extra import libdevice as declared

from triton_cairn import formulas, primitives

Builtin = Callable[..., Any]
# Gives the type in which to compute, and the one to which a float result is rounded.
Typing = Callable[[Sequence[Any], Any], tuple[tl.dtype, tl.dtype]]


def _as_floats(operands: Sequence[Any], semantic: Any) -> tuple[tl.dtype, tl.dtype]:
    """Python's numbers, and integers, take the type of the floats beside them."""
    types = {each.dtype for each in operands if isinstance(each, tl.tensor)}
    floats = {dtype for dtype in types if dtype.is_floating()}
    if tl.float64 in floats:
        return tl.float64, tl.float64
    return tl.float32, floats.pop() if len(floats) == 1 else tl.float32


def _as_doubles(operands: Sequence[Any], semantic: Any) -> tuple[tl.dtype, tl.dtype]:
    return tl.float64, _as_floats(operands, semantic)[1]


def _as_power(operands: Sequence[Any], semantic: Any) -> tuple[tl.dtype, tl.dtype]:
    """float32 would lose the parity of a large integer exponent, and so the result's sign."""
    exponent = operands[1]
    if isinstance(exponent, tl.tensor):
        is_exact = not exponent.dtype.is_int()
    else:
        is_exact = abs(exponent) <= 2**24
    return (_as_floats if is_exact else _as_doubles)(operands, semantic)


def _as_integers(operands: Sequence[Any], semantic: Any) -> tuple[tl.dtype, tl.dtype]:
    tensors = [each for each in operands[:2] if isinstance(each, tl.tensor)]
    types = [each.dtype for each in tensors or map(semantic.to_tensor, operands)]
    if not all(dtype.is_int() for dtype in types):
        raise TypeError(f"expected integers, not {', '.join(map(str, types))}")
    return functools.reduce(semantic.integer_promote_impl, types, tl.int32), tl.float64


def _as(computed: tl.dtype, result: tl.dtype) -> Typing:
    return lambda operands, semantic: (computed, result)


def _function(name: str, count: int, typing: Typing, body: Any, *constants: Any) -> Builtin:
    """`body` is a primitive's symbol, or a formula, which takes `constants` after the operands."""

    def function(*given: Any, _semantic: Any = None, _generator: Any = None) -> tl.tensor:
        if len(given) != count:
            raise TypeError(f"libdevice.{name} takes {count} operands, not {len(given)}")
        values = [core._unwrap_if_constexpr(each) for each in given]
        computed, rounded = typing(values, _semantic)
        operands = [
            _semantic.cast(each, computed)
            if isinstance(each, tl.tensor)
            else _semantic.scalar_constant(each, computed)
            for each in values
        ]
        for index in 2 * list(range(1, count)):  # the first round finds the whole shape
            operands[0], operands[index] = _semantic.broadcast_impl_value(
                operands[0], operands[index]
            )
        if isinstance(body, str):
            result = primitives.call(body, *operands, _semantic=_semantic)
        else:
            result = _generator.call_JitFunction(body, [*operands, *constants], {})
        is_float = result.dtype.is_floating()
        return _semantic.cast(result, rounded) if is_float else result

    function.__name__ = function.__qualname__ = name
    builtin: Builtin = core.builtin(function)
    return builtin


def _unsupported(name: str) -> Builtin:
    def function(*given: Any, _semantic: Any = None) -> None:
        raise NotImplementedError(f"libdevice.{name} is not supported on npu")

    builtin: Builtin = core.builtin(function)
    return builtin


# Other names for a function. Every function rounds to nearest, and none has a faster form.
_SYNONYMS = {
    "nearbyint": "rint",
    "scalbn": "ldexp",
    "isfinited": "finitef",
    "reciprocal": "rcp_rn",
    "fast_dividef": "div_rn",
    **{f"{name}_rn": name for name in ("fma", "sqrt", "rsqrt")},
    **{
        f"fast_{name}f": name
        for name in ("sin", "cos", "tan", "tanh", "exp", "exp10", "log", "log2", "log10", "pow")
    },
}
_FLOATS = {"float": tl.float32, "double": tl.float64}
_INTEGERS = {"int": tl.int32, "uint": tl.uint32, "ll": tl.int64, "ull": tl.uint64}
_ROUNDINGS = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}

Row = tuple[Any, ...]  # the arguments of `_function`


def _float_rows() -> Iterator[Row]:
    for name in primitives.FLOAT_SYMBOLS.split():
        yield name, 1, _as_floats, name
    for name in primitives.FLOAT_PAIR_SYMBOLS.split():
        yield name, 2, _as_floats, name
    yield "fma", 3, _as_floats, "fma"
    yield "pow", 2, _as_power, "pow"
    for name in ("isnan", "isinf", "signbit", "ilogb", "rcbrt", "sinpi", "cospi", "erfinv", "relu"):
        yield name, 1, _as_floats, getattr(formulas, name)
    for name, count in ("rhypot", 2), ("norm3d", 3), ("rnorm3d", 3), ("norm4d", 4), ("rnorm4d", 4):
        yield name, count, _as_floats, getattr(formulas, name)
    for name in ("erfcx", "erfcinv", "normcdf", "normcdfinv", "cyl_bessel_i0", "cyl_bessel_i1"):
        yield name, 1, _as_doubles, getattr(formulas, name)
    yield "ldexp", 2, _as_doubles, formulas.ldexp
    yield "finitef", 1, _as_floats, formulas.isfinite
    yield "saturatef", 1, _as_floats, formulas.saturate
    yield "rcp_rn", 1, _as_floats, formulas.reciprocal
    yield "add_rn", 2, _as_floats, formulas.add
    yield "sub_rn", 2, _as_floats, formulas.subtract
    yield "mul_rn", 2, _as_floats, formulas.multiply
    yield "div_rn", 2, _as_floats, formulas.divide


def _integer_rows() -> Iterator[Row]:
    for name in ("popc", "clz", "ffs"):
        yield name, 1, _as_integers, formulas.count_bits, name
    yield "brev", 1, _as_integers, "brev"
    for name in ("mulhi", "mul24", "hadd", "rhadd", "hiloint2double"):
        yield name, 2, _as_integers, getattr(formulas, name)
    for name in ("sad", "byte_perm"):
        yield name, 3, _as_integers, getattr(formulas, name)


def _conversion_rows() -> Iterator[Row]:
    for float_name, float_type in _FLOATS.items():
        for name, dtype in _INTEGERS.items():
            yield f"{name}2{float_name}_rn", 1, _as(dtype, float_type), formulas.cast, float_type
            for suffix, rounding in _ROUNDINGS.items():
                whole = f"{float_name}2{name}_{suffix}"
                yield whole, 1, _as(float_type, float_type), formulas.to_integer, rounding, dtype
    yield "llrint", 1, _as_floats, formulas.to_integer, "rint", tl.int64
    yield "llround", 1, _as_floats, formulas.to_integer, "round", tl.int64
    yield "double2float_rn", 1, _as(tl.float64, tl.float32), formulas.cast, tl.float32
    yield "double2hiint", 1, _as_doubles, formulas.word_of_double, 32
    yield "double2loint", 1, _as_doubles, formulas.word_of_double, 0
    types = {**_FLOATS, **_INTEGERS, "longlong": tl.int64}
    for pair in ("int", "float"), ("uint", "float"), ("longlong", "double"):
        for old, new in pair, pair[::-1]:
            yield f"{old}_as_{new}", 1, _as(types[old], types[new]), formulas.bitcast, types[new]


def _functions() -> dict[str, Builtin]:
    rows = (*_float_rows(), *_integer_rows(), *_conversion_rows())
    functions = {row[0]: _function(*row) for row in rows}
    functions |= {synonym: functions[name] for synonym, name in _SYNONYMS.items()}
    functions["abs"] = tl.abs
    # A module may import a function that its kernels never call.
    missing = (name for name in vars(declared) if name[0] != "_" and name not in functions)
    return functions | {name: _unsupported(name) for name in missing}


_FUNCTIONS = _functions()
__all__ = list(_FUNCTIONS)


def __getattr__(name: str) -> Builtin:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    raise AttributeError(f"libdevice.{name} is not supported on npu")
