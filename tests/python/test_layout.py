"""Between a graph's convolutions the temporaries are channels-last, and no bit changes."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional

from support import assert_replay_is_eager


@pytest.fixture
def plan_of(tmp_path):
    def plan(function, *arguments):
        assert_replay_is_eager(function, *arguments).debug_dump(tmp_path / "graph.json")
        return json.loads((tmp_path / "graph.json").read_text())

    return plan


def convolution(inputs, outputs, size=1, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options).npu()


def norm(channels):
    layer = nn.BatchNorm2d(channels).eval()
    for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(values, 0.5, 2)
    return layer.npu()


def convolutions(plan):
    return [launch for launch in plan["after"] if launch[0]["opcode"] == "convolution"]


def inner_images(plan):
    """Those that convolutions read and write, but for the graph's input and output."""
    images = [image for op, *_ in convolutions(plan) for image in (op["reads"][0], op["writes"][0])]
    return images[1:-1]


def are_channels_last(images):
    return len(images) > 0 and all(image["strides"][-1] == 1 for image in images)


@torch.no_grad()
def test_norm_residual_and_activation_are_one_epilogue_in_the_products_place(plan_of):
    first, second, shortcut = convolution(8, 24, 3), convolution(24, 24, 3), convolution(24, 24)
    last, norms = convolution(24, 8), [norm(24) for _ in range(3)]

    def block(x):
        x = functional.hardswish(norms[0](first(x)))
        return last((norms[1](second(x)) + norms[2](shortcut(x))).relu_())

    plan = plan_of(block, torch.randn(2, 8, 9, 7, device="npu"))
    assert are_channels_last(inner_images(plan))
    assert [len(launch) for launch in convolutions(plan)] == [2, 1, 2, 1]
    others = [op for launch in plan["after"] if launch not in convolutions(plan) for op in launch]
    assert all(len(written["shape"]) <= 2 for op in others for written in op["writes"])
    places = {own["buffer"]: own["offset"] for own in plan["arena"]["temporaries"]}
    for product, epilogue in convolutions(plan)[::2]:
        assert places[product["writes"][0]["buffer"]] == places[epilogue["writes"][0]["buffer"]]


def shuffled(x):
    return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def normalised_tokens(x):
    tokens = functional.layer_norm(x.flatten(2).transpose(1, 2), x.shape[1:2])
    return tokens.transpose(1, 2).reshape(x.shape).contiguous()


BETWEEN = {
    "slices": lambda x: torch.cat([x.chunk(2, 1)[1].relu(), x[:, :16] * 2], 1),
    "in place": lambda x: (x[:, 8:, 1:].neg_(), x.flatten(1).mul_(3), x)[2],
    "gate": lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "group norm": lambda x: functional.silu(functional.group_norm(x, 4)),
    "shuffle": shuffled,
    "tokens": normalised_tokens,
}


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_layout_spreads_through_views_and_reductions(dtype, plan_of):
    layers = [convolution(32, 32).to(dtype) for _ in range(len(BETWEEN) + 1)]

    def network(x):
        for layer, between in zip(layers[:-1], BETWEEN.values(), strict=True):
            x = between(layer(x))
        return layers[-1](x)

    x = torch.randn(2, 32, 6, 10, device="npu", dtype=dtype)
    assert are_channels_last(inner_images(plan_of(network, x)))


@torch.no_grad()
def test_a_copy_that_only_transposed_is_dropped(plan_of):
    layer, weight = convolution(8, 32, 3), torch.randn(32, 40, device="npu")

    def embed(x):
        return layer(x).flatten(2).transpose(1, 2).contiguous() @ weight

    plan = plan_of(embed, torch.randn(2, 8, 6, 7, device="npu"))
    assert [len(launch) for launch in plan["after"][-2:]] == [1, 1]
    assert plan["after"][-2:-1] == convolutions(plan)


@torch.no_grad()
@pytest.mark.parametrize("reader", [torch.i0, lambda y: y[0, :4].flatten(1) @ y[1, 4].view(-1, 1)])
def test_an_op_whose_bits_may_depend_on_strides_keeps_its_layout(reader, plan_of):
    layer = convolution(8, 16)
    plan = plan_of(lambda x: reader(layer(x)), torch.randn(2, 8, 6, 7, device="npu"))
    assert convolutions(plan)[0][0]["writes"][0]["strides"][-1] == 6 * 7


@torch.no_grad()
def test_the_accuracy_checker_follows_the_layout(plan_of, monkeypatch, capfd):
    first, last = convolution(8, 32), convolution(32, 8)
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY", "1")
    x = torch.randn(2, 8, 6, 10, device="npu")
    plan = plan_of(lambda: last(BETWEEN["in place"](BETWEEN["gate"](first(x)))))
    assert are_channels_last(inner_images(plan))
    assert capfd.readouterr().out == ""


def test_a_training_step_keeps_its_bits(plan_of):
    model = nn.Sequential(
        *(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16, track_running_stats=False), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.ConvTranspose2d(16, 24, 3, stride=2), nn.GroupNorm(3, 24)),
        nn.Conv2d(24, 24, 3, groups=24),
    ).npu()

    def gradients(x):
        return torch.autograd.grad(model(x).square().mean(), list(model.parameters()))

    assert are_channels_last(
        inner_images(plan_of(gradients, torch.randn(3, 8, 12, 14, device="npu")))
    )
