"""Activations and the rarer elementwise functions, against PyTorch's CPU in float64."""

import itertools
import math
import operator

import pytest
import torch
from torch.nn import functional as F

from support import (
    FLOATS,
    INTEGERS,
    assert_native_agrees,
    assert_replay_is_eager,
    assert_same_bits,
    no_host_calls,
    on_cpu,
    on_npu,
    sample,
    with_gradients,
)


def from_module(module, names):
    return {name: getattr(module, name) for name in names.split()}


ACTIVATIONS = {
    **from_module(F, "hardswish hardsigmoid hardtanh relu6 softplus logsigmoid elu selu mish"),
    **from_module(F, "hardshrink softshrink"),
    "narrow_hardtanh": lambda x: F.hardtanh(x, -0.25, 2.5),
    "steep_softplus": lambda x: F.softplus(x, 2, 3),
    "celu": lambda x: F.celu(x, 0.75),
    "elu_in_place": lambda x: F.elu(x.clone(), 1.5, inplace=True),
    "rrelu": F.rrelu,
    "threshold": lambda x: F.threshold(x, 0.5, -7),
    "logit": torch.logit,
    "bounded_logit": lambda x: x.logit(0.125),
}
UNARY = {
    **ACTIVATIONS,
    **from_module(torch, "tan asin acos atan sinh cosh asinh acosh atanh exp2 log2 log10 erfc"),
    **from_module(torch, "expm1 log1p erfinv lgamma digamma frac nan_to_num"),
    **from_module(torch, "signbit isposinf isneginf"),
    "entr": torch.special.entr,
    "given_nan_to_num": lambda x: x.nan_to_num(1, 2, -3),
}
BINARY = {
    **from_module(torch, "atan2 hypot xlogy logaddexp logaddexp2 copysign fmax fmin heaviside"),
    "xlog1py": torch.special.xlog1py,
    "prelu": lambda x, y: torch.ops.aten._prelu_kernel(x, y),
    "glu": lambda x, y: F.glu(torch.stack([x, y]), 0),
}
# Relative to the result, except near the roots of those that get there by subtracting.
TOLERANCES = {torch.float64: 4e-15, torch.float32: 7e-7, torch.float16: 1e-3, torch.bfloat16: 8e-3}
CANCELLING = ("logaddexp", "logaddexp2", "logit", "bounded_logit", "digamma", "lgamma")


def edges(dtype):
    """Special values, and each side of the places where a function changes its formula."""
    limits = torch.finfo(dtype)
    sizes = [0, 1e-7, 0.125, 0.25, 0.5, 1 - limits.eps, 1, 1 + limits.eps, 2, 2.5, 3, 6, 20, 41, 80]
    sizes += [6e4, limits.tiny * 8, limits.max / 1e3, math.inf, math.nan]
    return torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float64).to(dtype)


def assert_accurate(name, function, *arguments):
    dtype, placed = arguments[0].dtype, on_npu(arguments)
    with no_host_calls():
        actual = function(*placed).cpu()
    exact = arguments if name == "nan_to_num" else [argument.double() for argument in arguments]
    expected = function(*exact).to(actual.dtype)
    rtol = TOLERANCES[dtype]
    atol = rtol if name in CANCELLING else torch.finfo(dtype).tiny
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    if name not in ("fmax", "fmin", "softshrink"):  # the CPU gives either zero there
        zeros = (actual == 0) & (function(*exact) == 0)
        assert torch.equal(actual[zeros].signbit(), expected[zeros].signbit())


@pytest.mark.parametrize("name", UNARY)
def test_a_function_keeps_its_accuracy_and_special_values(name):
    for dtype in FLOATS:
        x = torch.cat([edges(dtype), sample((999,), dtype), sample((999,), dtype) / 5])
        if (name, dtype) == ("digamma", torch.float64):
            x = x.abs()  # the CPU's loses digits near the poles
        if (name, dtype) != ("erfinv", torch.float64):
            assert_accurate(name, UNARY[name], x)


@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_keeps_its_accuracy_and_special_values(name):
    for dtype in FLOATS:
        x, y = torch.cartesian_prod(edges(dtype), edges(dtype)).unbind(1)
        assert_accurate(name, BINARY[name], x, y)
        assert_accurate(name, BINARY[name], *sample((2, 999), dtype))


def test_hyperbolic_functions_reach_the_top_of_the_range():
    x = torch.tensor([89.4, -89.4, 89.5])
    for name in ("sinh", "cosh"):
        assert_accurate(name, UNARY[name], x)


def test_whole_logarithms_and_powers_are_exact():
    powers = torch.arange(-20.0, 21)
    assert_same_bits(powers.npu().exp2().log2(), powers)
    assert_same_bits((10 ** powers[20:30].double()).float().npu().log10(), powers[20:30])


def varied_layouts():
    yield from (sample(shape) for shape in [(), (0, 3), (37, 131)])
    yield sample((40, 33)).t()
    yield sample((9, 40))[1::2, 3::3]
    yield sample((2, 5, 3, 4)).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", UNARY)
def test_a_result_is_laid_out_as_on_the_cpu(name):
    for x in varied_layouts():
        actual, expected = UNARY[name](on_npu(x)), UNARY[name](x)
        torch.testing.assert_close(actual.cpu(), expected, equal_nan=True)
        assert actual.stride() == expected.stride()


def assert_gradients_agree(function, *arguments):
    placed, rtol = on_npu(arguments), 4 * TOLERANCES[arguments[0].dtype]
    with no_host_calls():
        actual = on_cpu(with_gradients(function)(*placed))
    expected = with_gradients(function)(*(argument.double() for argument in arguments))
    torch.testing.assert_close(
        actual, expected, rtol=rtol, atol=rtol, equal_nan=True, check_dtype=False
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_has_the_cpus_gradient_even_at_its_corners(name):
    corners = torch.tensor([-3, -1, -0.5, -0.25, 0, 0.125, 0.5, 1, 1.5, 2.5, 3, 6, 30, -30])
    for dtype in FLOATS:
        x = torch.cat([corners, sample((333,))]).to(dtype)
        if (name, dtype) != ("hardsigmoid", torch.float64):  # the CPU's sixth is a float32
            assert_gradients_agree(ACTIVATIONS[name], x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_gates_and_learnt_slopes_have_the_cpus_gradients(dtype):
    x = sample((2, 6, 3, 4), dtype).to(memory_format=torch.channels_last)
    for dim in (1, -1):
        assert_gradients_agree(lambda x, dim=dim: F.glu(x, dim), x)
    assert_gradients_agree(F.prelu, x / 4, sample((6,), dtype))


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_functions_that_round_once_are_exact(dtype):
    x, y = torch.cartesian_prod(edges(dtype), edges(dtype)).unbind(1)
    with no_host_calls():
        assert_same_bits(x.npu().nextafter(y.npu()), x.nextafter(y))
        x, y = sample((2, 999), dtype)
        for function in (
            lambda x, y: (x * 1e6).fmod(y),
            lambda x, _: (x.round(decimals=2), (x * 999).round(decimals=-2)),
        ):
            assert_same_bits(function(x.npu(), y.npu()), function(x, y))
    assert_native_agrees(torch.sinc, x * (y > 0))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_shift_by_any_count(dtype):
    limits = torch.iinfo(dtype)
    values = torch.tensor([limits.min, -5, -1, 0, 1, 77, limits.max]).to(dtype)
    x, counts = torch.cartesian_prod(values, torch.arange(-2, 67).to(dtype)).unbind(1)
    shifts = [operator.lshift, operator.rshift, torch.bitwise_left_shift, torch.bitwise_right_shift]
    for shift, by in itertools.product(shifts, [counts, 3]):
        assert_native_agrees(shift, x, by)
    assert_native_agrees(
        lambda x, n: operator.irshift(operator.ilshift(x.clone(), 2), n), x, counts
    )


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_kept_or_promoted_as_on_the_cpu(dtype):
    def run(x, y):
        kept = x.fmod(y | 1), x.fmax(y), x.heaviside(y), x.nan_to_num(), F.threshold(x, 1, 5)
        return *kept, x.signbit(), x.isposinf(), x.atan(), x.copysign(y), x.xlogy(y), 7 % (y | 1)

    assert_native_agrees(run, *sample((2, 99), dtype))


def test_a_replay_gives_the_same_bits():
    def run(x):
        y = F.hardswish(x) + F.elu(x).atan() + F.softplus(x).erfc().log2()
        return y.to(torch.float8_e5m2).float(), x.signbit().int() << 3

    assert_replay_is_eager(run, sample((33, 70), special=True).npu())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.glu(x), "must be even"),
        (lambda x: F.softshrink(x, -1), "lambda must be"),
        (lambda x: F.hardswish(x.long()), "not implemented"),
        (lambda x: F.hardshrink(x.long()), "not implemented"),
        (lambda x: F.prelu(x, x[:1].half()), "promoting not supported"),
        (lambda x: x << 1, "not implemented"),
        (lambda x: x.heaviside(x.double()), "different dtypes"),
        (lambda x: torch.signbit(x, out=x.clone()), "non-boolean"),
        (lambda x: x.hypot(x[:2]), "must match the size"),
    ],
)
def test_bad_arguments_get_pytorchs_own_errors(function, message):
    for device in ("cpu", "npu"):
        with pytest.raises(RuntimeError, match=message):
            function(torch.ones(3, device=device))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm_has_the_cpus_gradients(dtype, dim):
    v = sample((5, 3, 5), dtype)
    g = sample((5, 1, 1), dtype).movedim(0, dim).contiguous()
    assert_gradients_agree(lambda v, g: torch._weight_norm(v, g, dim), v, g)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rolls_identities_and_even_steps(dtype):
    def run(x):
        like = {"device": x.device, "dtype": dtype}
        made = torch.eye(3, **like), torch.eye(5, 2, **like), torch.eye(0, 2, **like)
        return *made, x.roll((1, -9), (0, 2)), x.roll(4), x[:0].roll(1, 0)

    assert_native_agrees(run, sample((4, 3, 7), dtype).transpose(0, 1))
    for steps in (2, 7, 1000):
        with no_host_calls():
            actual = torch.linspace(-0.3, 7, steps, dtype=dtype, device="npu").cpu()
        expected = torch.linspace(-0.3, 7, steps, dtype=torch.float64).to(dtype)
        torch.testing.assert_close(actual, expected)
        assert_same_bits(actual[[0, -1]], expected[[0, -1]])


def test_linspace_has_the_cpus_float32_step():
    actual = torch.linspace(-1, 1, 7, device="npu")
    assert_same_bits(actual[:3], torch.linspace(-1, 1, 7)[:3])
