"""nn.LSTM, nn.GRU and nn.RNN, against PyTorch's CPU in float64."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves

import torch_cairn
from support import assert_replay_is_eager, assert_same_bits, counting, no_host_calls, on_cpu

KINDS = {
    "lstm": nn.LSTM,
    "projected": partial(nn.LSTM, proj_size=5),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": partial(nn.RNN, nonlinearity="relu"),
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
LENGTHS = [2, 6, 1, 6, 3]


def initial_states(layer, batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    widths = [layer.proj_size or layer.hidden_size] + [layer.hidden_size] * (layer.mode == "LSTM")
    return [torch.randn(batch, count, width).transpose(0, 1) for width in widths]


def results(layer, x, *states, lengths=None):
    if lengths:
        x = rnn.pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    out, last = layer(x, states[0] if len(states) == 1 else states or None)
    return [out.data if lengths else out, *tree_leaves(last)]


def with_gradients(layer, tensors, device, dtype, order=1, **options):
    layer = copy.deepcopy(layer).to(device, dtype)
    tensors = [x.to(device, dtype).detach().requires_grad_() for x in tensors]
    leaves = [*tensors, *(p for p in layer.parameters() if p.requires_grad)]
    outs = grads = results(layer, *tensors, **options)
    for left in reversed(range(order)):
        pulls = [torch.linspace(-1, 1, y.numel()).view(y.shape).to(y) for y in grads]
        loss = sum((y * pull).sum() for y, pull in zip(grads, pulls, strict=True))
        grads = torch.autograd.grad(loss, leaves, create_graph=left > 0, materialize_grads=True)
    return [*outs, *grads]


def assert_agrees(layer, tensors, dtype=torch.float32, tolerance=2e-5, **options):
    actual = with_gradients(layer, tensors, "npu", dtype, **options)
    expected = with_gradients(layer, tensors, "cpu", torch.float64, **options)
    assert {y.dtype for y in actual} == {dtype}
    for own, exact in zip(on_cpu(actual), expected, strict=True):
        torch.testing.assert_close(
            own.double(), exact, rtol=tolerance, atol=tolerance, equal_nan=True
        )
    assert actual[0].stride() == expected[0].stride()


@every_kind
@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["padded", "packed"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_layers": 3, "bidirectional": True}, {"num_layers": 2, "bias": False}],
    ids=["one layer", "both ways", "no biases"],
)
def test_layers_and_their_gradients(kind, options, lengths):
    layer = kind(7, 19, **options)
    with no_host_calls():
        assert_agrees(layer, [torch.randn(6, 5, 7), *initial_states(layer, 5)], lengths=lengths)


@every_kind
@pytest.mark.parametrize("shape", [(3, 4, 14), (1, 1, 14), (4, 14), (0, 4, 14)], ids=str)
def test_batch_first_unbatched_and_empty_inputs(kind, shape):
    layer = kind(7, 9, 2, batch_first=True, bidirectional=True)
    assert_agrees(layer, [torch.randn(shape)[..., ::2]])


@every_kind
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 0.06), (torch.float16, 0.01), (torch.float64, 1e-12)]
)
def test_other_dtypes(kind, dtype, tolerance):
    assert_agrees(kind(7, 9).to(dtype), [torch.randn(3, 2, 7).to(dtype)], dtype, tolerance)


@every_kind
def test_nan_and_infinity_stay_in_their_own_sequences(kind):
    layer, x = kind(3, 6), torch.randn(4, 3, 3)
    x[1, 0, 0], x[2, 1, 1] = torch.nan, torch.inf
    expected = results(copy.deepcopy(layer).double(), x.double())
    actual = on_cpu(results(layer.npu(), x.npu()))
    torch.testing.assert_close(actual, [y.float() for y in expected], equal_nan=True)
    assert actual[0][:, 2].isfinite().all()


@every_kind
def test_second_derivatives(kind):
    layer = kind(4, 6, 2, bidirectional=True)
    tensors = [torch.randn(6, 5, 4), *initial_states(layer, 5)]
    assert_agrees(layer, tensors, tolerance=1e-4, order=2, lengths=LENGTHS)


def test_frozen_and_shared_weights():
    layer = nn.GRU(6, 6, 2, bidirectional=True)
    layer.weight_hh_l0_reverse = layer.weight_ih_l0
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_("l1" not in name)
    for order in (1, 2):
        assert_agrees(layer, [torch.randn(3, 2, 6)], tolerance=1e-4, order=order)


def test_transforms_follow_a_layer():
    layer, x = nn.GRU(3, 4), torch.randn(2, 2, 3)

    def derivatives(layer, x):
        def run(x):
            return layer(x)[0]

        with torch.autograd.forward_ad.dual_level():
            dual = run(torch.autograd.forward_ad.make_dual(x, x))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        batched = torch.autograd.functional.jacobian(run, x, vectorize=True)
        return tangent, batched, torch.func.grad(lambda x: run(x).sum())(x)

    expected = derivatives(layer, x)
    torch.testing.assert_close(on_cpu(derivatives(layer.npu(), x.npu())), expected)


def test_dropout_comes_between_layers():
    whole, x = nn.LSTM(5, 5, 2, dropout=0.5).npu(), torch.randn(4, 3, 5, device="npu")
    first, second = (nn.LSTM(5, 5).npu() for _ in range(2))
    for layer, weights in zip((first, second), whole.all_weights, strict=True):
        layer.load_state_dict(dict(zip(layer.state_dict(), weights, strict=True)))
    torch.manual_seed(1)
    actual = whole(x)[0]
    torch.manual_seed(1)
    assert_same_bits(actual, second(nn.functional.dropout(first(x)[0], 0.5))[0])
    assert_same_bits(whole.eval()(x)[0], second(first(x)[0])[0])


@every_kind
def test_autocast_runs_a_layer_in_16_bits(kind):
    layer, x = kind(7, 9).npu(), torch.randn(3, 2, 7, device="npu")
    narrow = copy.deepcopy(layer).bfloat16()
    with torch.autocast("npu", torch.bfloat16):
        actual = results(layer, x)
    expected = results(narrow, x.bfloat16())
    assert_same_bits(actual, expected)
    (actual[0].sum() + expected[0].sum()).backward()
    assert_same_bits(layer.weight_hh_l0.grad, narrow.weight_hh_l0.grad.float())


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_step_is_one_product_and_one_kernel_each_way(kind):
    def ops(steps):
        x = torch.randn(steps, 3, 8, device="npu")
        with counting() as moved:
            torch.autograd.grad(layer(x)[0].sum(), list(layer.parameters()))
        return moved["launches"]

    layer = kind(8, 8).npu()
    assert ops(15) - ops(5) == 10 * 4


@pytest.mark.parametrize("kind", ["projected", "gru"])
def test_replays_give_eager_bits(kind):
    layer, x = KINDS[kind](7, 40, bidirectional=True).npu(), torch.randn(4, 3, 7, device="npu")

    def step():
        outs = results(layer, x)
        grads = torch.autograd.grad(outs, list(layer.parameters()), outs)
        return [y.detach() for y in outs], grads

    assert_replay_is_eager(step)


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
@torch.inference_mode()
def test_an_optimized_layer_agrees(kind):
    layer, x = KINDS[kind](70, 40, 2, bidirectional=True).eval(), torch.randn(4, 3, 70)
    expected = [y.float() for y in results(copy.deepcopy(layer).double(), x.double())]
    layer = torch_cairn.optimize(layer.npu())
    for _ in range(3):
        with counting() as moved:
            torch.testing.assert_close(on_cpu(results(layer, x.npu())), expected)
    assert moved["compiled_launches"] > 0


def test_a_budget_changes_no_bit(placement):
    layer, x = nn.LSTM(8, 256), torch.randn(2, 3000, 8)
    expected = on_cpu(with_gradients(layer, [x], "npu", torch.float32))
    placement.configure("32M")
    assert_same_bits(with_gradients(layer, [x], "npu", torch.float32), expected)


def test_export_keeps_the_batch_size_symbolic():
    layer, x = nn.GRU(3, 4).npu(), torch.randn(2, 5, 3, device="npu")
    sizes = ({1: torch.export.Dim("batch")},)
    exported = torch.export.export(layer, (x,), dynamic_shapes=sizes).module()
    torch.testing.assert_close(exported(x[:, :3]), layer(x[:, :3]))


@pytest.mark.parametrize("wrong", range(4), ids=["input", "state", "weight", "count"])
def test_bad_shapes_get_pytorchs_errors(wrong):
    def error(device):
        shapes = [(2, 3, 4), (1, 3, 5), (5, 4), (5, 5)]
        shapes[wrong : wrong + 1] = [(*shapes[wrong][:-1], 6)] * (wrong < 3)
        x, state, *weights = (torch.zeros(shape, device=device) for shape in shapes)
        with pytest.raises(RuntimeError) as caught:
            torch.rnn_tanh(x, state, weights, False, 1, 0.0, False, False, False)
        return str(caught.value)

    expected = ["cannot be multiplied"] * 3 + ["incorrect number of RNN parameters"]
    assert expected[wrong] in error("cpu")
    assert expected[wrong] in error("npu")
