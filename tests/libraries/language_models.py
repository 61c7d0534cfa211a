"""Tiny language models, and what it takes to train them with nothing downloaded."""

import tokenizers
import transformers

WORDS = ["<pad>", "<end>", *(f"w{number}" for number in range(62))]


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )


def sentence(seed, length):
    return "".join(f"w{(seed * 7 + place * place) % 62} " for place in range(length))


def tiny(kind="llama", attention=None, auto=transformers.AutoModelForCausalLM, **changes):
    sizes = {
        "vocab_size": len(WORDS),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": 1,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    return auto.from_config(config, attn_implementation=attention).eval()


def training(device, folder, **changes):
    """Arguments of a Trainer. Adam would magnify the rounding of gradients that are nearly 0."""
    return {
        "output_dir": folder,
        "use_cpu": device == "cpu",
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | changes


def trained(trainer, device, **options):
    """The losses, and the weights that were trained."""
    trainer.train(**options)
    assert trainer.model.device.type == device
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == trainer.args.max_steps
    return losses, [own for own in trainer.model.parameters() if own.requires_grad]
