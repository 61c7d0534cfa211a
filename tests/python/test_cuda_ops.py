"""Overloads and arguments that CUDA's kernels take and the CPU's do not."""

import fnmatch
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import assert_replay_is_eager, no_host_calls, on_cpu, on_npu, with_gradients

aten = torch.ops.aten

# The manual lists these. Only code that has checked for CUDA reaches them.
LEFT_OUT = [
    "*cudnn*",
    "*miopen*",
    "_cslt_*",
    "*sparse_semi_structured*",
    "_triton_*",
    "_mixed_dtypes_linear",
    "_scaled_grouped_mm_v2.out",
    "*attention*.quantized",
    "_fill_mem_eff_dropout_mask_",
    "_thnn_fused_*_backward*",  # autograd follows the cells' plain ops instead
]


def test_every_overload_that_only_cuda_has_is_served_or_listed():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    serving = ["CPU", "PrivateUse1", "CompositeImplicitAutograd", "CompositeExplicitAutograd"]
    serving.append("CompositeExplicitAutogradNonFunctional")
    missing = [
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and has_kernel(name, "CUDA")
        if not any(has_kernel(name, key) for key in serving)
    ]
    if torch.version.cuda is None:
        pytest.skip("this PyTorch has no CUDA kernels to compare with")
    listed = {pattern: fnmatch.filter(missing, pattern) for pattern in LEFT_OUT}
    assert set(missing) == set(itertools.chain(*listed.values()))
    assert all(listed.values())


PRODUCTS = {
    "mm": (torch.mm, [(5, 301), (301, 7)], {}),
    "bmm": (torch.bmm, [(2, 5, 301), (2, 301, 7)], {}),
    "addmm": (torch.addmm, [(7,), (5, 301), (301, 7)], {"beta": 2, "alpha": 0.5}),
    "baddbmm": (torch.baddbmm, [(2, 5, 7), (2, 5, 301), (2, 301, 7)], {"beta": -1}),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", PRODUCTS)
def test_product_with_a_float32_result(name, dtype):
    op, shapes, options = PRODUCTS[name]
    inputs = [torch.randint(-8, 9, shape).to(dtype) for shape in shapes]
    placed, out = on_npu(inputs), torch.empty(0, device="npu")

    def product(*x, **more):
        return op(*x, out_dtype=torch.float32, **options, **more)

    expected, grads = with_gradients(lambda *x: op(*(t.float() for t in x), **options))(*inputs)
    with no_host_calls(), torch.autocast("npu", enabled=dtype == torch.float16):
        assert torch.equal(product(*placed).cpu(), expected)
        assert torch.equal(product(*placed, out=out).cpu(), expected)
    with no_host_calls():
        actual = on_cpu(with_gradients(product)(*placed))
    torch.testing.assert_close(actual, (expected, grads), atol=1e-4, rtol=1e-2)
    assert_replay_is_eager(product, *placed)


def test_out_dtype_outside_the_native_kernel():
    x = torch.randn(3, 3, dtype=torch.float64)
    torch.testing.assert_close(torch.mm(x.npu(), x.npu(), out_dtype=x.dtype).cpu(), x @ x)
    half = x.half().npu()
    for arguments, options, words in [
        ((half, half, torch.bfloat16), {}, "out_dtype must be"),
        ((half, half.float(), torch.float32), {}, "same dtype"),
        ((half, half[1:], torch.float32), {}, "cannot be multiplied"),
        ((half, half, torch.float32), {"out": half.clone()}, "out= tensor"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            torch.mm(*arguments, **options)


@pytest.mark.usefixtures("fresh_dynamo")
def test_they_compile():
    def function(x):
        results = [
            op(*[x if "b" not in name else x[None]] * len(shapes), out_dtype=torch.float32)
            for name, (op, shapes, _) in PRODUCTS.items()
        ]
        results += [x.detach().int().histc(5), torch.fft.irfft(x), x.polygamma(1).clamp(0, 9)]
        results += [F.avg_pool3d(x.view(1, 4, 4, 4), 2), torch._softmax(x, 1, True)]
        heads = x.view(1, 2, 4, 8)
        results += aten._scaled_dot_product_flash_attention(heads, heads, heads, 0, True)[:2]
        return torch.cat([result.flatten().float() for result in results])

    x, compiled = torch.rand(8, 8).half().npu() + 1, torch.compile(function, fullgraph=True)
    torch.testing.assert_close(compiled(x), function(x), atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(
        with_gradients(compiled)(x), with_gradients(function)(x), atol=1e-1, rtol=1e-2
    )


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 50)])
@pytest.mark.parametrize("op", [torch._softmax, torch._log_softmax])
def test_half_to_float(op, shape):
    x = torch.randn(shape).half()
    with no_host_calls():
        actual = with_gradients(lambda x: op(x, -1, True))(x.npu())
    torch.testing.assert_close(
        on_cpu(actual), with_gradients(lambda x: op(x.float(), -1, False))(x)
    )


def test_widened_op_writes_in_place_and_to_out():
    x = torch.rand(4, 3).half() + 0.5
    expected = x.float().polygamma(2).half()
    placed, out = x.npu().t().contiguous().t(), torch.empty(0, dtype=torch.half, device="npu")
    assert torch.polygamma(2, placed, out=out) is out
    assert placed.polygamma_(2) is placed
    torch.testing.assert_close(on_cpu((out, placed)), (expected, expected))
    with pytest.raises(RuntimeError):
        placed.polygamma_(-1)
    torch.testing.assert_close(placed.cpu(), expected)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_widened_results_have_cudas_dtypes():
    half = torch.rand(8, device="npu").half()
    spectrum = torch.fft.fft(half)
    assert (spectrum.dtype, torch.fft.irfft(spectrum).dtype) == (torch.complex32, torch.float16)
    assert torch.fft.rfft(half.bfloat16()).dtype == torch.complex64
    assert (spectrum.angle().dtype, (half**1j).dtype) == (torch.float16, torch.complex32)
    assert (spectrum / half.float()).dtype == spectrum.sum(dtype=torch.cfloat).dtype == torch.cfloat
    assert ((half > 0).abs().dtype, (half > 0).view(2, 4).trace().dtype) == (torch.bool, torch.long)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_ops_that_opinfo_leaves_out(dtype):
    image = torch.rand(1, 2, 9, 9).to(dtype)

    def shrink(x):
        return F.interpolate(x, (4, 5), mode="bicubic", antialias=True)

    expected = with_gradients(lambda x: shrink(x.float()).to(dtype))(image)
    torch.testing.assert_close(on_cpu(with_gradients(shrink)(image.npu())), expected)
    shape = torch.full((4000,), 3, dtype=dtype, device="npu", requires_grad=True)
    drawn = torch._standard_gamma(shape)
    drawn.sum().backward()
    assert drawn.dtype == dtype
    assert drawn.float().mean().item() == pytest.approx(3, abs=0.15)
    assert shape.grad.float().mean().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_with_16_bit_weights_and_float32_statistics(training):
    inputs = [torch.randn(shape).bfloat16() for shape in [(4, 3, 5), (3,), (3,)]]
    running = [torch.rand(3), torch.rand(3)]
    placed = on_npu(running)
    actual = with_gradients(lambda x, *own: F.batch_norm(x, *placed, *own, training))(
        *on_npu(inputs)
    )
    expected = with_gradients(
        lambda x, w, b: F.batch_norm(x, *running, w.float(), b.float(), training)
    )(*inputs)
    torch.testing.assert_close(on_cpu((actual, placed)), (expected, running))


def test_kaiser_window():
    for arguments in [(0,), (1,), (8,), (9, False), (9, True, 3.5)]:
        actual = torch.kaiser_window(*arguments, device="npu")
        torch.testing.assert_close(actual.cpu(), torch.kaiser_window(*arguments))


def test_complex_nansum_and_nanmean():
    x = torch.randn(3, 4, dtype=torch.cfloat)
    x[0, 1], x[2, 3] = complex(torch.nan, 1), complex(0, torch.nan)
    kept, placed = x.masked_fill(x.isnan(), 0), x.npu().requires_grad_()
    torch.testing.assert_close(placed.nansum().cpu(), kept.sum())
    torch.testing.assert_close(placed.nanmean(1).cpu(), kept.sum(1) / torch.tensor([3, 4, 3]))
    placed.nansum().real.backward()
    torch.testing.assert_close(placed.grad.cpu(), (~x.isnan()).to(x.dtype))


def test_lu_without_pivoting_and_svd_with_a_driver():
    x = (torch.randn(2, 4, 5) + 5 * torch.eye(4, 5)).npu()
    permutation, lower, upper = torch.linalg.lu(x, pivot=False)
    assert permutation.numel() == 0
    torch.testing.assert_close(
        (lower.tril() @ upper.triu(), lower.diagonal(0, 1, 2).mean().item()), (x, 1.0)
    )
    _, (grad,) = with_gradients(lambda x: torch.matmul(*torch.linalg.lu(x, pivot=False)[1:]))(x)
    torch.testing.assert_close(grad, with_gradients(torch.clone)(x)[1][0])
    _, pivots, info = torch.linalg.lu_factor_ex(torch.ones(3, 3).npu(), pivot=False)
    assert (pivots.tolist(), info.item()) == ([1, 2, 3], 2)
    assert_replay_is_eager(lambda x: torch.linalg.lu_factor_ex(x, pivot=False), x)
    torch.testing.assert_close(on_cpu(torch.linalg.lu(x)), torch.linalg.lu(x.cpu()))
    torch.testing.assert_close(torch.linalg.svdvals(x, driver="gesvd"), torch.linalg.svdvals(x))


def test_depthwise_convolution_and_dropout_by_cudas_names():
    x, weight = torch.randn(2, 3, 8, 8), torch.randn(6, 1, 3, 3)
    own = with_gradients(
        lambda x, w: aten._conv_depthwise2d(x, w, [3, 3], None, [2, 2], [1, 1], [1, 1])
    )
    expected = with_gradients(lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 3))(x, weight)
    torch.testing.assert_close(on_cpu(own(x.npu(), weight.npu())), expected)
    out, mask = on_cpu(torch._fused_dropout(x.npu(), 0.8))
    assert mask.float().mean().item() == pytest.approx(0.8, abs=0.1)
    torch.testing.assert_close(out, x * mask / 0.8)


def test_depthwise_convolution_in_three_dimensions_and_into_out():
    x, weight, bias = torch.randn(2, 3, 4, 6, 6), torch.randn(6, 1, 3, 3, 3), torch.randn(6)
    result = aten.conv_depthwise3d(
        x.npu(), weight.npu(), [3] * 3, bias.npu(), [1] * 3, [1] * 3, [1] * 3
    )
    torch.testing.assert_close(result.cpu(), F.conv3d(x, weight, bias, 1, 1, 1, 3))
    x, weight, out = x[:, :, 0], weight[:, :, 0], torch.empty(0, device="npu")
    aten._conv_depthwise2d.out(x.npu(), weight.npu(), [3, 3], None, [2, 2], [1, 1], [1, 1], out=out)
    torch.testing.assert_close(out.cpu(), F.conv2d(x, weight, None, 2, 1, 1, 3))


def test_batch_norm_from_the_statistics_of_equal_shares():
    x, weight, bias = torch.randn(6, 3, 5).npu(), torch.randn(3).npu(), torch.randn(3).npu()
    shares = [torch.batch_norm_stats(share, 1e-5) for share in x.chunk(2)]
    means, invstds = (torch.stack(column) for column in zip(*shares, strict=True))
    running, expected_running = torch.ones(2, 3).npu(), torch.ones(2, 3)
    statistics = torch.batch_norm_gather_stats(x, means, invstds, *running, 0.1, 1e-5, 15)
    out = torch.batch_norm_elemt(x, weight, bias, *statistics, 1e-5, out=x.new_empty(0))
    expected = F.batch_norm(x.cpu(), *expected_running, weight.cpu(), bias.cpu(), training=True)
    torch.testing.assert_close(on_cpu((out, running)), (expected, expected_running))


def test_flash_attention_into_out():
    query, key, value = torch.randn(3, 2, 5, 2, 8)
    out = torch.empty(query.shape, device="npu")
    logsumexp = aten._flash_attention_forward_no_dropout_inplace(
        out, query.npu(), key.npu(), value.npu(), None, None, 5, 5, 0.0, True, False
    )
    expected = attention_formula(query, key, value, after=0)
    torch.testing.assert_close(on_cpu((out, logsumexp)), expected)


def test_quantised_products():
    levels, x = torch.randint(16, (16, 64), dtype=torch.uint8), torch.randn(3, 64).bfloat16()
    scales = torch.rand(2, 16, 2).bfloat16()
    packed = torch._convert_weight_to_int4pack((levels[:, ::2] * 16 + levels[:, 1::2]).npu(), 2)
    for_cpu = torch._convert_weight_to_int4pack_for_cpu(levels.int(), 2)
    torch.testing.assert_close(
        torch._weight_int4pack_mm(x.npu(), packed, 32, scales.npu()).cpu(),
        torch._weight_int4pack_mm_for_cpu(x, for_cpu, 32, scales),
        atol=0.3,
        rtol=2e-2,
    )
    a, b = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in [(6, 16), (2, 16, 4)])
    by_row, by_column, ends = torch.rand(6), torch.rand(2, 4), torch.tensor([2, 6]).int()
    groups = torch.tensor([0, 0, 1, 1, 1, 1])
    expected = (a.float()[:, None] @ b.float()[groups])[:, 0] * by_row[:, None] * by_column[groups]
    actual = torch._scaled_grouped_mm(*(t.npu() for t in (a, b, by_row, by_column, ends)))
    torch.testing.assert_close(actual.cpu(), expected.bfloat16())


def attention_formula(query, key, value, before=99, after=99, bias=0, aligns_ends=True):
    """Of [..., positions, heads, width]. Gives the log-sum-exp too."""
    query, key, value = (x.transpose(-2, -3) for x in (query, key, value))
    scores = query @ key.mT / query.shape[-1] ** 0.5 + bias
    level = key.shape[-2] - query.shape[-2] if aligns_ends else 0
    seen = torch.ones_like(scores).tril(level + after).triu(level - before).bool()
    scores = scores.masked_fill(~seen, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(-2, -3), scores.logsumexp(-1)


def assert_attention_agrees(function, formula, *inputs):
    actual, expected = on_cpu(function(*on_npu(inputs))), formula(*inputs)
    torch.testing.assert_close(actual[1][..., : expected[1].shape[-1]], expected[1])
    actual = with_gradients(lambda *x: function(*x)[0])(*on_npu(inputs))
    torch.testing.assert_close(on_cpu(actual), with_gradients(lambda *x: formula(*x)[0])(*inputs))


@pytest.mark.parametrize("keys", [5, 9])
@pytest.mark.parametrize("is_causal", [False, True])
def test_flash_and_efficient_attention_by_name(keys, is_causal):
    inputs, after = (
        [torch.randn(2, length, 3, 8) for length in (5, keys, keys)],
        0 if is_causal else 99,
    )

    def by_heads(op, query, key, value, *rest):
        out, *others = op(*(x.transpose(1, 2) for x in (query, key, value)), *rest, 0, is_causal)
        return out.transpose(1, 2), *others

    def flash(*x):
        return by_heads(aten._scaled_dot_product_flash_attention, *x)[:2]

    def efficient(*x):
        return by_heads(aten._scaled_dot_product_efficient_attention, *x, True)

    assert_attention_agrees(flash, lambda *x: attention_formula(*x, after=after), *inputs)
    assert_replay_is_eager(flash, *on_npu(inputs))
    bias = torch.randn(2, 3, 5, keys)
    assert_attention_agrees(
        efficient, lambda *x: attention_formula(*x[:3], 99, after, x[3], False), *inputs, bias
    )
    query, key, value, bias = on_npu((*inputs, bias))
    out, logsumexp, *state = efficient(query, key, value, bias)
    tensors = [x.transpose(1, 2) for x in (torch.ones_like(out), query, key, value, out)]
    grads = aten._scaled_dot_product_efficient_attention_backward(
        *tensors[:4], bias, tensors[4], logsumexp, *state, 0, [True, True, True, False], is_causal
    )
    (expected,) = torch.autograd.grad(
        efficient(query, key.requires_grad_(), value, bias)[0].sum(), key
    )
    torch.testing.assert_close(grads[1].transpose(1, 2), expected)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 1)])
def test_varlen_attention(window):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    lengths = [[3, 0, 4], [5, 0, 4], [5, 0, 4]]
    starts = [torch.tensor([0, *own], device="npu").cumsum(0).int() for own in lengths[:2]]

    def packed(*x):
        aux = varlen.AuxRequest(lse=True)
        return varlen.varlen_attn(*x, *starts, 4, 5, window_size=window, return_aux=aux)

    def one_by_one(*x):
        sequences = zip(*map(torch.split, x, lengths), strict=True)
        results = [attention_formula(*own, *(n % 100 for n in window)) for own in sequences]
        return torch.cat([r[0] for r in results]), torch.cat([r[1] for r in results], 1)

    inputs = [torch.randn(sum(own), 2, 8) for own in lengths]
    assert_attention_agrees(packed, one_by_one, *inputs)
    if window == (-1, 0):
        batched = [x[None].npu() for x in inputs]
        out, logsumexp, *_ = aten._efficient_attention_forward(
            *batched, None, *starts, 4, 5, 0, 2, True
        )
        expected = one_by_one(*inputs)
        torch.testing.assert_close(
            on_cpu((out[0], logsumexp[2, :, :4])), (expected[0], expected[1][:, 3:])
        )


@pytest.mark.parametrize(
    "move", [lambda m: m.npu(), lambda m: m.to("npu"), lambda m: m.npu(0).half()]
)
def test_lazy_modules_move_before_they_have_a_shape(move):
    layers = nn.LazyConv1d(4, 3), nn.LazyBatchNorm1d(), nn.LazyInstanceNorm1d(), nn.LazyLinear(3)
    model = move(nn.Sequential(*layers))
    weight = model[3].weight
    assert weight.is_npu
    model(torch.randn(2, 5, 8, device="npu", dtype=weight.dtype)).square().sum().backward()
    assert weight is model[3].weight
    assert weight.grad.shape == (3, 6)
    assert all(tensor.is_npu for tensor in model.state_dict().values())
