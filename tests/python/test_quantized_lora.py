"""peft's adapters on quantised models."""

import copy

import pytest
import torch

from quantized_models import (
    assert_state_is,
    float_twin,
    language_model,
    logits,
    quantized_names,
    snapshot,
    tokens,
)
from quantized_reference import relative_error
from support import assert_same_bits
from torch_cairn import quantize


@pytest.fixture(scope="module")
def peft(transformers):
    import peft

    return peft


def with_lora(peft, model, **options):
    torch.manual_seed(1)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def loss_of(model):
    ids = tokens(model.device)
    return model(ids, labels=ids).loss


def gradients(model):
    loss_of(model).backward()
    return torch.cat([own.grad.flatten() for own in model.parameters() if own.requires_grad])


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"]}),
        ("gpt2", {}),
        ("mixtral", {"target_modules": ["q_proj", "v_proj"]}),
        ("mixtral", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("gpt2", {"use_dora": True}),
    ],
)
def test_adapters_get_the_gradients_of_a_float_model(transformers, peft, kind, options):
    # Every token takes every expert, since rounding may tip a router's choice.
    original = language_model(transformers, kind, num_experts_per_tok=4)
    base = quantize(copy.deepcopy(original), "int4")
    twin = with_lora(peft, float_twin(base, original), **options).eval()
    model = with_lora(peft, base, **options).npu().eval()
    assert relative_error(gradients(model), gradients(twin)) < 0.04


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(transformers, peft, reentrant):
    base = quantize(language_model(transformers).to("npu", torch.bfloat16), "int4")
    names = quantized_names(base)
    base = peft.prepare_model_for_kbit_training(base)
    assert (quantized_names(base), base.dtype) == (names, torch.float32)
    model = with_lora(peft, base).train()
    expected = gradients(model)
    model.zero_grad()
    model.activation_checkpointing_enable(
        activation_checkpointing_kwargs={"use_reentrant": reentrant}
    )
    model.enable_input_require_grads()
    assert_same_bits(gradients(model), expected)


def test_trainer_fits_an_adapter_that_loads_again(transformers, peft, tmp_path):
    def fresh():
        auto = transformers.AutoModelForCausalLM
        return auto.from_pretrained(tmp_path / "base", device_map="npu")

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=8, learning_rate=0.02, report_to=[], disable_tqdm=True
        )
        rows = [{"input_ids": row, "labels": row} for row in tokens("cpu")]
        transformers.Trainer(model, arguments, train_dataset=rows).train()

    quantize(language_model(transformers), "int4").save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="attach trainable adapters"):
        train(fresh())
    model = with_lora(peft, fresh(), init_lora_weights=True)
    before = loss_of(model).item()
    train(model)
    model.npu().eval()
    assert loss_of(model).item() < before - 0.3
    loaded = fresh()
    loaded.load_adapter(tmp_path / "checkpoint-8")
    assert_same_bits(logits(loaded), logits(model))
    loaded = peft.PeftModel.from_pretrained(fresh(), tmp_path / "checkpoint-8")
    assert_same_bits(logits(loaded), logits(model))
    assert_state_is(model.unload(), snapshot(fresh()))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_needs_float_weights(transformers, peft, safe_merge, options):
    model = with_lora(peft, quantize(language_model(transformers).npu(), "int4"), **options).eval()
    expected = logits(model)
    with pytest.raises(RuntimeError, match=r"model\.dequantize\(\)"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_same_bits(logits(model), expected)
    model.dequantize()
    assert relative_error(logits(model.merge_and_unload(safe_merge=safe_merge)), expected) < 0.03


def test_quantize_leaves_adapters_trainable(transformers, peft):
    model = with_lora(peft, language_model(transformers))
    trained = model.get_nb_trainable_parameters()
    quantize(model, "int4")
    assert model.get_nb_trainable_parameters() == trained
    assert len(quantized_names(model)) == 2 * 7 + 2
    assert model.get_base_model().is_quantized
