"""The quantised ops, against the documented layout in plain PyTorch."""

import pytest
import torch
from torch.nn import functional as F

import quantized_reference as reference
from quantized_reference import relative_error
from support import (
    assert_replay_is_eager,
    assert_same_bits,
    captured,
    no_host_calls,
    on_npu,
    to_npu,
)

ops = torch.ops.cairn

FORMATS = {
    "4 bits in two levels": [4, 4096, 32, 2, 1],
    "6 bits in two levels": [6, 4096, 32, 2, 0],
    "4 bits": [4, 32, 0, 2, 0],
    "6 bits": [6, 32, 0, 2, 0],
    "8 bits": [8, 32, 0, 2, 0],
    "Q4_0": [4, 32, 0, 1, 0],
    "Q5_0": [5, 32, 0, 1, 0],
    "Q8_0": [8, 32, 0, 1, 0],
    "Q4_K": [4, 256, 32, 1, 1],
    "Q5_K": [5, 256, 32, 1, 1],
    "Q6_K": [6, 256, 16, 1, 0],
    "4 bits with offsets": [4, 128, 0, 0, 1],
    "6 bits with offsets": [6, 96, 0, 2, 1],
    "8 bits with everything": [8, 64, 32, 0, 1],
    "5 bits with subscales": [5, 64, 32, 2, 0],
    "a scale a row": [8, 4096, 0, 0, 0],
}
ROTATED = {
    "int4": [4, 4096, 32, 2, 1, 1],
    "int4's head": [6, 4096, 32, 2, 0, 1],
    "int8": [8, 32, 0, 2, 0, 1],
}
INT4 = FORMATS["4 bits"]
SHAPES = [(1, 1), (16, 32), (37, 75), (83, 600)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ROUNDING = 0.012  # of the activations to 8 bits, and of the result to 16

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def weight(format, rows, columns):
    """Its packed form on npu, and its values."""
    parts = reference.random_parts(format, rows, columns)
    return reference.pack(parts, format).npu(), reference.values_of(parts, format)


def experts(format, count, rows, columns):
    pairs = [weight(format, rows, columns) for _ in range(count)]
    return tuple(map(torch.stack, zip(*pairs, strict=True)))


def exact_rows(*shape):
    """Each group of 32 holds 127 among its whole numbers, so quantising it loses nothing."""
    x = torch.randint(-127, 128, shape).float()
    x[..., ::32] = 127
    return x


@each_format
def test_packing_follows_the_layout(format):
    for rows, columns in SHAPES:
        parts = reference.random_parts(format, rows, columns)
        expected = reference.pack(parts, format)
        assert ops.packed_size(format, rows, columns) == list(expected.shape)
        assert torch.equal(ops.pack(*parts, format), expected)
        assert torch.equal(ops.pack(*on_npu(tuple(parts)), format).cpu(), expected)


@each_format
def test_dequantizing_gives_the_values(format):
    for rows, columns in SHAPES:
        packed, values = weight(format, rows, columns)
        ids = torch.randint(rows, (2, 5))
        whole = ops.dequantize(packed, format, rows, columns, None, torch.float32)
        torch.testing.assert_close(whole.cpu(), values, rtol=1e-6, atol=1e-6)
        for dtype, indices in zip(DTYPES, (ids, ids.int().T, ids[0, 0]), strict=True):
            picked = ops.dequantize(packed, format, rows, columns, to_npu(indices), dtype)
            assert_same_bits(picked, whole.cpu()[indices].to(dtype))


@pytest.mark.parametrize("name", [name for name, own in FORMATS.items() if own[2] != 16])
def test_quantizing_is_no_worse_than_rounding(name):
    format = FORMATS[name]
    bits, group = format[0], format[2] or format[1]
    for (rows, columns), dtype in zip(SHAPES[1:], DTYPES, strict=True):
        values = torch.randn(columns, rows).to(dtype).T
        values[3] = 0
        packed = ops.quantize(to_npu(values), format).cpu()
        assert torch.equal(packed, ops.quantize(values.contiguous(), format))
        parts = reference.unpack(packed, format, rows, columns)
        assert torch.equal(packed, reference.pack(parts, format))  # so the padding is 0
        steps = torch.cat(
            [own.abs().amax(1, True).expand_as(own) for own in values.float().split(group, 1)], 1
        ) / (2 ** (bits - 1) - 1)
        rounded = ((values / steps).round() * steps).nan_to_num()
        actual = reference.values_of(parts, format)
        assert relative_error(actual, values) < 1.1 * relative_error(rounded, values)
        assert not actual[3].any()


@pytest.mark.parametrize("name", [*ROTATED, "4 bits", "4 bits in two levels"])
@pytest.mark.parametrize(("size", "mean"), [(1e-30, 0), (1e30, 0), (1, 50), (1, -50), (0, 3)])
def test_weights_of_any_size_or_sign_keep_their_precision(name, size, mean):
    values, format = torch.randn(16, 64) * size + mean, (FORMATS | ROTATED)[name]
    packed = ops.quantize(values.npu(), format)
    assert relative_error(reference.dequantize(packed, format, 16, 64), values) < 0.11


@pytest.mark.parametrize("format", ROTATED.values(), ids=ROTATED)
def test_a_rotated_weight_has_the_documented_values_and_survives_outliers(format):
    for rows, columns in SHAPES:
        source, x = torch.randn(rows, columns), torch.randn(20, columns)
        x[:, 7::32] *= 60
        packed = ops.quantize(source.npu(), format)
        values = reference.dequantize(packed, format, rows, columns)
        assert relative_error(values, source) < 1.5 * 2.0 ** -format[0]
        widened = ops.dequantize(packed, format, rows, columns, None, torch.float32)
        assert relative_error(widened, values) < 1e-6
        out = ops.quantized_linear(x.npu(), packed, format, rows)
        assert relative_error(out, x @ values.T) < 0.004  # 0.011 without the rotation
        assert_same_bits(ops.quantized_linear(x[:1].npu(), packed, format, rows), out[:1])


@each_format
def test_products_of_exact_rows_are_exact(format):
    for rows, columns in SHAPES:
        packed, values = weight(format, rows, columns)
        x, bias = exact_rows(70, columns), torch.randn(rows)
        with no_host_calls():
            many = ops.quantized_linear(x.npu(), packed, format, rows, bias.npu())
        assert relative_error(many, F.linear(x.double(), values.double(), bias.double())) < 1e-5
        for count in (1, 2, 3, 5, 9, 17):
            few = ops.quantized_linear(x[:count].npu(), packed, format, rows, bias.npu())
            assert_same_bits(few, many[:count])
        assert_same_bits(ops.quantized_linear(x, packed.cpu(), format, rows, bias), many)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["4 bits in two levels", "8 bits", "Q4_K", "Q6_K"])
def test_products_and_their_gradients_in_each_dtype(name, dtype):
    def run(function, *leaves):
        leaves = [own.requires_grad_() for own in leaves]
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, pull.to(out))

    format = FORMATS[name]
    packed, values = weight(format, 37, 300)
    for count in (1, 40):
        x, bias = torch.randn(300, count, 2).to(dtype).permute(2, 1, 0), torch.randn(37).to(dtype)
        pull = torch.randn(2, count, 37).to(dtype)
        actual = run(
            lambda x, bias: ops.quantized_linear(x, packed, format, 37, bias), *on_npu((x, bias))
        )
        expected = run(lambda x, bias: F.linear(x, values, bias), x.float(), bias.float())
        assert {own.dtype for own in actual} == {dtype}
        assert max(map(relative_error, actual, expected)) < ROUNDING


def test_an_outlier_costs_only_its_own_group_its_precision():
    values = torch.randn(16, 128)
    values[:, :32] = 0
    x = torch.randn(3, 128)
    x[:, 5] = 1e4
    packed = ops.quantize(values.npu(), INT4)
    expected = x @ reference.dequantize(packed, INT4, 16, 128).T
    assert relative_error(ops.quantized_linear(x.npu(), packed, INT4, 16), expected) < ROUNDING


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
@pytest.mark.parametrize("count", [3, 40])
def test_a_row_that_is_not_finite_shows_in_its_own_results(special, count):
    packed, _ = weight(INT4, 20, 70)
    x = torch.randn(count, 70)
    x[1, 66], x[2] = special, 0
    out = ops.quantized_linear(x.npu(), packed, INT4, 20).cpu()
    assert not out[1].isfinite().any()
    assert out[0].isfinite().all()
    assert not out[2].any()


def test_no_rows_give_no_results():
    packed, _ = weight(INT4, 20, 70)
    none = torch.zeros(0, dtype=torch.int64, device="npu")
    assert ops.quantized_linear(torch.ones(2, 0, 70).npu(), packed, INT4, 20).shape == (2, 0, 20)
    assert ops.dequantize(packed, INT4, 20, 70, none, torch.float32).shape == (0, 70)


def test_the_rows_of_a_weight_without_columns_are_not_walked():
    values = torch.empty(2**40, 0, device="npu")
    assert ops.quantize(values, INT4).shape == (2**36, 0)
    assert ops.pack(values.byte(), values.bfloat16(), None, None, None, INT4).shape == (2**36, 0)
    torch.npu.synchronize()


def test_a_slice_of_panels_is_a_weight():
    packed, values = weight(INT4, 83, 75)
    x = exact_rows(2, 75)
    out = ops.quantized_linear(x.npu(), packed[2:4], INT4, 20)
    assert relative_error(out, x @ values[32:52].T) < 1e-5


@pytest.mark.parametrize("name", ["4 bits in two levels", "8 bits", "Q5_K"])
@pytest.mark.parametrize("ends", [[1, 1, 4, 60], [0, 0, 0, 0], [0, 20, 21, 21]])
def test_experts_take_their_own_rows(name, ends):
    format = FORMATS[name]
    packed, values = experts(format, 4, 37, 75)
    x, pull = exact_rows(60, 75).requires_grad_(), torch.randn(60, 37)
    shares = [x[a:z] @ own.T for a, z, own in zip([0, *ends], ends, values, strict=False)]
    expected = F.pad(torch.cat(shares), (0, 0, 0, 60 - ends[-1]))
    (gradient,) = torch.autograd.grad(expected, x, pull)
    for device, dtype in (("npu", torch.int32), ("npu", torch.int64), ("cpu", torch.int32)):
        own, bounds = x.detach().to(device).requires_grad_(), torch.tensor(ends, dtype=dtype)
        with no_host_calls():
            out = ops.quantized_linear(own, packed.to(device), format, 37, None, bounds.to(device))
            out.backward(pull.to(device))
        torch.testing.assert_close(out.cpu(), expected, rtol=1e-4, atol=1e-2)
        torch.testing.assert_close(own.grad.cpu(), gradient, rtol=1e-4, atol=1e-4)


def network():
    """A function of every op that a model runs, with its arguments."""

    def run(ids, bias, ends):
        x = ops.dequantize(table, INT4, 50, 75, ids, torch.float32)
        hidden = ops.quantized_linear(x, matrix, FORMATS["Q4_K"], 37, bias).tanh()
        return ops.quantized_linear(hidden, stack, FORMATS["8 bits"], 20, None, ends) + 1

    table, matrix = weight(INT4, 50, 75)[0], weight(FORMATS["Q4_K"], 37, 75)[0]
    stack = experts(FORMATS["8 bits"], 3, 20, 37)[0]
    return run, on_npu((torch.randint(50, (9,)), torch.randn(37), torch.tensor([2, 2, 9])))


def test_a_replay_reads_new_indices_and_bounds():
    run, arguments = network()
    assert_replay_is_eager(run, *arguments)
    graph, result = captured(run, *arguments)
    arguments[0].random_(50)
    arguments[2].copy_(torch.tensor([0, 5, 8]))
    graph.replay()
    assert_same_bits(result, run(*arguments))


def test_products_that_differ_only_in_format_are_not_merged():
    packed, x = weight(INT4, 16, 64)[0], torch.randn(2, 64, device="npu")
    formats = INT4, FORMATS["Q4_0"]
    assert_replay_is_eager(lambda: [ops.quantized_linear(x, packed, own, 16) for own in formats])


def test_compiled_ops_give_eager_results(fresh_dynamo):
    def with_gradient(function):
        out = function(ids, bias.requires_grad_(), ends)
        return out, *torch.autograd.grad(out.square().sum(), bias)

    run, (ids, bias, ends) = network()
    compiled = with_gradient(torch.compile(run, fullgraph=True))
    assert max(map(relative_error, compiled, with_gradient(run))) < 1e-3


def test_a_ram_budget_changes_no_bit(placement):
    def run():
        packed = ops.quantize(values, format)
        out = ops.quantized_linear(x, packed, format, 4608)
        halves = packed.view(2, 144, -1)
        return [
            packed,
            out,
            torch.autograd.grad(out, x, out)[0],
            ops.quantized_linear(x.detach(), halves, format, 2304, None, ends),
            ops.dequantize(packed, format, 4608, 4096, ids, torch.bfloat16),
        ]

    format = FORMATS["8 bits"]
    values = torch.randn(72, 4096).bfloat16().npu().repeat(64, 1)
    values *= torch.rand(4608, 1, device="npu")
    x = torch.randn(3, 4096, device="npu", requires_grad=True)
    ids, ends = torch.randint(4608, (40,), device="npu"), torch.tensor([1, 3], device="npu")
    expected = [own.detach().cpu() for own in run()]
    placement.configure("16M")
    assert expected[0].nbytes > 16 << 20
    assert all(torch.equal(own.cpu(), other) for own, other in zip(run(), expected, strict=True))


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        ([3, 32, 0, 2, 0], "bits"),
        ([4, 48, 0, 2, 0], "group"),
        ([4, 0, 0, 2, 0], "group"),
        ([4, -32, 0, 2, 0], "group"),
        ([2**32 + 4, 32, 0, 2, 0], "bits|format"),
        ([4, 256, 16, 1, 0], "subgroup"),
        ([6, 256, 16, 1, 1], "subgroup"),
        ([4, 256, 64, 1, 0], "subgroup"),
        ([4, 32, 0, 3, 0], "scale"),
        ([4, 32, 0, 2, 2], "offsets|format"),
        ([4, 32], "format"),
    ],
)
def test_a_bad_format_is_named(format, cause):
    with pytest.raises(RuntimeError, match=cause):
        ops.packed_size(format, 16, 32)
    with pytest.raises(RuntimeError, match=cause):
        ops.quantize(torch.ones(16, 32, device="npu"), format)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_operands_that_do_not_fit_are_refused(device):
    parts = reference.random_parts(INT4, 20, 70)
    packed, x = reference.pack(parts, INT4).to(device), torch.ones(4, 70, device=device)
    codes, scales = parts.codes.to(device), parts.scales.to(device)
    stack, ends = torch.stack([packed, packed]), torch.tensor([1, 4], device=device)
    calls = [
        lambda: ops.quantized_linear(x[:, :60], packed, INT4, 20),
        lambda: ops.quantized_linear(x, packed, INT4, 33),
        lambda: ops.quantized_linear(x, packed, INT4, -1),
        lambda: ops.quantized_linear(x, packed, [4, 64, 0, 2, 0], 20),
        lambda: ops.quantized_linear(x, packed[:, :-1], INT4, 20),
        lambda: ops.quantized_linear(x, packed.float(), INT4, 20),
        lambda: ops.quantized_linear(x.long(), packed, INT4, 20),
        lambda: ops.quantized_linear(x, packed, INT4, 20, x[0, :19]),
        lambda: ops.quantized_linear(x.cpu(), packed.npu(), INT4, 20),
        lambda: ops.quantized_linear(x, stack, INT4, 20),
        lambda: ops.quantized_linear(x, stack, INT4, 20, None, ends[:1]),
        lambda: ops.quantized_linear(x, stack, INT4, 20, None, ends.float()),
        lambda: ops.dequantize(packed, INT4, 20, 100, None, torch.float32),
        lambda: ops.dequantize(packed, INT4, 20, 70, x, torch.float32),
        lambda: ops.dequantize(packed, INT4, 20, 70, None, torch.int32),
        lambda: ops.pack(codes, scales[:, :2], None, None, None, INT4),
        lambda: ops.pack(codes, scales, scales, None, None, INT4),
        lambda: ops.pack(codes, scales, None, None, None, [4, 32, 0, 2, 1]),
        lambda: ops.pack(codes + 16, scales, None, None, None, INT4),
        lambda: ops.quantize(x[0], INT4),
        lambda: ops.quantize(x, FORMATS["Q6_K"]),
        lambda: ops.quantize(x * torch.nan, INT4),
        lambda: ops.quantize(x * torch.inf, INT4),
        lambda: ops.quantize(x * 1e9, FORMATS["Q4_0"]),  # its scales are float16
    ]
    for call in calls:
        with pytest.raises(RuntimeError):
            call().cpu()
    for bounds in ([3, 1], [1, 5], [-1, 4]):
        with pytest.raises((RuntimeError, IndexError)):
            ops.quantized_linear(x, stack, INT4, 20, None, ends.new_tensor(bounds)).cpu()
    for index in (-1, 20):  # the last panel has room for it
        with pytest.raises(IndexError):
            ops.dequantize(packed, INT4, 20, 70, ends.new_tensor([index]), torch.float32).cpu()
