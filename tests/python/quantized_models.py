"""Small models for the tests of quantisation, and what to compare them with."""

import copy

import torch

import quantized_reference as reference
from torch_cairn._quantization import QuantizedWeight

SIZES = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 90,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1}
OPTIONS = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "gemma2": {"head_dim": 16},  # its embedding scales
    "falcon": {},  # its linear layers have their own forward
    "mixtral": EXPERTS | {"intermediate_size": 48},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 40},
    "gpt_oss": EXPERTS | {"head_dim": 16, "intermediate_size": 40},  # transposed, with biases
    "jetmoe": EXPERTS | {"num_key_value_heads": 2, "kv_channels": 16},
    "llama4_text": EXPERTS | {"head_dim": 16, "intermediate_size_mlp": 64},
}


def language_model(transformers, kind="llama", **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | OPTIONS[kind] | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.02)
            elif "router" in name or "gate." in name:  # so that experts get uneven shares
                parameter.mul_(10)
    return model


def tokens(device="npu"):
    return (torch.arange(14).view(2, 7) * 13 % 87 + 3).to(device)


def logits(model):
    with torch.no_grad():
        return model(tokens(model.device)).logits


def quantized_names(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return {name for name, own in parameters if isinstance(own, QuantizedWeight)}


def values_of(weight):
    """By the reference, not by Cairn's kernels."""
    values = reference.dequantize(weight.packed, weight.format, weight.rows, weight.columns)
    return values.mT if weight.transposed else values


def float_twin(quantized, original):
    """The float model on the CPU, with the values that the quantised one stores."""
    twin = copy.deepcopy(original).cpu()
    for name in quantized_names(quantized):
        twin.get_parameter(name).data.copy_(values_of(quantized.get_parameter(name)))
    return twin


def snapshot(model):
    return {key: value.cpu().clone() for key, value in model.state_dict().items()}


def assert_state_is(model, expected):
    torch.testing.assert_close(snapshot(model), expected, rtol=0, atol=0, equal_nan=True)
