"""torch_npu's quantised ops against their plain formulas in float64, on npu and on the CPU."""

import struct

import pytest
import torch

import torch_npu
from support import assert_same_bits, captured, counting, on_npu
from torch_npu_calls import assert_rounds, int8, nibbles, on_both, with_defaults

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def assert_near(actual, expected, dtype):
    assert actual.dtype == dtype
    tolerance = max(torch.finfo(dtype).eps, 1e-6)
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=1e-4)


def assert_is_dynamic(y, scale, x, most=127):
    assert_near(scale, x.abs().amax(-1) / most, torch.float32)
    assert_rounds(y if most == 127 else unpacked(y), (x / scale[..., None]).nan_to_num())


def unpacked(words):
    assert words.dtype == torch.int32
    values = torch.stack([(words.long() >> shift & 15 ^ 8) - 8 for shift in range(0, 32, 4)], -1)
    return values.flatten(-2).to(torch.int8)


@pytest.mark.parametrize("dtype", FLOATS)
def test_dynamic_quant_scales_each_row_to_the_integers(dtype):
    x, smooth = torch.randn(2, 40, 3).to(dtype).mT, torch.rand(2, 40).to(dtype)
    x[1, 1] = 0
    for y, scale in on_both("npu_dynamic_quant", x):
        assert_is_dynamic(y, scale, x.double())
    options = {"smooth_scales": smooth[0], "dst_type": torch.quint4x2}
    for y, scale in on_both("npu_dynamic_quant", x, **options):
        assert_is_dynamic(y, scale, x.double() * smooth[0], most=7)
    options = {"smooth_scales": smooth, "group_index": torch.tensor([2, 6]).int()}
    for y, scale in on_both("npu_dynamic_quant", x, **options):
        assert_is_dynamic(y, scale, x.double() * smooth[[0, 0, 1, 1, 1, 1]].view(x.shape))
    for y, scale in on_both("npu_dynamic_quant", x, quant_mode="pertensor"):
        assert y.shape == x.shape
        assert_is_dynamic(y.view(1, -1), scale, x.double().reshape(1, -1))
    for y, scale in on_both("npu_dynamic_quant", x[0, :0]):
        assert (y.shape, scale.shape) == ((0, 40), (0,))


@pytest.mark.parametrize("mode", ["pertoken", "pertensor"])
def test_asymmetric_quant_spans_the_integers(mode):
    x = (torch.randn(2, 3, 16) + 2).half()
    rows = x.double() if mode == "pertoken" else x.double().view(1, -1)
    for y, scale, offset in on_both("npu_dynamic_quant_asymmetric", x, quant_mode=mode):
        assert_near(scale, (rows.amax(-1) - rows.amin(-1)) / 255, torch.float32)
        assert_near(offset, 127 - rows.amax(-1) / scale, torch.float32)
        assert_rounds(y.view(rows.shape), rows / scale[..., None] + offset[..., None])
    for y, scale, offset in on_both("npu_dynamic_quant_asymmetric", torch.full((1, 8), 3.0)):
        torch.testing.assert_close((y - offset) * scale, torch.full((1, 8), 3.0))


def test_quantize_rounds_to_even_and_saturates():
    x = torch.tensor([[0.5, 1.5, -2.5, 300, -300, torch.inf, torch.nan, 3e9]])
    for dtype, stored, expected in [
        (torch.qint8, torch.int8, [0, 2, -2, 127, -128, 127, 0, 127]),
        (torch.quint8, torch.uint8, [0, 2, 0, 255, 0, 255, 0, 255]),
        (torch.qint32, torch.int32, [0, 2, -2, 300, -300, 2**31 - 1, 0, 2**31 - 1]),
        (torch.quint4x2, torch.int32, nibbles(torch.tensor([0, 2, -2, 7, -8, 7, 0, 7])).tolist()),
    ]:
        for y in on_both("npu_quantize", x, torch.ones(1), None, dtype):
            assert (y.dtype, y.tolist()) == (stored, [expected])


@pytest.mark.parametrize(
    ("axis", "divides", "along"), [(1, True, 1), (1, False, 2), (-2, False, 1)]
)
def test_quantize_spreads_its_scales_along_an_axis(axis, divides, along):
    x, scales, zeros = torch.randn(4, 4, 4).half() * 9, torch.rand(4) + 0.1, int8(4).int()
    shape = [4 if own == along else 1 for own in range(3)]
    expected = x.double() * scales.double().view(shape) ** (-1 if divides else 1) + zeros.view(
        shape
    )
    for y in on_both("npu_quantize", x, scales, zeros, torch.qint8, axis, divides):
        assert_rounds(y, expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_add_rms_norm_quantises_the_norm_of_the_sum(dtype):
    x1, x2 = torch.randn(2, 2, 3, 32).to(dtype)
    gamma, beta, one, two = (torch.rand(4, 32) + 0.01).to(dtype)
    total, zeros = (x1 + x2).double(), int8(32).int()
    norm = total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gamma
    for y1, y2, out in on_both("npu_add_rms_norm_quant", x1, x2, gamma, one, zeros):
        assert_rounds(y1, norm / one + zeros)
        assert (y2.shape, y2.dtype) == (x1.shape, torch.int8)
        assert_same_bits(out, x1 + x2)
    both = (x1, x2, gamma, one, None, beta, two, zeros)
    for y1, y2, _ in on_both("npu_add_rms_norm_quant", *both, div_mode=False):
        assert_rounds(y1, (norm + beta) * one)
        assert_rounds(y2, (norm + beta) * two + zeros)

    name = "npu_add_rms_norm_dynamic_quant"
    for y1, y2, out, scale1, scale2 in on_both(name, x1, x2, gamma):
        assert_is_dynamic(y1, scale1, norm)
        assert y2.numel() == scale2.numel() == 0
        assert_same_bits(out, x1 + x2)
    options = {"smooth_scale2": two, "beta": beta, "output_mask": [True, True]}
    for y1, y2, _, scale1, scale2 in on_both(name, x1, x2, gamma, **options):
        assert_is_dynamic(y1, scale1, norm + beta)
        assert_is_dynamic(y2, scale2, (norm + beta) * two)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("left", "right"), [((5,), ()), ((1,), ()), ((2, 5), ()), ((5,), (3,)), ((2, 1, 5), (3,))]
)
def test_quant_matmul_scales_an_exact_product(left, right, dtype):
    x, weight = int8(*left, 70), int8(*right, 19, 70).mT
    scale, tokens = (torch.rand(19) / 99).to(dtype), torch.rand(left[-1])
    sums, whole, real = x.double() @ weight.double(), int8(19).int() * 99, torch.randn(19).to(dtype)
    for options, expected in [
        ({}, sums * scale),
        ({"bias": whole, "pertoken_scale": tokens}, (sums + whole) * scale * tokens[:, None]),
        ({"bias": real, "pertoken_scale": tokens}, sums * scale * tokens[:, None] + real),
    ]:
        for y in on_both("npu_quant_matmul", x, weight, scale, output_dtype=dtype, **options):
            assert_near(y, expected, dtype)


def test_quant_matmul_gives_integers():
    x, weight, bias = int8(3, 5, 40), int8(40, 8), int8(3, 1, 8).int()
    scale, offset = torch.rand(8) / 99, torch.randn(8) * 9
    sums = x.double() @ weight.double() + bias
    for y in on_both("npu_quant_matmul", x, weight, scale, bias=bias, offset=offset):
        assert_rounds(y, sums * scale + offset)
    for y in on_both("npu_quant_matmul", x, weight, scale, bias=bias, output_dtype=torch.int32):
        assert_same_bits(y, sums.int())


@pytest.mark.parametrize("transposed", [False, True])
def test_quant_matmul_of_int4(transposed):
    x, weight, tokens = int8(2, 3, 32) >> 4, int8(32, 16) >> 4, torch.rand(2, 3)
    packed = nibbles(weight.t()).t() if transposed else nibbles(weight)
    options = {"pertoken_scale": tokens, "output_dtype": torch.float16}
    for y in on_both("npu_quant_matmul", nibbles(x), packed, torch.full((1,), 0.5), **options):
        assert_near(y, x.double() @ weight.double() * tokens[..., None] / 2, torch.float16)


def test_an_int64_scale_holds_19_bits_and_an_offset():
    scale, offset = torch.tensor([0.0123, -0.0077, 1 + 3 * 2**-11]), torch.tensor([-3.4, 7.6, 999])
    bits = struct.unpack("3I", struct.pack("3f", *scale.tolist()))
    words = [
        own & 0xFFFFE000 | 1 << 46 | low << 37 for own, low in zip(bits, (509, 8, 255), strict=True)
    ]
    for encoded in on_both("npu_trans_quant_param", scale, offset):
        assert encoded.tolist() == words
    for rounded in on_both("npu_trans_quant_param", scale[2:], None, 1):
        assert rounded.tolist() == [0x3F804000 | 1 << 46]

    x, weight = int8(4, 16) >> 2, int8(16, 3) >> 2
    kept = torch.tensor(struct.unpack("3f", struct.pack("3I", *(own % 2**32 for own in words))))
    product, shift = x.double() @ weight.double() * kept, torch.tensor([-3, 8, 255])
    for y in on_both("npu_quant_matmul", x, weight, encoded):
        assert_rounds(y, product + shift)
    for y in on_both("npu_quant_matmul", x, weight, encoded, output_dtype=torch.float16):
        assert_near(y, product, torch.float16)
    for y in on_both(
        "npu_weight_quant_batchmatmul", x.half(), weight, torch.ones(1), None, encoded
    ):
        assert_rounds(y, product + shift, slack=0.1)


def test_weight_only_ops_take_cpu_tensors():
    x, values, scale = torch.randn(3, 64, requires_grad=True), int8(64, 16) >> 4, torch.rand(2, 16)
    packed = torch_npu.npu_convert_weight_to_int4pack(values.int())
    assert packed.equal(nibbles(values))
    y = with_defaults("npu_weight_quant_batchmatmul", x, packed, scale, antiquant_group_size=32)
    dense = values * scale.double().repeat_interleave(32, 0)
    assert_near(y.detach(), x.detach().double() @ dense, torch.float32)
    assert_near(torch.autograd.grad(y.sum(), x)[0], dense.sum(1).expand(3, -1), torch.float32)


def linear(x, weight, scale, bias):
    y, tokens = torch_npu.npu_dynamic_quant(x)
    return torch_npu.npu_quant_matmul(
        y, weight, scale, pertoken_scale=tokens, bias=bias, output_dtype=x.dtype
    )


def test_an_int8_linear_layer_is_three_launches_and_two_in_a_graph():
    x, *rest = on_npu([torch.randn(4, 64), int8(32, 64).t(), torch.rand(32), torch.randn(32)])
    graph, result = captured(linear, x, *rest)
    x.normal_()
    with counting() as eager:
        expected = linear(x, *rest)
    with counting() as replayed:
        graph.replay()
    assert (eager["launches"], replayed["launches"]) == (3, 2)
    assert_same_bits(result, expected)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_bad_arguments_are_named(device):
    x, ones = torch.ones(4, 8, device=device), torch.ones(8, device=device)
    a, b = x.char(), x.char().t()

    def product(*factors, **options):
        return lambda: torch_npu.npu_quant_matmul(*(factors or (a, b, ones[:4])), **options)

    for call, error, words in [
        (product(a, a, ones), RuntimeError, "rows of 8 values cannot be multiplied"),
        (product(a, b, ones), RuntimeError, r"scale should have shape \[4\]"),
        (product(bias=x[:, :4]), RuntimeError, r"bias should have shape \[4\]"),
        (product(pertoken_scale=ones), RuntimeError, r"pertoken_scale should have shape \[4\]"),
        (product(bias=ones[:4], output_dtype=torch.int32), RuntimeError, "only an int32 bias"),
        (product(bias=ones[:4].long()), NotImplementedError, "int32 bias, not torch.int64"),
        (product(x, b, ones), NotImplementedError, "two int8 factors"),
        (product(scale_dtype=torch.float8_e8m0fnu), NotImplementedError, "scale_dtype"),
        (product(x1_dtype=296), NotImplementedError, "x1_dtype"),
        (product(group_sizes=[1, 1, 32]), NotImplementedError, "group_sizes"),
        (lambda: torch_npu.npu_dynamic_quant(a), RuntimeError, "floating"),
        (lambda: torch_npu.npu_dynamic_quant(x[:, :0]), RuntimeError, "no values"),
        (lambda: torch_npu.npu_dynamic_quant(x, smooth_scales=x), RuntimeError, r"shape \[8\]"),
        (lambda: torch_npu.npu_dynamic_quant(x, dst_type=290), NotImplementedError, "dst_type"),
        (lambda: torch_npu.npu_quantize(x, ones, None, torch.qint8, 0), RuntimeError, r"\[4\]"),
        (
            lambda: torch_npu.npu_quantize(x.t(), ones[:1], None, torch.quint4x2),
            RuntimeError,
            "of 8",
        ),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("npu_dynamic_mx_quant", "microscaling"),
        ("npu_dual_level_quant_matmul", "microscaling"),
        ("npu_mm_all_reduce_base", "collective"),
        ("npu_moe_distribute_dispatch_v2", "collective"),
        ("npu_gmm_alltoallv", "collective"),
    ],
)
def test_a_missing_family_is_named(name, family):
    with pytest.raises(AttributeError, match=f"Cairn does not provide .*{family}"):
        getattr(torch_npu, name)
