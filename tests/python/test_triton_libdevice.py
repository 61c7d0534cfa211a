"""libdevice in Triton's kernels, against PyTorch's CPU in float64 and Python's integers."""

import math

import pytest
import torch

from support import import_triton

triton, tl = import_triton()

from triton.language.extra import libdevice  # noqa: E402
from triton.language.extra.cuda import libdevice as cuda_libdevice  # noqa: E402
from triton.language.extra.cuda.libdevice import jn, rsqrt  # noqa: E402

SIZE = tl.constexpr(64)
EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 1e-30, 1e-5, 0.99999, 15.9, 16.1, -9.0]
EDGES += [19.9, 20.1, -35.0, 80.0, 1e10, math.inf, -math.inf, math.nan]
special = torch.special


@triton.jit
def apply(NAMES: tl.constexpr, inputs, out):
    at = tl.arange(0, SIZE)
    operands = [tl.load(each + at) for each in inputs]
    for index in tl.static_range(len(NAMES)):
        tl.store(out + index * SIZE + at, getattr(libdevice, NAMES[index])(*operands))


def results_of(names, *inputs, dtype=torch.float64):
    out = torch.zeros(len(names), SIZE.value, dtype=dtype, device="npu")
    apply[(1,)](tuple(names), tuple(each.npu() for each in inputs), out)
    return dict(zip(names, out.cpu(), strict=True))


def floats(dtype):
    spread = torch.randn(SIZE.value - len(EDGES), dtype=torch.float64)
    return torch.cat([torch.tensor(EDGES, dtype=torch.float64), spread]).to(dtype)


def assert_all_close(references, *inputs, rtol, atol=0):
    actual = results_of(list(references), *inputs)
    wide = [each.double() for each in inputs]
    expected = {name: own(*wide).to(inputs[0].dtype).double() for name, own in references.items()}
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def cbrt(x):
    return x.abs().pow(1 / 3).copysign(x)


def bessel(function):
    """PyTorch's gives NaN where the function is infinite."""
    return lambda x: torch.where(x.isinf(), function(x.sign() * 1e3), function(x))


PYTORCHS = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh
    tanh asinh acosh atanh erf erfc erfinv floor ceil trunc abs isnan isinf"""
UNARY = {name: getattr(torch, name) for name in PYTORCHS.split()} | {
    "exp10": lambda x: 10**x,
    "cbrt": cbrt,
    "rcbrt": lambda x: 1 / cbrt(x),
    "nearbyint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "finitef": torch.isfinite,
    "saturatef": lambda x: x.nan_to_num().clamp(0, 1),
    "rcp_rn": torch.reciprocal,
    "sqrt_rn": torch.sqrt,
    "fast_expf": torch.exp,
    "fast_tanhf": torch.tanh,
    "erfcx": special.erfcx,
    "normcdf": lambda x: special.log_ndtr(x).exp(),
    "normcdfinv": special.ndtri,
    "erfcinv": lambda y: special.ndtri(y / 2) / -math.sqrt(2),
    "cyl_bessel_i0": bessel(special.i0),
    "cyl_bessel_i1": bessel(special.i1),
}
BINARY = {name: getattr(torch, name) for name in ("atan2", "hypot", "fmod", "pow")} | {
    "add_rn": torch.add,
    "sub_rn": torch.sub,
    "mul_rn": torch.mul,
    "div_rn": torch.div,
    "rhypot": lambda x, y: 1 / torch.hypot(x, y),
    "fdim": lambda x, y: torch.where(x <= y, 0, x - y),
}


@pytest.mark.parametrize(
    ("dtype", "rtol"), [(torch.float32, 1e-6), (torch.float64, 1e-12)], ids=str
)
def test_functions_of_floats(dtype, rtol):
    x = floats(dtype)
    assert_all_close(UNARY, x, rtol=rtol, atol=torch.finfo(dtype).tiny)
    assert_all_close(BINARY, x, x.roll(7), rtol=rtol, atol=torch.finfo(dtype).tiny)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_floats_are_widened_and_the_result_is_rounded_back(dtype):
    x = floats(dtype)
    references = {name: UNARY[name] for name in ("tanh", "rsqrt", "isinf", "erfcx")}
    assert_all_close(references, x, rtol=0)


def test_angles_in_half_turns_are_exact_at_their_zeros():
    x = torch.arange(-32, 32, dtype=torch.float64) / 8
    actual = results_of(["sinpi", "cospi"], x + 2.0**40)
    expected = {"sinpi": (x * math.pi).sin(), "cospi": (x * math.pi).cos()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-15)
    assert not actual["sinpi"][::8].any()
    assert not actual["cospi"][4::8].any()


def test_functions_of_three_and_four_floats():
    x, y, z, w = torch.randn(4, SIZE.value)

    def norm(*parts):
        return torch.stack(parts).norm(dim=0)

    references = {"fma_rn": lambda x, y, z: x * y + z, "rnorm3d": lambda *parts: 1 / norm(*parts)}
    assert_all_close(references | {"norm3d": norm}, x, y, z, rtol=1e-6)
    assert_all_close({"norm4d": norm, "rnorm4d": references["rnorm3d"]}, x, y, z, w, rtol=1e-6)


def test_integer_exponents():
    def ldexp(x, exponent):
        try:
            return math.ldexp(x, exponent)
        except OverflowError:
            return math.copysign(math.inf, x)

    exponents = torch.tensor([0, 3, -2, 1030, -1070, 2050, -(2**31), 2**24 + 1] * 8).int()
    x = torch.tensor([1.3, -1.0, 5e-324, 1.7e308, -0.0, 1e-30, 2.5, math.inf], dtype=torch.float64)
    x = x.repeat_interleave(8)
    expected = list(map(ldexp, x.tolist(), exponents.tolist()))
    assert results_of(["scalbn"], x, exponents)["scalbn"].tolist() == expected
    assert_all_close({"pow": torch.pow}, x.float(), exponents, rtol=1e-6)


def test_floats_become_integers_by_each_rounding_and_saturate():
    x = floats(torch.float32)
    x[-3:] = torch.tensor([2.0**31, -(2.0**31), 3e9])

    def convert(rounding, low, high):
        def one(value):
            return 0 if math.isnan(value) else rounding(max(low, min(high, value)))

        return [one(value) for value in x.tolist()]

    int32, int64 = (-(2**31), 2**31 - 1), (-(2**63), 2**63 - 1)
    expected = {
        "float2int_rn": convert(round, *int32),
        "float2int_rd": convert(math.floor, *int32),
        "float2uint_ru": convert(math.ceil, 0, 2**32 - 1),
        "double2ll_rz": convert(math.trunc, *int64),
        "llrint": convert(round, *int64),
        "signbit": x.signbit().tolist(),
        "float_as_int": x.view(torch.int32).tolist(),
        "double2hiint": x.double().view(torch.int32)[1::2].tolist(),
        "double2loint": x.double().view(torch.int32)[::2].tolist(),
        "ilogb": torch.where(x.isinf(), int32[1], x.frexp().exponent - 1)
        .masked_fill((x == 0) | x.isnan(), int32[0])
        .tolist(),
    }
    actual = results_of(list(expected), x, dtype=torch.int64)
    assert {name: values.tolist() for name, values in actual.items()} == expected


@pytest.mark.parametrize(("dtype", "bits"), [(torch.int32, 32), (torch.int64, 64)], ids=str)
def test_functions_of_integers(dtype, bits):
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min, limits.max, [SIZE.value], dtype=dtype)
    x[:5] = torch.tensor([0, 1, -1, limits.min, limits.max])

    def digits(value):
        return f"{value % 2**bits:0{bits}b}"

    def signed(value, width=bits):
        return (value + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)

    def check(references, *inputs):
        actual = results_of(list(references), *inputs, dtype=torch.int64)
        for name, reference in references.items():
            expected = list(map(reference, *(each.tolist() for each in inputs)))
            assert actual[name].tolist() == expected, name

    def byte_perm(low, high, selector):
        both = low.to_bytes(4, "little", signed=True) + high.to_bytes(4, "little", signed=True)
        return signed(sum(both[selector >> 4 * place & 7] << 8 * place for place in range(4)))

    unary = {
        "popc": lambda a: digits(a).count("1"),
        "clz": lambda a: bits - len(digits(a).lstrip("0")),
        "ffs": lambda a: digits(a)[::-1].find("1") + 1,
        "brev": lambda a: signed(int(digits(a)[::-1], 2)),
    }
    binary = {
        "mulhi": lambda a, b: a * b >> bits,
        "hadd": lambda a, b: a + b >> 1,
        "rhadd": lambda a, b: a + b + 1 >> 1,
    }
    check(unary, x)
    if bits == 32:
        binary["mul24"] = lambda a, b: signed(signed(a, 24) * signed(b, 24))
        ternary = {"sad": lambda a, b, c: signed(abs(a - b) + c), "byte_perm": byte_perm}
        check(ternary, x, x.roll(1), x.roll(2))
    check(binary, x, x.roll(1))


def test_each_way_to_name_a_function_works_and_numbers_take_the_floats_type():
    @triton.jit
    def mixed(x, out):
        at = tl.arange(0, 4)
        column = tl.load(x + at)[:, None]
        powers = cuda_libdevice.pow(0.1, column) + tl.extra.libdevice.pow(column, at[None, :])
        bits = libdevice.hiloint2double(0x40000000, 0) + libdevice.int_as_float(0x3F800000)
        tl.store(out + at[:, None] * 4 + at, powers * rsqrt(column) + bits)

    x, out = torch.rand(4, 1).double() + 1, torch.zeros(4, 4, dtype=torch.float64, device="npu")
    mixed[(1,)](x.npu(), out)
    expected = (0.1**x + x ** torch.arange(4)) * x.rsqrt() + 3
    torch.testing.assert_close(out.cpu(), expected, rtol=1e-14, atol=0)


def test_a_function_that_is_unsupported_or_misused_says_so():
    @triton.jit
    def bessel_of(x):
        tl.store(x, jn(2, tl.load(x)))

    x = torch.ones(SIZE.value)
    with pytest.raises(triton.CompilationError, match=r"libdevice\.jn is not supported on npu"):
        bessel_of[(1,)](x.npu())
    with pytest.raises(triton.CompilationError, match=r"libdevice\.add_rz is not supported"):
        results_of(["add_rz"], x, x)
    with pytest.raises(triton.CompilationError, match=r"libdevice\.pow takes 2 operands, not 1"):
        results_of(["pow"], x)
    with pytest.raises(triton.CompilationError, match="expected integers, not fp32"):
        results_of(["popc"], x)
