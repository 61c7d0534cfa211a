import diffusers
import pytest
import torch
import transformers

from language_models import sentence, tokenizer
from stock import assert_on, compared


def autoencoder(**changes):
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 16],
        norm_num_groups=4,
        **changes,
    ).eval()


def unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        block_out_channels=[16, 32],
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
    ).eval()


def stable_diffusion():
    words = tokenizer()
    words.model_max_length = 8
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    text = transformers.CLIPTextConfig(
        vocab_size=64, num_attention_heads=2, bos_token_id=0, eos_token_id=1, **sizes
    )
    scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1)
    encoder = transformers.CLIPTextModel(text).eval()
    return diffusers.StableDiffusionPipeline(
        autoencoder(), encoder, words, unet(), scheduler, None, None, requires_safety_checker=False
    )


def images(pipeline, **options):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(1)
    return pipeline(num_inference_steps=3, generator=generator, output_type="pt", **options).images


@compared(1e-3)
def test_stable_diffusion(device, folder):
    return images(stable_diffusion().to(device), prompt=[sentence(1, 5), sentence(2, 7)])


@compared(1e-3)
def test_stable_diffusion_with_offloading(device, folder):
    pipelines = [stable_diffusion() for _ in range(3)]
    if device == "npu":
        pipelines[0].enable_model_cpu_offload()
        pipelines[1].enable_sequential_cpu_offload()
        pipelines[2].enable_group_offload(
            torch.device("npu"), offload_type="leaf_level", use_stream=True, record_stream=True
        )
    results = [images(pipeline, prompt=sentence(1, 5)) for pipeline in pipelines]
    assert {own.device.type for own in results} == {device}
    return results


@compared()
def test_a_training_step_of_a_unet(device, folder):
    model, noisy, text = unet().to(device), torch.randn(2, 4, 8, 8), torch.randn(2, 5, 16)
    model.enable_gradient_checkpointing()
    steps = torch.tensor([3, 700], device=device)
    model(noisy.to(device), steps, text.to(device)).sample.square().mean().backward()
    return [own.grad for own in model.parameters()]


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=[4, 4, 8],
    ).eval()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    vae = autoencoder(shift_factor=0.1)
    return diffusers.FluxPipeline(scheduler, vae, None, None, None, None, transformer)


@compared(1e-3)
def test_flux(device, folder):
    pipeline = flux().to(device)
    assert_on(device, pipeline.transformer)
    text = {"prompt_embeds": torch.randn(1, 5, 16), "pooled_prompt_embeds": torch.randn(1, 8)}
    options = {name: own.to(device) for name, own in text.items()} | {"height": 16, "width": 16}
    default = images(pipeline, **options)
    if device == "npu":
        pipeline.transformer.enable_npu_flash_attention()
    return default, images(pipeline, **options)


def masked_unet(place):
    mask = torch.arange(5) < torch.tensor([[5], [2]])
    inputs = (torch.randn(2, 4, 8, 8), torch.tensor(10.0), torch.randn(2, 5, 16))
    return unet(), map(place, inputs), {"encoder_attention_mask": place(mask.float())}


def joint_transformer(place):
    model = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        caption_projection_dim=16,
        pooled_projection_dim=8,
        qk_norm="rms_norm",
    )
    inputs = (torch.randn(2, 4, 8, 8), torch.randn(2, 5, 16), torch.randn(2, 8), torch.ones(2))
    return model, map(place, inputs), {}


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("build", [masked_unet, joint_transformer])
def test_npu_flash_attention_changes_no_result(build, dtype, device):
    model, inputs, options = build(lambda tensor: tensor.to(device, dtype))
    model, inputs = model.to(device, dtype).eval(), list(inputs)
    expected = model(*inputs, **options).sample
    for switch in (model.enable_npu_flash_attention, model.disable_npu_flash_attention):
        switch()
        torch.testing.assert_close(model(*inputs, **options).sample, expected, atol=0, rtol=0)
