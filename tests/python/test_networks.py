"""Tiny vision and speech networks from other libraries run natively, and agree with the CPU."""

import copy

import pytest
import torch
from torch import nn

import torch_cairn
from optimized import module_calls, reasons
from support import no_host_calls, on_cpu


def from_timm(name, size, **options):
    model = pytest.importorskip("timm").create_model(name, num_classes=7, **options)
    return model, {"x": torch.randn(3, 3, size, size)}


def resnet(_):
    return from_timm("resnet50", 64, layers=(1, 1, 1, 1), channels=(8, 8, 16, 16))


def mobilenet(_):
    return from_timm("mobilenetv3_small_050", 64)


def vit(_):
    sizes = {"img_size": 48, "embed_dim": 48, "depth": 1, "num_heads": 3}
    return from_timm("vit_small_patch16_224", 48, **sizes)


def whisper(transformers):
    sizes = {"d_model": 48, "num_mel_bins": 10, "max_source_positions": 30, "vocab_size": 90}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 3, f"{part}_ffn_dim": 64}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.WhisperConfig(
        decoder_start_token_id=1, use_cache=False, **tokens, **sizes
    )
    inputs = {
        "input_features": torch.randn(2, 10, 60),
        "decoder_input_ids": torch.randint(1, 90, (2, 5)),
    }
    return transformers.WhisperForConditionalGeneration(config), inputs


def unet(_):
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return model, {"sample": torch.randn(2, 3, 12, 12), "timestep": torch.tensor([3, 20])}


@pytest.fixture(params=[resnet, mobilenet, vit, whisper, unet], ids=lambda make: make.__name__)
def network(request, transformers):
    """Biases and norms are moved off their first values, which would hide whole branches."""
    model, inputs = request.param(transformers)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2 * (parameter.dim() == 1))
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 0.9
        model(**inputs)
    return model, inputs


def placed(network, device, dtype):
    model, inputs = network
    moved = {k: x.to(device, dtype if x.is_floating_point() else None) for k, x in inputs.items()}
    return copy.deepcopy(model).to(device, dtype), moved


def result(model, inputs):
    out = model(**inputs)
    return out if isinstance(out, torch.Tensor) else out[0]


def assert_near(actual, expected, tolerance):
    """Some gradients are 0 but for rounding, so the scale has a floor that the others set."""
    floor = 1e-2 * max(exact.norm() for exact in expected.values())
    for name, exact in expected.items():
        error = (on_cpu(actual[name]) - exact).norm() / max(exact.norm(), floor)
        assert error < tolerance, name


def test_a_training_step_is_native(network):
    def step(model, inputs):
        out = result(model.train(), inputs)
        out.sin().mean().backward()
        grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        return {"out": out.detach()}, grads, {k: x.double() for k, x in model.state_dict().items()}

    own = placed(network, "npu", torch.float32)
    with no_host_calls():
        actual = step(*own)
    expected = step(*placed(network, "cpu", torch.float64))
    for values, exact, tolerance in zip(actual, expected, (1e-4, 2e-3, 1e-5), strict=True):
        assert_near(values, exact, tolerance)


@torch.no_grad()
def test_inference_is_native_with_and_without_optimize(network):
    network[0].eval()
    expected = {"out": result(*placed(network, "cpu", torch.float64))}
    model, inputs = placed(network, "npu", torch.float32)
    with no_host_calls(), reasons() as refusals:
        assert_near({"out": result(model, inputs)}, expected, 1e-4)
        torch_cairn.optimize(model)
        for _ in range(3):
            with module_calls() as calls:
                assert_near({"out": result(model, inputs)}, expected, 1e-4)
    assert (len(calls), refusals) == (1, [])
