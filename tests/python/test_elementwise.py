"""Native elementwise ops against PyTorch's CPU."""

import itertools
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from support import DTYPES, FLOATS, INTEGERS, assert_native_agrees, on_npu, sample, with_gradients

NUMBERS = FLOATS + INTEGERS
BITS = [*INTEGERS, torch.bool]


def named(dtypes, names):
    return {name: (getattr(torch, name), dtypes) for name in names.split()}


def nonzero(y):
    return y if y.is_floating_point() else y + (y == 0)


UNARY = {
    **named(NUMBERS, "abs neg relu"),
    **named(FLOATS, "floor ceil round trunc"),
    **named(DTYPES, "sign reciprocal sqrt rsqrt exp expm1 log log1p sin cos tanh erf sigmoid"),
    **named(DTYPES, "isnan logical_not"),
    **named(BITS, "bitwise_not"),
    "silu": (F.silu, FLOATS),
    # The CPU's own kernels disagree about infinity.
    "gelu": (lambda x: F.gelu(x.clamp(-99, 99)), FLOATS),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), FLOATS),
    "leaky_relu": (lambda x: F.leaky_relu(x, 0.3), FLOATS),
    "clamp": (lambda x: (x.clamp(1, 3), x.clamp(max=2), x.clamp_min(0.5)), NUMBERS),
    "powers": (lambda x: [x**p for p in (1, 2, 3, 5)], NUMBERS),
    "real_powers": (lambda x: [x**p for p in (-1, -2, 1.5)] + [2**x], FLOATS),
    "numbers": (lambda x: (x + 2, x * 0.1, 3 - x, x / 7, x == 1, x < 0.5), NUMBERS),
    "in_place": (lambda x: x.clone().mul_(2).add_(1).clamp_(max=5), NUMBERS),
}

BINARY = {
    **named(DTYPES, "add mul div maximum minimum eq ne lt le gt ge"),
    **named(DTYPES, "logical_and logical_or logical_xor"),
    **named(NUMBERS, "sub"),
    **named(BITS, "bitwise_and bitwise_or bitwise_xor"),
    "pow": (torch.pow, NUMBERS),
    "alpha": (lambda x, y: (x.add(y, alpha=2), x.sub(y, alpha=4)), NUMBERS),
    "floor_divide": (lambda x, y: x // nonzero(y), FLOATS[:2] + INTEGERS),
    "trunc_divide": (lambda x, y: x.div(nonzero(y), rounding_mode="trunc"), FLOATS[:2] + INTEGERS),
    "remainder": (
        lambda x, y: x % nonzero((y * 4).round() if y.is_floating_point() else y),
        NUMBERS,
    ),
    "where": (lambda x, y: (torch.where(x > y, x, y), x.masked_fill(x < y, 1)), DTYPES),
    "clamp": (lambda x, y: x.clamp(y, y + 1), NUMBERS),
    "lerp": (lambda x, y: (x.lerp(y, 0.25), x.lerp(y, 0.75)), FLOATS),
    "addcmul": (lambda x, y: x.addcmul(y, y, value=2), NUMBERS),
    "addcdiv": (lambda x, y: x.addcdiv(x, y, value=-0.5), FLOATS),
}


def layouts(dtype):
    yield from (sample(shape, dtype, True) for shape in [(), (0, 3), (1,), (37, 131), (50021,)])
    yield sample((40, 33), dtype, True).t()
    yield sample((9, 40), dtype, True)[1::2, 3::3]
    yield sample((7, 1), dtype, True).expand(3, 7, 19)
    yield sample((2, 5, 3, 4), dtype, True).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    function, dtypes = UNARY[name]
    for dtype in dtypes:
        for x in layouts(dtype):
            assert_native_agrees(function, x)


@pytest.mark.parametrize("name", BINARY)
def test_binary(name):
    function, dtypes = BINARY[name]
    for dtype in dtypes:
        for x in layouts(dtype):
            for shape in (x.shape, x.shape[-1:], (*x.shape[:-1], 1)[: x.dim()]):
                assert_native_agrees(function, x, sample(shape, dtype, True))


@pytest.mark.parametrize("function", [operator.add, operator.mul, operator.truediv, operator.lt])
def test_promotion(function):
    for first, second in itertools.product(DTYPES, DTYPES):
        for shapes in [((9,), (9,)), ((9,), ()), ((), ())]:
            assert_native_agrees(function, sample(shapes[0], first), sample(shapes[1], second))
    for dtype, number in itertools.product(DTYPES, [True, 3, 0.1, torch.tensor(2.5).double()]):
        for shape in [(9,), ()]:
            x = sample(shape, dtype)
            torch.testing.assert_close(function(x.npu(), number).cpu(), function(x, number))


@pytest.mark.parametrize("dtype", FLOATS)
def test_basic_arithmetic_is_exact(dtype):
    x, y = sample((5000,), dtype, True), sample((5000,), dtype, True)
    assert_native_agrees(
        lambda x, y: (x + y, x * y, x / y, x / 101, x + 0.1, x * 0.1, x / -0.0),
        x,
        y,
        rtol=0,
        atol=0,
    )


def test_conversions_are_exact():
    for source, target in itertools.product(DTYPES, DTYPES):
        special = target.is_floating_point or target == torch.bool
        x = sample((7, 131), source, special)
        if not special and source.is_floating_point:
            x = x.abs()
        assert_native_agrees(lambda x, to=target: (x.to(to), x.t().to(to)), x, rtol=0, atol=0)


def test_the_default_dtype_is_respected():
    x = torch.arange(5)
    torch.set_default_dtype(torch.float64)
    try:
        for function in (torch.sin, lambda x: x / 3, lambda x: x * 0.1):
            torch.testing.assert_close(function(x.npu()).cpu(), function(x))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "name", ["tanh", "sigmoid", "relu", "silu", "gelu", "gelu_tanh", "leaky_relu"]
)
def test_activation_gradients(name, dtype):
    loose = {"atol": 2e-2, "rtol": 2e-2} if dtype.itemsize == 2 else {}
    assert_native_agrees(with_gradients(UNARY[name][0]), sample((33, 70), dtype), **loose)


@st.composite
def strided_pairs(draw):
    shape = draw(st.lists(st.integers(1, 5), max_size=5))

    def view():
        own = [draw(st.sampled_from([size, size, 1])) for size in shape]
        order = draw(st.permutations(range(len(own))))
        step = draw(st.integers(1, 2))
        base = sample([own[axis] * step for axis in order])[(slice(None, None, step),) * len(own)]
        return base.permute([order.index(axis) for axis in range(len(own))])

    return view(), view()


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(strided_pairs())
def test_outputs_are_laid_out_as_on_the_cpu(pair):
    actual, expected = torch.add(*on_npu(pair)), torch.add(*pair)
    assert torch.equal(actual.cpu(), expected)
    for size, stride, wanted in zip(actual.shape, actual.stride(), expected.stride(), strict=True):
        assert size == 1 or stride == wanted


def test_out_arguments_are_resized_converted_and_kept():
    x = sample((4, 5))
    for out in (torch.empty(0), torch.empty(5, 4).t(), torch.empty(4, 5, dtype=torch.float64)):
        placed = on_npu(out)
        assert torch.add(x.npu(), 1, out=placed) is placed
        torch.testing.assert_close(placed.cpu(), torch.add(x, 1, out=out))
