"""Native matmul, attention, norms, losses and optimisers against PyTorch's CPU."""

import itertools

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from support import (
    FLOATS,
    assert_native_agrees,
    no_host_calls,
    on_cpu,
    on_npu,
    sample,
    with_gradients,
)

MATMUL_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_close_to_float64(function, *arguments):
    """Errors count against each result's largest value, since sums may cancel."""
    dtype = arguments[0].dtype
    wide = tree_map_only(
        torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, arguments
    )
    placed = on_npu(arguments)
    with no_host_calls():
        actual = on_cpu(function(*placed))
    for got, wanted in zip(tree_leaves(actual), tree_leaves(function(*wide)), strict=True):
        assert got.dtype == dtype
        largest = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        bound = TOLERANCE[dtype] * max(largest, 1)
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=bound, equal_nan=True)


@pytest.mark.parametrize("dtype", MATMUL_DTYPES)
def test_products(dtype):
    sizes = [
        (1, 257, 301),
        (4, 70, 9),
        (17, 1, 33),
        (131, 400, 65),
        (0, 3, 2),
        (3, 0, 2),
        (9, 5, 1),
    ]
    for rows, depth, columns in sizes:
        x, weight = sample((2, rows, depth), dtype), sample((columns, depth), dtype)
        bias = sample((columns,), dtype)
        assert_close_to_float64(with_gradients(F.linear), x, weight, bias)
        assert_close_to_float64(with_gradients(torch.bmm), x, weight.t().expand(2, -1, -1))
        assert_close_to_float64(
            lambda b, x, w: b.addmm(x[0], w, beta=0.5, alpha=-2), bias, x, weight.t().contiguous()
        )
        assert_close_to_float64(lambda w, v: (w @ v, v @ v), weight, sample((depth,), dtype))


def test_products_pass_nan_and_infinity_on_but_not_from_an_unused_bias():
    for rows in (1, 5, 40):
        a, b = sample((rows, 3), special=True), sample((3, 37), special=True)
        bias = torch.full((37,), torch.nan)
        assert_close_to_float64(lambda a, b, bias: (a @ b, bias.addmm(a, b, beta=0)), a, b, bias)


@pytest.mark.parametrize("dtype", MATMUL_DTYPES)
@pytest.mark.parametrize("kind", ["plain", "causal", "bool", "float", "grouped", "learned"])
def test_attention(kind, dtype):
    for queries, keys in [(1, 70), (13, 13), (100, 530)]:
        groups = 2 if kind == "grouped" else 4
        query = sample((2, queries, 4, 24), dtype).transpose(1, 2) / 2
        key, value = sample((2, groups, keys, 24), dtype) / 2, sample((2, groups, keys, 9), dtype)
        seen = torch.rand(2, 1, queries, keys) < 0.7
        seen[0, 0, 0] = False  # a query that sees nothing
        bias = sample((queries, keys), dtype)

        def attend(query, key, value, seen, bias):
            masks = {"bool": seen, "float": bias.detach(), "learned": bias}
            out = F.scaled_dot_product_attention(
                query,
                key,
                value,
                masks.get(kind),
                is_causal=kind == "causal",
                enable_gqa=kind == "grouped",
            )
            return out + 0 * bias.mean()

        assert_close_to_float64(with_gradients(attend), query, key, value, seen, bias)


def test_attention_keeps_the_querys_layout():
    for x in (torch.randn(2, 3, 5, 8), torch.randn(2, 5, 3, 8).transpose(1, 2)):
        assert F.scaled_dot_product_attention(*[x.npu()] * 3).stride() == x.stride()


def test_attention_is_one_launch():
    x = torch.randn(1, 2, 8, 16, device="npu")
    torch.npu.synchronize()
    before = torch.npu.runtime_stats()["launches"]
    F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=True)
    torch.npu.synchronize()
    assert torch.npu.runtime_stats()["launches"] == before + 1


def test_attention_backward_drops_what_forward_dropped():
    query, key = (torch.randn(1, 1, 40, 8, device="npu") for _ in range(2))
    value = torch.eye(40).npu()[None, None].requires_grad_()
    weights = F.scaled_dot_product_attention(query, key, value, dropout_p=0.5)
    torch.rand(3, device="npu")
    weights.backward(value.detach())
    assert 0.4 < (weights == 0).float().mean() < 0.6
    torch.testing.assert_close(value.grad.cpu(), weights.mT.cpu())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax(function, dtype):
    for shape, dim in itertools.product(
        [(3, 5, 7), (2, 40, 300), (1, 2, 30011), (2, 0, 3)], (1, -1)
    ):
        assert_close_to_float64(
            with_gradients(lambda x, d=dim: function(x, d)), sample(shape, dtype)
        )
    assert_close_to_float64(lambda x: function(x, 0), sample((4, 200), dtype, special=True))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "shape"), [((3, 5), (7,)), ((600,), (130,)), ((), (9, 2001)), ((0,), (4,))]
)
def test_norms(rows, shape, dtype):
    x, weight, bias = sample(rows + shape, dtype) + 3, sample(shape, dtype), sample(shape, dtype)
    assert_close_to_float64(
        with_gradients(lambda x, w, b: F.layer_norm(x, shape, w, b)), x, weight, bias
    )
    assert_close_to_float64(with_gradients(lambda x: F.layer_norm(x, shape)), x.flip(-1))
    assert_close_to_float64(with_gradients(lambda x, w: F.rms_norm(x, shape, w, 1e-6)), x, weight)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rms_norm_has_the_cpus_default_epsilon(dtype):
    assert_native_agrees(lambda x: F.rms_norm(x, (9,)), sample((3, 9), dtype) * 1e-3)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy(reduction, dtype):
    for rows, weighted in itertools.product([(50,), (1,), (), (0,)], (False, True)):
        target = torch.randint(131, rows)
        target.view(-1)[1::3] = -100

        def loss(logits, target, weight, weighted=weighted):
            chosen = weight.detach() if weighted else None
            return F.cross_entropy(logits, target, chosen, reduction=reduction) + 0 * weight[0]

        arguments = sample((*rows, 131), dtype), target, torch.rand(131).to(dtype) + 0.5
        assert_close_to_float64(with_gradients(loss), *arguments)


OPTIMIZERS = [
    (torch.optim.AdamW, {"weight_decay": 0.1}),
    (torch.optim.AdamW, {"amsgrad": True, "maximize": True}),
    (torch.optim.Adam, {"weight_decay": 0.1}),
    (torch.optim.SGD, {}),
    (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
    (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
]


@pytest.mark.parametrize("style", [{}, {"foreach": False}, {"fused": True}], ids=str)
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_optimizers(kind, options, style):
    def train(*parameters):
        parameters = [p.clone() for p in parameters]
        optimizer = kind(parameters, lr=0.01, **options, **(style if parameters[0].is_npu else {}))
        for step in range(4):
            for p in parameters:
                p.grad = (p * 3 + step).sin()
            optimizer.step()
        return parameters

    assert_native_agrees(
        train, sample((7,)), sample((130, 257)).t(), sample(()), sample((9,), torch.float64)
    )


@pytest.mark.parametrize("overflowed", [0.0, 1.0])
def test_fused_optimizers_unscale_or_skip(overflowed):
    def step(parameter, grad, scale, found):
        parameter = parameter.clone()
        parameter.grad = grad.clone()
        optimizer = torch.optim.AdamW([parameter], fused=True, amsgrad=True)
        optimizer.grad_scale, optimizer.found_inf = scale, found
        optimizer.step()
        return parameter, parameter.grad

    assert_native_agrees(
        step, sample((50,)), sample((50,)), torch.tensor(8.0), torch.tensor(overflowed)
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(5, 7), (3, 1, 9), (2, 600, 3), (2, 6, 11, 13)])
def test_batch_norm_outside_training(dtype, shape):
    x, (mean, variance, weight, bias) = sample(shape, dtype), sample((4, shape[1]), dtype)
    assert_close_to_float64(F.batch_norm, x, mean, variance.abs(), weight, bias)
    assert_close_to_float64(F.batch_norm, x, mean, variance.abs())


def test_batch_norm_keeps_channels_last_and_has_gradients():
    x = sample((2, 6, 5, 4)).contiguous(memory_format=torch.channels_last)
    mean, variance, weight, bias = sample((4, 6)).abs()

    def normalise(x, weight, bias):
        return F.batch_norm(x, mean.to(x.device), variance.to(x.device), weight, bias)

    actual = with_gradients(normalise)(*on_npu((x, weight, bias)))
    assert actual[0].stride() == x.stride()
    torch.testing.assert_close(on_cpu(actual), with_gradients(normalise)(x, weight, bias))


def test_batch_norm_with_strided_statistics_is_as_exact_as_the_cpus():
    x = 1000 + 0.01 * torch.randn(8, 3, 5)
    statistics = torch.tensor([[1000.003, 1e-4]] * 3)
    actual = torch.nn.functional.batch_norm(x.npu(), *statistics.npu().T)
    torch.testing.assert_close(actual.cpu(), torch.nn.functional.batch_norm(x, *statistics.T))
