"""Convolution against PyTorch's CPU kernels in float64."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional

from support import (
    assert_replay_is_eager,
    assert_same_bits,
    counting,
    no_host_calls,
    on_cpu,
    on_npu,
    with_gradients,
)
from torch_cairn import _C

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gaps(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def random_layer(rng, dtype):
    axes, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 19])
    inputs, outputs = (rng.choice([1, 1, 3, 17] if groups < 19 else [1, 1, 2]) for _ in range(2))
    taps, stride, dilation = ([rng.choice([1, 1, 2, 3]) for _ in range(axes)] for _ in range(3))
    padding = [rng.randint(0, 2) for _ in range(axes)]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if rng.random() < 0.4:
        name, weight = f"conv_transpose{axes}d", (groups * inputs, outputs, *taps)
        options["output_padding"] = [rng.randrange(own) for own in stride]
    else:
        name, weight = f"conv{axes}d", (groups * outputs, inputs, *taps)
    image = (rng.randint(0, 3), groups * inputs, *(rng.randint(7, 11) for _ in range(axes)))
    layouts = [torch.clone, channels_last, with_gaps]
    tensors = [rng.choice(layouts)(torch.randn(shape, dtype=dtype)) for shape in (image, weight)]
    tensors += [torch.randn(groups * outputs, dtype=dtype)] * rng.randint(0, 1)
    return partial(getattr(functional, name), **options), tensors


def gradients(layer, pull, *tensors):
    leaves = [own.detach().requires_grad_() for own in tensors]
    out = layer(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, pull)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_random_layers_and_their_gradients_are_native_and_right(dtype):
    rng = random.Random(str(dtype))
    for _ in range(60):
        layer, tensors = random_layer(rng, dtype)
        wide = [own.double() for own in tensors]
        pull = torch.randn(layer(*wide).shape, dtype=dtype)
        placed = on_npu([pull, *tensors])
        with no_host_calls():
            results = gradients(layer, *placed)
        for own, expected in zip(results, gradients(layer, pull.double(), *wide), strict=True):
            assert own.dtype == dtype
            scale = expected.abs().max().item() if expected.numel() else 0
            torch.testing.assert_close(
                own.cpu().double(), expected, rtol=TOLERANCES[dtype], atol=2e-6 * scale
            )


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("of_weight", [torch.clone, channels_last])
@pytest.mark.parametrize("of_input", [torch.clone, channels_last])
def test_results_have_the_cpus_memory_format(axes, of_input, of_weight):
    layer = with_gradients(getattr(functional, f"conv{axes}d"))
    tensors = of_input(torch.randn(2, 8, *[9] * axes)), of_weight(torch.randn(4, 8, *[3] * axes))
    (out, grads), (expected, expected_grads) = layer(*on_npu(tensors)), layer(*tensors)
    assert out.stride() == expected.stride()
    assert grads[0].stride() == expected_grads[0].stride()


def test_an_image_with_no_batch_and_same_padding():
    layer = with_gradients(partial(functional.conv2d, padding="same", dilation=(2, 1)))
    tensors = torch.randn(3, 9, 8), torch.randn(5, 3, 2, 3)
    torch.testing.assert_close(on_cpu(layer(*on_npu(tensors))), layer(*tensors))


def test_a_huge_padding_or_dilation_costs_only_what_it_reads():
    tensors = torch.randn(1, 2, 3, 3), torch.randn(2, 2, 3, 3)
    far = 10**8
    with no_host_calls():
        out = functional.conv2d(*on_npu(tensors), padding=far, dilation=far)
    torch.testing.assert_close(out.cpu(), functional.conv2d(tensors[0], tensors[1][..., 1:2, 1:2]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: functional.conv2d(x[:, :3], w),
        lambda x, w: functional.conv2d(x[..., :2], w),
        lambda x, w: functional.conv2d(x, w, stride=0),
        lambda x, w: functional.conv2d(x, w, padding=-1),
        lambda x, w: functional.conv2d(x, w, dilation=0),
        lambda x, w: functional.conv2d(x, w, groups=3),
        lambda x, w: functional.conv2d(x, w, stride=(1, 1, 1)),
        lambda x, w: functional.conv2d(x, w, x[0, 0, 0, :3]),
        lambda x, w: functional.conv2d(x, w.half()),
        lambda x, w: functional.conv2d(x, w[:0]),
        lambda x, w: functional.conv2d(x[..., :0], w, padding=2),
        lambda x, w: functional.conv_transpose2d(x, w, output_padding=1),
        lambda x, w: functional.conv_transpose2d(x, w, padding=9),
    ],
)
def test_bad_arguments_get_pytorchs_errors(call):
    tensors = torch.randn(1, 4, 6, 6), torch.randn(4, 4, 3, 3)
    with pytest.raises(RuntimeError) as expected:
        call(*tensors)
    with pytest.raises(RuntimeError) as actual:
        call(*on_npu(tensors)).cpu()
    assert str(actual.value).splitlines()[0] == str(expected.value).splitlines()[0]


@pytest.mark.filterwarnings("ignore:.*jit")
def test_jit_trace_records_a_convolution():
    layer = torch.nn.Conv2d(2, 3, 3).npu()
    first, second = torch.randn(2, 1, 2, 5, 5, device="npu")
    assert_same_bits(torch.jit.trace(layer, first)(second), layer(second))


@pytest.fixture
def winograd():
    before = _C.set_optimizing(True)
    yield
    _C.set_optimizing(before)


def block(image, first, second, third):
    hidden = functional.conv2d(image, first, padding=1).relu()
    hidden = functional.conv2d(hidden, second, stride=2, padding=1, groups=len(second)).tanh()
    return functional.conv_transpose2d(hidden, third, stride=2, groups=2) * 2


def block_tensors(batch, side, layout=torch.clone):
    shapes = (batch, 32, side, side + 1), (48, 32, 3, 3), (48, 1, 3, 3), (48, 3, 2, 2)
    return [layout(torch.randn(shape, device="npu") / 4) for shape in shapes]


@pytest.mark.usefixtures("winograd")
def test_a_replay_has_eager_modes_bits():
    tensors = block_tensors(2, 14)
    assert_replay_is_eager(block, *tensors)
    assert_replay_is_eager(partial(gradients, block, torch.ones_like(block(*tensors))), *tensors)


@pytest.mark.usefixtures("winograd")
@pytest.mark.parametrize(
    ("batch", "side", "layout"), [(1, 300, torch.clone), (3, 200, channels_last)]
)
def test_a_ram_budget_changes_no_bit(placement, batch, side, layout):
    tensors = block_tensors(batch, side, layout)
    pull = torch.randn_like(block(*tensors))
    with counting() as whole:
        expected = on_cpu(gradients(block, pull, *tensors))
    placement.configure("24M")
    with counting() as tiled:
        assert_same_bits(gradients(block, pull, *tensors), expected)
    assert tiled["launches"] > 2 * whole["launches"]


def test_a_window_that_spans_most_of_the_image_is_not_cut_into_single_pixels(placement):
    layer = partial(functional.conv2d, padding=100, dilation=200)
    tensors = torch.randn(1, 16, 700, 700, device="npu"), torch.randn(2, 16, 3, 3, device="npu")
    expected = layer(*tensors).cpu()
    placement.configure("32M")
    with counting() as tiled:
        out = layer(*tensors)
    assert_same_bits(out, expected)
    assert 1 < tiled["launches"] < 1000
