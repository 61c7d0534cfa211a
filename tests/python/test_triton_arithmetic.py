"""Triton's integers, floats, casts and random numbers, against Python's and PyTorch's."""

import itertools
import math
import random

import pytest
import torch

from support import FLOATS, assert_same_bits, sample
from triton_support import after, assert_puts, put, tl, triton

INTEGERS = [getattr(torch, f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("", "u")]
FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2]


def wrapped(value, dtype):
    limits = torch.iinfo(dtype)
    return (value - limits.min) % (1 << limits.bits) + limits.min


def divided(left, right):
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


@triton.jit
def integer_ops(out, x, y, divisors, shifts):
    i = tl.arange(0, 128)
    a, b, divisor, shift = (
        tl.load(x + i),
        tl.load(y + i),
        tl.load(divisors + i),
        tl.load(shifts + i),
    )
    out = put(put(put(put(out, a + b), a - b), a * b), -a)
    out = put(put(put(put(out, a & b), a | b), a ^ b), ~a)
    out = put(put(put(put(out, a // divisor), a % divisor), a << shift), a >> shift)
    out = put(put(put(out, tl.minimum(a, b)), tl.maximum(a, b)), tl.abs(a))
    out = put(put(put(put(out, a < b), a >= b), a == b), a * b > a)
    out = put(put(put(out, a.to(tl.int8)), a.to(tl.uint16)), a.to(tl.int1))
    out = put(out, a.to(tl.float64).to(tl.int64, bitcast=True))
    out = put(put(put(out, tl.max(a)), tl.min(a)), tl.sum(a, dtype=a.dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_at_their_own_width(dtype):
    low, high, draws = torch.iinfo(dtype).min, torch.iinfo(dtype).max, random.Random(0)
    edges = [wrapped(n, dtype) for n in (low, low + 1, -1, 0, 1, 7, high // 2 + 1, high)]
    pairs = [*itertools.product(edges, edges)]
    pairs += [(draws.randint(low, high), draws.randint(low, high) >> n % 7) for n in range(64)]
    rows = [
        (a, b, 3 if b == 0 or (a, b) == (low, -1) else b, n % (8 * dtype.itemsize))
        for n, (a, b) in enumerate(pairs)
    ]

    def results(a, b, divisor, shift):
        own = [a + b, a - b, a * b, -a, a & b, a | b, a ^ b, ~a]
        own += [divided(a, divisor), a - divided(a, divisor) * divisor, a << shift, a >> shift]
        own += [min(a, b), max(a, b), abs(a), a < b, a >= b, a == b, wrapped(a * b, dtype) > a]
        casts = [wrapped(a, torch.int8), wrapped(a, torch.uint16), int(a != 0)]
        bits = torch.tensor(float(a), dtype=torch.float64).view(torch.int64).item()
        return [*(wrapped(wrapped(n, dtype), torch.int64) for n in own), *casts, bits]

    columns = list(zip(*rows, strict=True))
    totals = [wrapped(wrapped(fold(columns[0]), dtype), torch.int64) for fold in (max, min, sum)]
    expected = [*torch.tensor([results(*row) for row in rows]).T, *totals]
    assert_puts(expected, integer_ops, *(torch.tensor(own, dtype=dtype) for own in columns))


@triton.jit(do_not_specialize=["left", "right"])
def undefined_results(x, y, out, left, right):
    i = tl.arange(0, 16)
    a, b = tl.load(x + i), tl.load(y + i)
    out = put(put(out, a // b), a % b)
    out = put(put(out, a.to(tl.uint32) // b.to(tl.uint32)), (a << b) + (a >> b))
    out = put(put(out, (left + i) // right), (left + i) % right)
    out = put(put(out, left // right), left % right)
    tl.store(out, tl.sum(tl.load(x + i % right, right > 0, other=0)))


@pytest.mark.parametrize(("left", "right"), [(5, 0), (-(2**31), -1)])
def test_division_that_would_trap_spoils_only_its_own_element(left, right):
    x, y = torch.tensor([left, 17] * 8).int(), torch.tensor([right, 5] * 8).int()
    out = after(undefined_results, (1,), x, y, torch.ones(99).int(), left, right)[2]
    assert out[:48].view(3, 16)[:, 1::2].tolist() == [[3] * 8, [2] * 8, [3] * 8]
    assert out[-1] == 0


@triton.jit
def float_ops(out, x, y):
    i = tl.arange(0, 256)
    a, b = tl.load(x + i), tl.load(y + i)
    out = put(put(put(put(out, a + b), a - b), a * b), (a / b).to(a.dtype))
    out = put(put(put(out, -a), tl.abs(a)), (a % b).to(a.dtype))
    out = put(put(out, tl.minimum(a, b)), tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL))
    out = put(put(put(put(out, a < b), a >= b), a == b), a != b)
    out = put(put(out, tl.where(a > 0, a, b)), a.to(tl.int1))
    out = put(out, tl.where(tl.abs(a) < 1000, a, 0).to(tl.int32))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_round_to_their_own_width(dtype):
    a, b = sample((256,), dtype, special=True), sample((256,), dtype, special=True)
    remainder = a.double().fmod(b.double())
    expected = [a + b, a - b, a * b, a / b, -a, a.abs(), remainder, a.fmin(b), a.maximum(b)]
    expected += [a < b, a >= b, a == b, a != b, a.where(a > 0, b), a.bool()]
    assert_puts([*expected, a.where(a.abs() < 1000, 0).int()], float_ops, a, b)


@triton.jit
def functions(out, x):
    a = tl.load(x + tl.arange(0, 256))
    out = put(put(put(put(out, tl.exp(a)), tl.exp2(a)), tl.log(a)), tl.log2(a))
    out = put(put(put(put(out, tl.sin(a)), tl.cos(a)), tl.erf(a)), tl.sigmoid(a))
    out = put(put(put(put(out, tl.sqrt(a)), tl.rsqrt(a)), tl.floor(a)), tl.ceil(a))
    out = put(put(out, tl.fma(a, a, a)), tl.clamp(a, -1, 2, propagate_nan=tl.PropagateNan.ALL))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
def test_the_languages_own_functions(dtype, tolerance):
    x = sample((256,), dtype, special=True)
    x[x == 100] = -200
    a = x.double()
    names = "exp exp2 log log2 sin cos erf sigmoid sqrt rsqrt floor ceil"
    expected = [*(getattr(a, name)() for name in names.split()), a * a + a, a.clamp(-1, 2)]
    assert_puts(expected, functions, x, tolerance=tolerance)


@triton.jit
def convert(x, out, ROUNDING: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty, fp_downcast_rounding=ROUNDING))


def converted(x, dtype, rounding=None):
    out = torch.empty(x.shape, dtype=dtype, device="npu")
    convert[(len(x) // 256,)](x.npu(), out, rounding)
    return out.cpu().float()


def every_value(dtype):
    bits = torch.arange(1 << 8 * dtype.itemsize)
    return bits.to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FLOAT8S], ids=str)
def test_every_narrow_float_widens_exactly_and_ties_round_to_even(dtype):
    values = every_value(dtype).float()
    assert_same_bits(converted(every_value(dtype), torch.float32), values)
    finite = values.nan_to_num(0, 0, 0).sort().values.double()
    ties = ((finite + finite.roll(1)) / 2).float()
    around = [ties.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf)]
    x = torch.cat([values.where(~values.isinf(), 0), ties, *around])
    assert_same_bits(converted(x, dtype), x.to(dtype).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_cast_may_round_towards_zero(dtype):
    x = torch.randn(1024) * torch.logspace(-9, 4, 1024)
    nearest = x.to(dtype)
    expected = nearest.where(nearest.float().abs() <= x.abs(), nearest.nextafter(0 * nearest))
    assert_same_bits(converted(x, dtype, "rtz"), expected.float())


@triton.jit
def scalars(out, flag, small, large, huge, ratio, precise: tl.float64, absent):
    out = put(put(put(out, tl.where(flag, small, -small)), large + 1), huge >> 60)
    out = put(put(out, ratio), precise)
    if absent is None:
        out = put(out, tl.umulhi(small.to(tl.uint32), tl.full((), 1 << 31, tl.uint32)))


def test_scalar_arguments_keep_their_types():
    expected = [7, 2**40 + 1, 15, torch.tensor(0.1), torch.tensor(0.1, dtype=torch.float64)]
    assert_puts([*expected, 2**31 - 4], scalars, False, -7, 2**40, 2**64 - 1, 0.1, 0.1, None)


def philox(counter, key):
    """Philox 4x32, with 10 rounds."""
    word = 1 << 32
    (a, b, c, d), (low_key, high_key) = counter, key
    for _ in range(10):
        first, second = divmod(0xD2511F53 * a, word), divmod(0xCD9E8D57 * c, word)
        a, b, c, d = second[0] ^ b ^ low_key, second[1], first[0] ^ d ^ high_key, first[1]
        low_key, high_key = (low_key + 0x9E3779B9) % word, (high_key + 0xBB67AE85) % word
    return a, b, c, d


@triton.jit
def draws(out, seed, start):
    i = start + tl.arange(0, 64)
    out = put(out, tl.randint(seed, i).to(tl.uint32))
    out = put(put(out, tl.rand(seed, i)), tl.randn(seed, i))


def test_random_numbers_are_philoxs():
    assert philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    seed, start = 0x1234_5678_9ABC_DEF1, 2**32 - 30
    key = seed % 2**32, seed >> 32
    words = torch.tensor(
        [philox((n % 2**32, n >> 32, 0, 0), key) for n in range(start, start + 64)]
    )
    uniform = words.minimum(2**32 - 1 - words).double() / 2**31
    normal = (-2 * uniform[:, 0].log()).sqrt() * (2 * math.pi * uniform[:, 1]).cos()
    out = after(draws, (1,), torch.zeros(3, 64, dtype=torch.float64), seed, start)[0]
    assert torch.equal(out[0].long(), words[:, 0])
    torch.testing.assert_close(out[1], uniform[:, 0], rtol=3e-7, atol=0)
    torch.testing.assert_close(out[2], normal, rtol=1e-5, atol=1e-5)
