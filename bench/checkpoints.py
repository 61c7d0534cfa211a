"""The checkpoints that are run under a budget: a hub's, a random mixture of experts, a tiny one."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rows import quiet_transformers

# Qwen3-30B-A3B's.
_LAYER = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_LAYER |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_WORDS_A_LAYER = 3168  # its 48 layers have 151,936, so the embeddings keep their share of the size
_POOL = 1 << 24  # random numbers. Each matrix is a different run of them, which is quick to make

_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 4, "moe_intermediate_size": 32}


def folder_of(name: str) -> Path:
    """`name` is a folder already, or a model on the hub."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    quiet_transformers()
    wanted = ["model*.safetensors*", "*config.json", "tokenizer.json"]
    return Path(snapshot_download(name, allow_patterns=wanted))


def weight_files(checkpoint: Path) -> list[Path]:
    return sorted(checkpoint.glob("*.safetensors"))


def on_meta(checkpoint: Path) -> Any:
    library = quiet_transformers()
    with torch.device("meta"):
        config = library.AutoConfig.from_pretrained(checkpoint)
        return library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_tiny_twin(checkpoint: Path, folder: Path) -> None:
    """A model of the same kind and vocabulary, to load the libraries' code with."""
    library = quiet_transformers()
    config = library.AutoConfig.from_pretrained(checkpoint)
    config.update({name: value for name, value in _TINY.items() if hasattr(config, name)})
    library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def _layer_shapes(config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, head, inner = config.hidden_size, config.head_dim, config.moe_intermediate_size
    yield from dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,)).items()
    yield from dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (head,)).items()
    yield "self_attn.q_proj", (config.num_attention_heads * head, width)
    yield "self_attn.k_proj", (config.num_key_value_heads * head, width)
    yield "self_attn.v_proj", (config.num_key_value_heads * head, width)
    yield "self_attn.o_proj", (width, config.num_attention_heads * head)
    yield "mlp.gate", (config.num_experts, width)
    for expert in range(config.num_experts):
        yield f"mlp.experts.{expert}.gate_proj", (inner, width)
        yield f"mlp.experts.{expert}.up_proj", (inner, width)
        yield f"mlp.experts.{expert}.down_proj", (width, inner)


def _shards(config: Any) -> Iterator[dict[str, Tensor]]:
    random = torch.Generator().manual_seed(0)
    pool: Tensor = (torch.randn(_POOL, generator=random) * config.initializer_range).bfloat16()

    def weight(*shape: int) -> Tensor:
        if len(shape) == 1:
            return pool.new_ones(shape)
        count = shape[0] * shape[1]
        start = int(torch.randint(_POOL - count, (), generator=random))
        return pool[start : start + count].view(shape).clone()

    for layer in range(config.num_hidden_layers):
        shapes = _layer_shapes(config)
        yield {f"model.layers.{layer}.{name}.weight": weight(*shape) for name, shape in shapes}
    # Embeddings as small as the other weights would be drowned by attention's average over the
    # text, and every token would choose much the same experts.
    words = torch.randn(2, config.vocab_size, config.hidden_size, generator=random)
    yield {
        "model.embed_tokens.weight": words[0].bfloat16(),
        "model.norm.weight": weight(config.hidden_size),
        "lm_head.weight": (words[1] * config.initializer_range).bfloat16(),
    }


def write_random_experts(config: Any, folder: Path) -> None:
    """A Qwen3-MoE in the hub's layout: shards, with three matrices for each expert."""
    from safetensors.torch import save_file

    config.save_pretrained(folder)
    places: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(config), 1):
        name = f"model-{number:05}-of-{config.num_hidden_layers + 1:05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        places |= dict.fromkeys(shard, name)
        size += sum(own.nbytes for own in shard.values())
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def random_experts(cache: Path, layers: int) -> Path:
    """Qwen3-30B-A3B with fewer layers, of 1.2 GiB each. It is written once, and kept in `cache`."""
    folder = cache / f"Qwen3-MoE-{layers}-layers"
    if not folder.exists():
        print(f"Writing {folder}", file=sys.stderr)
        config = quiet_transformers().Qwen3MoeConfig(
            num_hidden_layers=layers,
            vocab_size=layers * _WORDS_A_LAYER,
            norm_topk_prob=True,
            dtype="bfloat16",
            **_LAYER,
        )
        unfinished = folder.with_suffix(".part")
        shutil.rmtree(unfinished, ignore_errors=True)
        write_random_experts(config, unfinished)
        unfinished.rename(folder)
    return folder
