"""peft and trl."""

from unittest import mock

import datasets
import peft
import torch
import trl

from language_models import sentence, tiny, tokenizer, trained, training
from stock import assert_on, compared


def rows(**lengths):
    return datasets.Dataset.from_list(
        [
            {name: sentence(seed + length, length + seed % 3) for name, length in lengths.items()}
            for seed in range(16)
        ]
    )


def saved(folder):
    """trl loads a reference model from where the model came from."""
    tiny().save_pretrained(folder / "base")
    return type(tiny()).from_pretrained(folder / "base")


def lora(**options):
    return peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options
    )


def adapted(config, device, folder):
    """Trains an adapter for a step, saves it, and loads it into another copy of the model."""
    base = saved(folder)
    model = peft.get_peft_model(base, config).to(device).eval()
    tokens = torch.arange(2, 26, device=device).view(2, 12)
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.save_pretrained(folder / "adapter")
    other = type(base).from_pretrained(folder / "base").to(device)
    loaded = peft.PeftModel.from_pretrained(other, folder / "adapter")
    assert_on(device, loaded)
    if not config.is_prompt_learning:
        loaded = loaded.merge_and_unload()
    logits = loaded(input_ids=tokens).logits
    torch.testing.assert_close(logits, model(input_ids=tokens).logits, atol=1e-4, rtol=1e-4)
    return logits


@compared()
def test_lora(device, folder):
    return adapted(lora(), device, folder)


@compared()
def test_dora(device, folder):
    return adapted(lora(use_dora=True), device, folder)


@compared()
def test_prefix_tuning(device, folder):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return adapted(config, device, folder)


def fine_tuned(model, device, folder, adapter=None, **changes):
    arguments = trl.SFTConfig(**training(device, folder, **changes))
    trainer = trl.SFTTrainer(
        model, arguments, None, rows(text=9), processing_class=tokenizer(), peft_config=adapter
    )
    return trained(trainer, device)


@compared()
def test_sft_with_lora(device, folder):
    return fine_tuned(tiny(), device, folder, lora())


@compared()
def test_sft_without_padding(device, folder):
    """On npu, under flash attention and with the activations offloaded."""
    is_npu = device == "npu"
    model = tiny("mistral", "flash_attention_2" if is_npu else "sdpa", sliding_window=4)
    changes = {"activation_offloading": is_npu, "gradient_checkpointing": False}
    return fine_tuned(model, device, folder, padding_free=is_npu, max_length=None, **changes)


@compared()
def test_dpo(device, folder):
    trainer = trl.DPOTrainer(
        saved(folder),
        args=trl.DPOConfig(**training(device, folder)),
        train_dataset=rows(prompt=3, chosen=4, rejected=5),
        processing_class=tokenizer(),
    )
    return trained(trainer, device)


@compared()
def test_grpo(device, folder):
    def reward(completion_ids, **_):
        return [float(sum(tokens) % 5) for tokens in completion_ids]

    changes = {"num_generations": 2, "max_completion_length": 5, "beta": 0.1}
    trainer = trl.GRPOTrainer(
        saved(folder),
        reward,
        trl.GRPOConfig(**training(device, folder, **changes)),
        rows(prompt=4),
        processing_class=tokenizer(),
    )
    draw = torch.multinomial

    def draw_on_the_cpu(weights, num_samples):  # a seed gives each device other numbers
        return draw(weights.cpu(), num_samples).to(weights.device)

    with mock.patch("torch.multinomial", draw_on_the_cpu):
        return trained(trainer, device)
