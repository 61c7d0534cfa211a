"""Losses that compare element with element or pixel with class, and loss scaling."""

import functools
import itertools
import math

import pytest
import torch
from torch.nn import functional as F

from support import (
    FLOATS,
    assert_native_agrees,
    assert_replay_is_eager,
    assert_same_bits,
    no_host_calls,
    on_cpu,
    on_npu,
    sample,
    with_gradients,
)

REDUCTIONS = ["none", "mean", "sum"]


def weights(x):
    return torch.arange(1, x.shape[-1] + 1, device=x.device).to(x.dtype) / 4 if x.dim() else None


LOSSES = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "smooth_l1": functools.partial(F.smooth_l1_loss, beta=0.25),
    "huber": functools.partial(F.huber_loss, delta=0.25),
    "bce": F.binary_cross_entropy,
    "weighted_bce": lambda x, y, **options: F.binary_cross_entropy(x, y, weights(x), **options),
    "logits": F.binary_cross_entropy_with_logits,
    "weighted_logits": lambda x, y, **options: F.binary_cross_entropy_with_logits(
        x, y, weights(x), pos_weight=weights(x), **options
    ),
}


def probability_pairs(dtype):
    def draw(*shape):
        return (torch.rand(shape) * 0.75 + 0.125).to(dtype)

    yield from ((draw(*shape), draw(*shape)) for shape in [(), (0, 3), (37, 5)])
    yield draw(7, 9).t(), draw(9, 14)[:, ::2]
    yield draw(2, 3, 4, 5), draw(2, 3, 4, 5).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_gradients_match_float64(name):
    for dtype, reduction in itertools.product(FLOATS, REDUCTIONS):
        function = with_gradients(functools.partial(LOSSES[name], reduction=reduction))
        tolerance = 8 * torch.finfo(dtype).eps
        for x, y in probability_pairs(dtype):
            placed = on_npu((x, y))
            with no_host_calls():
                actual = function(*placed)
            own = LOSSES[name](x, y, reduction=reduction)
            assert (actual[0].dtype, actual[0].stride()) == (own.dtype, own.stride())
            torch.testing.assert_close(
                on_cpu(actual),
                function(x.double(), y.double()),
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                check_dtype=False,
            )


@pytest.mark.parametrize("name", ["mse", "smooth_l1", "huber", "logits"])
def test_a_loss_passes_on_infinities_and_nans(name):
    x, y = sample((2, 999), special=True)
    assert_native_agrees(functools.partial(LOSSES[name], reduction="none"), x * 9, y)


@pytest.mark.parametrize("name", ["mse", "smooth_l1", "huber", "logits"])
def test_mixed_dtypes_give_the_cpus_dtype(name):
    for first, second in itertools.permutations([torch.bfloat16, torch.float32], 2):
        x, y = sample((9,), first), sample((9,), second)
        assert_native_agrees(LOSSES[name], x, y, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("beta", [1e-50, 1e-40, 1e20])
def test_smooth_l1_stays_finite_for_an_extreme_beta(beta):
    x, y = sample((2, 9)) * max(beta, 1)
    loss = functools.partial(F.smooth_l1_loss, beta=beta, reduction="none")
    actual = on_cpu(with_gradients(loss)(x.npu(), y.npu()))
    expected = with_gradients(loss)(x.double(), y.double())
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(2, 5, 7), (3, 5, 9, 11), (2, 5, 2, 3, 4), (0, 5, 2, 2)])
def test_cross_entropy_over_pixels_matches_the_cpu(shape, reduction):
    def run(x, target, *weight):
        options = {"ignore_index": 255, "reduction": reduction}
        return with_gradients(lambda x: F.cross_entropy(x, target, *weight, **options))(x)

    target = torch.randint(5, shape[:1] + shape[2:])
    target[target == 2] = 255
    assert_native_agrees(run, sample(shape), target)
    assert_native_agrees(run, sample(shape), target.mT.contiguous().mT, torch.rand(5))


def test_a_pixels_target_must_be_a_class():
    x, target = torch.rand(1, 3, 2, 2), torch.tensor([[[0, 1], [2, 3]]])
    with pytest.raises(IndexError, match="3 is out of bounds"):
        F.cross_entropy(x.npu(), target.npu()).item()


def test_certain_predictions_have_a_finite_cross_entropy():
    x, y = torch.cartesian_prod(torch.tensor([0.0, 1.0]), torch.tensor([0.0, 0.5, 1.0])).unbind(1)
    loss = functools.partial(F.binary_cross_entropy, reduction="none")
    assert_native_agrees(lambda x, y: with_gradients(lambda x: loss(x, y))(x), x, y)


@pytest.mark.parametrize("bad", [-0.1, 1.1, math.nan])
def test_cross_entropy_refuses_what_is_no_probability(bad):
    pair = torch.tensor([[0.5, 0.5], [0.5, bad]], device="npu")
    for x, y in (pair, pair.flip(0)):
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            F.binary_cross_entropy(x, y).item()


def test_a_weight_of_the_wrong_shape_gets_pytorchs_error():
    x = torch.rand(2, 3, device="npu")
    with pytest.raises(RuntimeError, match="must match the size"):
        F.binary_cross_entropy_with_logits(x, x, x[:, 0])


def test_a_loss_larger_than_the_budget_keeps_its_bits(placement):
    x, y = torch.rand(2, 2 << 20, device="npu")
    expected = on_cpu(F.huber_loss(x, y, delta=0.5))
    placement.configure("14M")
    assert_same_bits(F.huber_loss(x, y, delta=0.5), expected)


def unscale(grads, found):
    factor = torch.full((1,), 0.1, device=found.device)
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found, factor)
    return grads, found


@pytest.mark.parametrize("dtype", FLOATS)
def test_unscaling_finds_a_bad_value_in_any_gradient(dtype):
    for bad, place, before in itertools.product([1, -math.inf, math.nan], [0, 2, 3], [0.0, 1.0]):
        grads = [sample(shape, dtype) for shape in [(), (0,), (9, 8), (70, 33)]]
        grads[2:] = grads[2][:, ::2], grads[3].t()
        grads[place][(-1,) * grads[place].dim()] = bad
        grads[2][0] = torch.finfo(dtype).max
        assert_native_agrees(unscale, grads, torch.tensor([before]))


@pytest.mark.parametrize("start", [4.0, 2.0**127])
def test_the_scale_grows_and_backs_off_as_on_the_cpu(start):
    def run(scale, streak, verdicts):
        history = []
        for found in verdicts:
            torch._amp_update_scale_(scale, streak, found, 2.0, 0.3, 2)
            history += [scale.clone(), streak.clone()]
        return history

    verdicts = torch.tensor([0.0, 0, 0, 1, 0, 0, 1, 1])
    state = torch.tensor(start), torch.tensor(0, dtype=torch.int32)
    assert_native_agrees(run, *state, verdicts, rtol=0, atol=0)


def test_a_scaled_loss_can_be_replayed():
    def run(x, y):
        loss, grads = with_gradients(F.binary_cross_entropy)(x, y)
        return loss, unscale(list(grads), x.new_zeros(1))

    with no_host_calls():
        assert_replay_is_eager(run, *torch.rand(2, 33, 7, device="npu"))
