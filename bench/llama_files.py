"""A Llama checkpoint as llama.cpp's files, which are made once and kept in a folder."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llama_engine import bindings


def _describe_model(writer: Any, config: dict[str, Any]) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])


def _describe_tokenizer(writer: Any, checkpoint: Path) -> None:
    """SmolLM2's byte-pair tokenizer."""
    import gguf

    tokenizer = json.loads((checkpoint / "tokenizer.json").read_text())
    numbers = tokenizer["model"]["vocab"]
    tokens = sorted(numbers, key=numbers.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer)


def _interleave_halves(weight: Tensor, head_size: int) -> Tensor:
    """transformers rotates a head's first half with its second, and llama.cpp adjacent pairs."""
    halves = weight.view(-1, 2, head_size // 2, weight.shape[1])
    return halves.transpose(1, 2).reshape(weight.shape)


def _convert(name: str, path: Path) -> None:
    import gguf
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    wanted = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
    checkpoint = Path(snapshot_download(name, allow_patterns=wanted))
    config = json.loads((checkpoint / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(Path(name).name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    _describe_model(writer, config)
    _describe_tokenizer(writer, checkpoint)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for key, weight in load_file(checkpoint / "model.safetensors").items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _interleave_halves(weight, head_size)
        values = weight.to(torch.float16 if weight.dim() == 2 else torch.float32).numpy()
        writer.add_tensor(f"{names[key.removesuffix('.weight')]}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantize(source: Path, weights: str, path: Path) -> None:
    llama_cpp = bindings()
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{weights}")
    options.nthread = torch.get_num_threads()
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(path), options):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {weights}")


def gguf_file(folder: Path, name: str, weights: str) -> Path:
    """`weights` is llama.cpp's name for a format, such as F16 or Q4_K_M."""
    path = folder / f"{Path(name).name}-{weights}.gguf"
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        unfinished = path.with_suffix(".part")
        if weights == "F16":
            _convert(name, unfinished)
        else:
            _quantize(gguf_file(folder, name, "F16"), weights, unfinished)
        unfinished.rename(path)
    return path
