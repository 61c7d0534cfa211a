"""The rest of libdevice, in Triton's language. `libdevice.py` gives these their operands' types."""

import math

import triton
import triton.language as tl

from triton_cairn.primitives import call

_PI = tl.constexpr(math.pi)
_ROOT_PI = tl.constexpr(math.sqrt(math.pi))
_ROOT_TWO = tl.constexpr(math.sqrt(2))
_INFINITY = tl.constexpr(math.inf)


@triton.jit
def isnan(x: tl.tensor) -> tl.tensor:
    return x != x


@triton.jit
def isinf(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) == _INFINITY


@triton.jit
def isfinite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < _INFINITY


@triton.jit
def signbit(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)
    return (bits < 0).to(tl.int32)


@triton.jit
def saturate(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, tl.minimum(x, 1.0), 0.0)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)


@triton.jit
def add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x + y


@triton.jit
def subtract(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x - y


@triton.jit
def multiply(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x / y


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return 1.0 / x


@triton.jit
def rcbrt(x: tl.tensor) -> tl.tensor:
    return 1.0 / call("cbrt", x)


@triton.jit
def rhypot(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return 1.0 / call("hypot", x, y)


@triton.jit
def norm3d(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return call("hypot", call("hypot", x, y), z)


@triton.jit
def rnorm3d(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return 1.0 / norm3d(x, y, z)


@triton.jit
def norm4d(x: tl.tensor, y: tl.tensor, z: tl.tensor, w: tl.tensor) -> tl.tensor:
    return call("hypot", call("hypot", x, y), call("hypot", z, w))


@triton.jit
def rnorm4d(x: tl.tensor, y: tl.tensor, z: tl.tensor, w: tl.tensor) -> tl.tensor:
    return 1.0 / norm4d(x, y, z, w)


@triton.jit
def sinpi(x: tl.tensor) -> tl.tensor:
    turn = x - 2 * call("rint", x / 2)  # exact, and within [-1, 1]
    size = tl.abs(turn)
    return call("copysign", call("sin", _PI * tl.minimum(size, 1 - size)), turn)


@triton.jit
def cospi(x: tl.tensor) -> tl.tensor:
    return call("sin", _PI * (0.5 - tl.abs(x - 2 * call("rint", x / 2))))


@triton.jit
def cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype)


@triton.jit
def bitcast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype, bitcast=True)


@triton.jit
def to_integer(x: tl.tensor, rounding: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Saturates, and takes NaN to 0."""
    lowest: tl.constexpr = dtype.get_int_min_value()
    highest: tl.constexpr = dtype.get_int_max_value()
    whole = call(rounding, x)
    is_low, is_high = whole < float(lowest), whole >= float(highest + 1)
    inside = tl.where(is_low | is_high | isnan(x), 0.0, whole).to(dtype)
    saturated = tl.where(is_low, tl.full([], lowest, dtype), tl.full([], highest, dtype))
    return tl.where(is_low | is_high, saturated, inside)


@triton.jit
def ilogb(x: tl.tensor) -> tl.tensor:
    return to_integer(call("logb", tl.where(isnan(x), 0.0, x)), "trunc", tl.int32)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent.to(tl.int64) + 1023) << 52).to(tl.float64, bitcast=True)


@triton.jit
def ldexp(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Takes float64. A step down stops 53 bits short of the denormals, so only the last rounds."""
    left = to_integer(exponent, "trunc", tl.int32)
    for _ in tl.static_range(2):
        step = tl.where(left > 1023, 1023, tl.where(left < -1022, -969, 0))
        x *= _power_of_two(step)
        left -= step
    return x * _power_of_two(tl.minimum(tl.maximum(left, -1022), 1023))


# The special functions take float64.


@triton.jit
def erfcx(x: tl.tensor) -> tl.tensor:
    square = x * x
    lost = tl.where(isinf(square), 0.0, call("fma", x, x, -square))
    near = call("exp", square) * (1 + lost) * call("erfc", x)
    fraction = x  # Laplace's continued fraction, from its innermost term
    for term in tl.static_range(10, 0, -1):
        fraction = x + (term / 2) / fraction
    return tl.where(x < 16, near, (1 / _ROOT_PI) / fraction)


@triton.jit
def _invert_erf(centre: tl.tensor, tail: tl.tensor) -> tl.tensor:
    """The x at which erf is `centre` and erfc is `tail`, by Newton's method on the smaller."""
    log_tail = call("log", tail)
    far = call("sqrt", -log_tail - call("log", -_PI * log_tail) / 2)
    x = tl.where(tail > 1e-4, call("erfinv", centre.to(tl.float32)).to(tl.float64), far)
    for _ in range(3):
        scaled = erfcx(x)
        by_centre = (centre - call("erf", x)) * call("exp", x * x)
        by_tail = (call("log", scaled) - x * x - log_tail) * scaled
        x += tl.where(centre < 0.5, by_centre, by_tail) * (_ROOT_PI / 2)
    return tl.where(tail == 0, _INFINITY, x)


@triton.jit
def erfinv(y: tl.tensor) -> tl.tensor:
    """Takes either float."""
    if y.dtype == tl.float64:
        x = call("copysign", _invert_erf(tl.abs(y), 1 - tl.abs(y)), y)
    else:
        x = call("erfinv", y)
    return x


@triton.jit
def erfcinv(y: tl.tensor) -> tl.tensor:
    return call("copysign", _invert_erf(tl.abs(1 - y), tl.where(y > 1, 2 - y, y)), 1 - y)


@triton.jit
def normcdf(x: tl.tensor) -> tl.tensor:
    return call("erfc", x / -_ROOT_TWO) / 2


@triton.jit
def normcdfinv(p: tl.tensor) -> tl.tensor:
    return -_ROOT_TWO * erfcinv(2 * p)


@triton.jit
def _bessel_i(x: tl.tensor, order: tl.constexpr) -> tl.tensor:
    """By the power series below 20 and the asymptotic one above, each summed from its last term."""
    size = tl.abs(x)
    near = tl.full(x.shape, 1, tl.float64)
    far = near
    for k in range(36, 0, -1):
        near = 1 + near * (size * size) / (4 * k * (k + order))
        far = 1 + far * ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size)
    if order == 1:
        near *= size / 2
    half = call("exp", size / 2)  # the whole would overflow before the result does
    far = tl.where(isinf(half), half, half * far / call("sqrt", 2 * _PI * size) * half)
    return tl.where(size < 20, near, far)


@triton.jit
def cyl_bessel_i0(x: tl.tensor) -> tl.tensor:
    return _bessel_i(x, 0)


@triton.jit
def cyl_bessel_i1(x: tl.tensor) -> tl.tensor:
    return call("copysign", _bessel_i(x, 1), x)


# These take integers of 32 or 64 bits.


@triton.jit
def count_bits(x: tl.tensor, symbol: tl.constexpr) -> tl.tensor:
    return call(symbol, x).to(tl.int32)


@triton.jit
def mulhi(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    unsigned: tl.constexpr = tl.uint64 if x.dtype.primitive_bitwidth == 64 else tl.uint32
    high = tl.umulhi(x.to(unsigned), y.to(unsigned)).to(x.dtype)
    if x.dtype.is_int_signed():
        high = tl.sub(high, tl.where(x < 0, y, 0), sanitize_overflow=False)
        high = tl.sub(high, tl.where(y < 0, x, 0), sanitize_overflow=False)
    return high


@triton.jit
def mul24(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.mul(x << 8 >> 8, y << 8 >> 8, sanitize_overflow=False)


@triton.jit
def hadd(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x & y) + ((x ^ y) >> 1)


@triton.jit
def rhadd(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x | y) - ((x ^ y) >> 1)


@triton.jit
def sad(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return (tl.abs(x.to(tl.int64) - y.to(tl.int64)) + z.to(tl.int64)).to(x.dtype)


@triton.jit
def _concatenate(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return high.to(tl.uint32).to(tl.uint64) << 32 | low.to(tl.uint32).to(tl.uint64)


@triton.jit
def byte_perm(x: tl.tensor, y: tl.tensor, selector: tl.tensor) -> tl.tensor:
    both = _concatenate(y, x)
    picked = tl.zeros_like(both)
    for place in tl.static_range(4):
        byte = (selector >> 4 * place & 7).to(tl.uint64)
        picked |= (both >> 8 * byte & 255) << 8 * place
    return picked.to(x.dtype)


@triton.jit
def hiloint2double(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return _concatenate(high, low).to(tl.float64, bitcast=True)


@triton.jit
def word_of_double(x: tl.tensor, shift: tl.constexpr) -> tl.tensor:
    """Takes float64."""
    return (x.to(tl.int64, bitcast=True) >> shift).to(tl.int32)
