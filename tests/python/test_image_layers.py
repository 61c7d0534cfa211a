"""Pooling, batch and group norm, upsampling, padding and shuffles against PyTorch's CPU."""

import copy
import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from support import (
    assert_native_agrees,
    assert_replay_is_eager,
    assert_same_bits,
    no_host_calls,
    on_cpu,
    on_npu,
    sample,
    with_gradients,
)

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
LINE, PLANE, VOLUME = (3, 5, 41), (2, 19, 11, 21), (2, 5, 6, 7, 9)


def case(function, shape, *arguments, **options):
    return lambda x: function(x, *arguments, **options), shape


def resized(shape, mode, size=None, scale=None, **options):
    return case(F.interpolate, shape, size, scale, mode, **options)


def with_parameters(function):
    """The weight and bias are made of the input, so that its gradient holds theirs."""

    def normalise(x):
        weight, bias = x.movedim(1, 0).flatten(1)[:, :2].T.contiguous()
        return function(x, weight=weight, bias=bias)

    return normalise


def frozen_batch_norm(x, **parameters):
    steps = torch.arange(x.shape[1], dtype=x.dtype, device=x.device)
    return F.batch_norm(x, steps / 8 - 1, steps / 4 + 1, **parameters)


train_batch_norm = partial(F.batch_norm, running_mean=None, running_var=None, training=True)

RESAMPLINGS = {
    "max 1d": case(F.max_pool1d, LINE, 4, 3, 2),
    "max 2d": case(F.max_pool2d, (2, 83, 9, 35), 3, 2, 1),
    "max dilated": case(F.max_pool2d, PLANE, (3, 5), (2, 3), (1, 2), (2, 3), ceil_mode=True),
    "max with gaps": case(F.max_pool2d, PLANE[1:], 2, 4),
    "max in boxes": case(F.max_pool2d, (1, 17, 70, 67), 3, 1, 1),
    "max 3d": case(F.max_pool3d, VOLUME, (2, 3, 2), (1, 2, 2), 1, ceil_mode=True),
    "average 1d": case(F.avg_pool1d, LINE, 5, 2, 2, count_include_pad=False),
    "average 2d": case(F.avg_pool2d, PLANE, (3, 4), 2, (1, 2), ceil_mode=True),
    "average divided": case(F.avg_pool2d, PLANE, 3, 2, 1, divisor_override=-7),
    "average of all": case(F.avg_pool2d, PLANE, PLANE[2:]),
    "average 3d": case(F.avg_pool3d, VOLUME, 3, 2, 1, True, False),
    "adaptive average 1d": case(F.adaptive_avg_pool1d, LINE, 7),
    "adaptive average 2d": case(F.adaptive_avg_pool2d, PLANE, (17, 4)),
    "adaptive average 3d": case(F.adaptive_avg_pool3d, VOLUME, (4, 1, 5)),
    "adaptive max 2d": case(F.adaptive_max_pool2d, PLANE, (3, 25)),
    "adaptive max 3d": case(F.adaptive_max_pool3d, VOLUME, (5, 2, 4)),
    "nearest 1d": resized(LINE, "nearest", scale=2.01),
    "nearest whole": resized(PLANE, "nearest", scale=(2, 3)),
    "nearest nearly double": resized(PLANE, "nearest", scale=2.04),
    "nearest 3d": resized(VOLUME, "nearest", (4, 7, 20)),
    "nearest exact": resized(PLANE, "nearest-exact", scale=(0.6, 1.7)),
    "linear": resized(LINE, "linear", scale=0.37),
    "bilinear": resized(PLANE, "bilinear", scale=(1.05, 2.5)),
    "bilinear aligned": resized((1, 3, 40, 33), "bilinear", (1, 150), align_corners=True),
    "bilinear in boxes": resized((1, 18, 30, 33), "bilinear", (71, 64)),
    "trilinear": resized(VOLUME, "trilinear", (9, 3, 9)),
    "bicubic": resized(PLANE, "bicubic", (25, 8)),
    "bicubic aligned": resized((2, 3, 2, 5), "bicubic", (7, 11), align_corners=True),
}
MOVES = {
    "constant": case(F.pad, PLANE, (1, 2, 0, 3, 1, 0), value=1.5),
    "constant cropping": case(F.pad, PLANE, (-2, 3, 1, -4)),
    "reflect 1d": case(F.pad, LINE, (40, -3), "reflect"),
    "reflect 2d": case(F.pad, PLANE, (2, 20, -9, 7), "reflect"),
    "reflect 3d": case(F.pad, VOLUME[1:], (1, 2, 3, 0, 5, 1), "reflect"),
    "replicate 2d": case(F.pad, PLANE, (30, 1, -11, 4), "replicate"),
    "replicate 3d": case(F.pad, VOLUME, (2, -1, 1, 1, 0, 3), "replicate"),
    "circular": case(F.pad, PLANE, (3, -2, 11, 1), "circular"),
    "pixel shuffle": case(F.pixel_shuffle, (2, 18, 5, 7), 3),
    "pixel unshuffle": case(F.pixel_unshuffle, (2, 3, 6, 10), 2),
    "channel shuffle": case(F.channel_shuffle, (2, 12, 5, 7), 4),
}
NORMS = {
    "batch norm of rows": (with_parameters(train_batch_norm), (37, 5)),
    "batch norm": (with_parameters(train_batch_norm), PLANE),
    "batch norm 3d": (train_batch_norm, VOLUME),
    "frozen batch norm": (with_parameters(frozen_batch_norm), PLANE),
    "group norm": (with_parameters(partial(F.group_norm, num_groups=4)), (3, 20, 5, 7)),
    "one group": case(F.group_norm, LINE, 1),
    "instance norm": (with_parameters(F.instance_norm), VOLUME),
}
CASES = RESAMPLINGS | MOVES | NORMS


def layouts(x):
    """Row-major, channels-last, and with gaps between the elements."""
    return x, x.movedim(1, -1).contiguous().movedim(-1, 1), torch.stack((x, x), -1)[..., 0]


def long_strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_near_float64s(name):
    function, shape = CASES[name]
    for dtype, tolerance in TOLERANCE.items():
        values = sample(shape, dtype)
        expected = tree_leaves(with_gradients(function)(values.double()))
        for x in on_npu(layouts(values)):
            with no_host_calls():
                actual = tree_leaves(with_gradients(function)(x))
            for own, wanted in zip(on_cpu(actual), expected, strict=True):
                assert own.dtype == dtype
                bound = tolerance * wanted.abs().max().item()
                torch.testing.assert_close(own.double(), wanted, rtol=0, atol=bound)


@pytest.mark.parametrize("name", CASES)
def test_results_have_the_cpus_strides(name):
    function, shape = CASES[name]
    for x in layouts(sample(shape)):
        if x.dim() == 4 and "3d" in name and not x.is_contiguous():
            continue  # the CPU takes such a volume for a batch of planes, and refuses it
        assert long_strides(function(on_npu(x))) == long_strides(function(x))


@pytest.mark.parametrize("name", sorted(RESAMPLINGS.keys() - {"average of all"}))
def test_resampling_gives_the_same_bits_for_any_strides(name):
    function, shape = CASES[name]
    first, *others = map(with_gradients(function), on_npu(layouts(sample(shape))))
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize(
    "name", sorted({*RESAMPLINGS, *MOVES, "one group"} - {"max with gaps", "reflect 3d"})
)
def test_an_empty_batch_gives_empty_results(name):
    function, shape = CASES[name]
    with no_host_calls():
        out, (grad,) = with_gradients(function)(torch.empty(0, *shape[1:], device="npu"))
    assert (out.shape, grad.shape) == (function(sample(shape))[:0].shape, (0, *shape[1:]))


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_max_pooling_picks_the_last_nan_or_the_first_of_equals(dtype):
    x = sample((2, 18, 9, 20), dtype, special=True).round()
    x[0, :3] = -torch.inf
    for pool in (
        partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, dilation=(1, 2)),
        partial(F.adaptive_max_pool2d, output_size=(4, 7)),
    ):
        for given in layouts(x):
            assert_same_bits(pool(on_npu(given), return_indices=True), pool(x, return_indices=True))
            assert_same_bits(pool(on_npu(given)), pool(x))


@pytest.mark.parametrize("name", ["average 2d", "nearest exact", "batch norm 3d", "one group"])
def test_nan_and_infinity_spread_as_on_the_cpu(name):
    function, shape = CASES[name]
    x = sample(shape)
    x.view(-1)[[7, 300]] = torch.tensor([torch.nan, torch.inf])
    assert_native_agrees(function, x)


def test_integers_are_padded_shuffled_and_repeated():
    x = sample((2, 12, 6, 4), torch.uint8)
    for name in ("constant", "pixel unshuffle", "channel shuffle", "nearest whole"):
        assert_native_agrees(CASES[name][0], x)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_modes_pick_the_cpus_pixels(mode):
    for size in range(1, 24):
        x = torch.arange(float(size)).view(1, 1, 1, size)
        for wanted in (*range(1, 50, 3), 3 * size, 7 * size, 41 * size):
            assert_native_agrees(partial(F.interpolate, size=(1, wanted), mode=mode), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_large_mean_does_not_ruin_the_running_variance(kind, dtype):
    offset = 3e4 if dtype == torch.float32 else 1e10
    for x in layouts(sample((4, 6, 30, 31), dtype) + offset):
        expected = kind(6, momentum=0.7, track_running_stats=True, dtype=torch.float64)
        placed = copy.deepcopy(expected).to("npu", dtype)
        wanted = expected(x.double() - offset)
        with no_host_calls():
            actual = placed(on_npu(x))
        close = partial(torch.testing.assert_close, check_dtype=False, rtol=1e-5, atol=1e-5)
        close(placed.running_var.cpu(), expected.running_var)
        close(placed.running_mean.cpu(), expected.running_mean + 0.7 * offset)
        close(actual.cpu(), wanted, atol=2e-3)


def test_group_norm_bears_a_large_mean_and_channels_that_differ():
    x = sample((2, 8, 20, 21)) + 3e4 + torch.arange(8.0).view(8, 1, 1)
    actual = torch.native_group_norm(x.npu(), None, None, 2, 8, 420, 2, 0)[2]
    expected = x.double().view(2, 2, -1).var(2, correction=0).rsqrt()
    torch.testing.assert_close(actual.cpu(), expected.float())


def test_float32_parameters_serve_a_16_bit_input():
    x = sample((4, 6, 5, 7), torch.bfloat16)
    for module in (nn.BatchNorm2d(6), nn.GroupNorm(3, 6)):
        placed = copy.deepcopy(module).npu()
        with no_host_calls():
            (placed(x.npu()) * x.npu()).sum().backward()
        (module(x.float()) * x).sum().backward()
        torch.testing.assert_close(placed.weight.grad.cpu(), module.weight.grad)
        torch.testing.assert_close(on_cpu(dict(placed.state_dict())), dict(module.state_dict()))


def test_the_batch_norm_overloads_that_exported_programs_call():
    def run(x, mean, variance):
        aten, settings = torch.ops.aten, (0.1, 1e-5)
        running = mean.clone(), variance.clone()
        out, *saved, reserve = aten._batch_norm_with_update(x, mean, None, *running, *settings)
        grads = aten.batch_norm_backward(
            x.cos(), x, mean, *running, *saved, True, 1e-5, [True] * 3, reserve
        )
        frozen = aten._batch_norm_no_update(x, None, mean, *running, *settings)
        plain = aten._native_batch_norm_legit(x, None, None, True, *settings)
        return out, saved, running, grads, frozen, plain

    assert_native_agrees(run, sample((3, 4, 5)), *sample((2, 4)).abs())


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_max_pooling_keeps_its_indices_for_a_tangent():
    def tangent(x):
        with forward_ad.dual_level():
            out = F.max_pool2d(forward_ad.make_dual(x, x.cos()), 2)
            return forward_ad.unpack_dual(out).tangent

    assert_native_agrees(tangent, sample(PLANE))


BAD_CALLS = {
    "padding beyond half a window": lambda x: F.max_pool2d(x, 2, 2, 2),
    "window too large": lambda x: F.avg_pool2d(x, 9),
    "stride of 0": lambda x: F.max_pool2d(x, 2, (1, 0), return_indices=True),
    "three sizes": lambda x: F.avg_pool2d(x, (1, 2, 3)),
    "divisor of 0": lambda x: F.avg_pool2d(x, 2, divisor_override=0),
    "no channels": lambda x: F.adaptive_max_pool2d(x[:, :, :0], 2),
    "wrong gradient": lambda x: torch.ops.aten.avg_pool2d_backward(x, x, 2, 2, 0, 0, 0, None),
    "output of no pixels": lambda x: F.interpolate(x, (0, 3)),
    "integer image": lambda x: F.interpolate(x.long(), scale_factor=2),
    "reflection too wide": lambda x: F.pad(x, (5, 0, 0, 0), "reflect"),
    "all cropped": lambda x: F.pad(x, (-3, -3, 0, 0), "replicate"),
    "channels not square": lambda x: F.pixel_shuffle(x, 3),
    "unequal groups": lambda x: F.channel_shuffle(x, 3),
    "short weight": lambda x: F.group_norm(x, 2, x[0, :3, 0, 0]),
    "wider weight": lambda x: train_batch_norm(x, weight=x[0, :, 0, 0].double()),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_arguments_get_pytorchs_own_errors(call):
    x = sample((2, 4, 5, 5))
    with pytest.raises(RuntimeError) as expected:
        call(x)
    with pytest.raises(type(expected.value)) as actual:
        call(x.npu())
    assert str(expected.value).splitlines()[0] in str(actual.value)


def test_max_pooling_allocates_no_indices_without_a_gradient():
    x = torch.randn(4, 16, 32, 32, device="npu", requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        with mode():
            size = F.max_pool2d(x, 2).nbytes
        assert torch.npu.max_memory_allocated() - before < 2 * size


def network():
    return nn.Sequential(
        nn.ReflectionPad2d(1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Upsample(scale_factor=2),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.PixelShuffle(2),
        nn.AvgPool2d(3, 2),
    )


def test_replay_gives_eager_bits():
    def step(x):
        out = placed(x.requires_grad_())
        return out.detach(), torch.autograd.grad(out.square().sum(), x)

    placed = network().npu()
    for x in on_npu(layouts(sample((2, 8, 9, 11)))[:2]):
        assert_replay_is_eager(step, x)
        assert_replay_is_eager(torch.no_grad(placed), x)


def test_a_graph_does_not_write_indices_that_nothing_reads(tmp_path):
    x = torch.randn(2, 8, 9, 11, device="npu", requires_grad=True)
    graph = assert_replay_is_eager(lambda: F.max_pool2d(x, 2).detach())
    graph.debug_dump(tmp_path / "dump")
    dump = json.loads((tmp_path / "dump").read_text())
    assert [len(op["writes"]) for op in (*dump["before"], *dump["after"][0])] == [2, 1]


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_compiled_training_step_agrees_with_the_cpu():
    expected, x = network(), sample((2, 8, 9, 11))
    placed = copy.deepcopy(expected).npu()
    with no_host_calls():
        actual = with_gradients(torch.compile(placed))(x.npu())
    torch.testing.assert_close(on_cpu(actual), with_gradients(expected)(x))
    torch.testing.assert_close(on_cpu(dict(placed.state_dict())), dict(expected.state_dict()))
