"""What splits.py counts: the benchmark's models with random weights, and some single ops."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import cases
from networks import NETWORKS, Network, timm_model
from rows import quiet_transformers

Work = Callable[[], object]
LAYERS = 2  # of a language model; they stand for all of its layers
VOCABULARY = 49152
# Layers, width, heads, key heads and the MLP's width.
SMOL = {
    "135M": (30, 576, 9, 3, 1536),
    "360M": (32, 960, 15, 5, 2560),
    "1.7B": (24, 2048, 32, 32, 8192),
}


@dataclass(frozen=True)
class Subject:
    setup: Callable[[], Work]
    layers: int = LAYERS

    def weight(self, shapes: list[list[int]]) -> float:
        """A launch over the vocabulary counts once, and any other is taken to be a layer's."""
        return 1 if any(VOCABULARY in shape for shape in shapes) else self.layers / LAYERS


def _normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="npu")


def _optimized(model: Any) -> Any:
    import torch_cairn

    return torch_cairn.optimize(model)


def _smol(size: str, weights: str) -> Any:
    import torch_cairn

    _, width, heads, key_heads, inner = SMOL[size]
    library = quiet_transformers()
    config = library.LlamaConfig(
        num_hidden_layers=LAYERS,
        vocab_size=VOCABULARY,
        hidden_size=width,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        intermediate_size=inner,
        tie_word_embeddings=True,
        max_position_embeddings=1 << 16,
    )
    with torch.device("npu"):
        dtype = torch.float32 if weights == "float32" else torch.bfloat16
        model = library.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    if weights.startswith("int"):
        torch_cairn.quantize(model, weights)
    return model


def _generation(size: str, weights: str, cached: int, prompt: int, new_tokens: int) -> Work:
    model = _optimized(_smol(size, weights))
    tokens = torch.randint(1000, (1, cached + prompt), device="npu")
    cache = quiet_transformers().DynamicCache(config=model.config)
    for layer in range(LAYERS if cached else 0):
        cache.update(*_normal(2, 1, SMOL[size][3], cached, 64, dtype=model.dtype), layer)

    def work() -> object:
        if cached:
            cache.crop(cached - int(cache.get_seq_length()))
        return model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            cache=cache if cached else None,
            max_new_tokens=new_tokens,
            eos_token_id=None,
        )

    return work


def _decoding(size: str, weights: str, cached: int = 100) -> Subject:
    return Subject(partial(_generation, size, weights, cached, 1, 16), SMOL[size][0])


def _step(model: Any, loss_of: Callable[[], Tensor]) -> Work:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def work() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(loss_of())
        optimizer.step()

    return work


def _lora_step() -> Work:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(_smol("135M", "float32"), LoraConfig(target_modules="all-linear"))
    tokens = torch.randint(1000, (2, 128), device="npu")
    return _step(model, lambda: model(tokens, labels=tokens).loss)


def _image_step(name: str) -> Work:
    model = timm_model(name).build().to("npu")
    x, labels = _normal(8, 3, 128, 128), torch.randint(1000, (8,), device="npu")
    return _step(model, lambda: functional.cross_entropy(model(x), labels))


def _inference(network: Network, inputs: Callable[[], tuple[Tensor, ...]], weights: str) -> Work:
    import torch_cairn

    with torch.device("npu"):
        model = network.source.build().eval()
    if weights:
        torch_cairn.quantize(model, weights)
    return torch.no_grad()(partial(_optimized(model), *(x.to("npu") for x in inputs())))


def _network(name: str, tokens: tuple[int, int] | None = None, weights: str = "") -> Subject:
    inputs = (lambda: (torch.randint(1000, tokens),)) if tokens else NETWORKS[name].inputs
    return Subject(partial(_inference, NETWORKS[name], inputs, weights))


def _op(function: Callable[..., object], *shapes: tuple[int, ...], **options: Any) -> Subject:
    return Subject(lambda: partial(function, *(_normal(*shape, **options) for shape in shapes)))


def _attention(heads: int, key_heads: int, keys: int) -> Subject:
    attend = partial(functional.scaled_dot_product_attention, enable_gqa=True)
    cache = (1, key_heads, keys, 64)
    return _op(attend, (1, heads, 1, 64), cache, cache, dtype=torch.bfloat16)


def _paged(sequences: int, queries: int, keys: int) -> Work:
    import paged_attention

    return paged_attention.contenders(sequences, queries, keys)[1]


def _embedding_backward() -> Work:
    table, gradient = _normal(8192, 576).requires_grad_(), _normal(1024, 576)
    picked = functional.embedding(torch.randint(8192, (1024,), device="npu"), table)
    return lambda: torch.autograd.grad(picked, table, gradient, retain_graph=True)


_MINILM = "MiniLM-L6, 8 by 64"
SUBJECTS = {
    "SmolLM2-135M float32, a token": _decoding("135M", "float32"),
    "SmolLM2-360M bf16, a token": _decoding("360M", "bf16"),
    "SmolLM2-360M int8, a token": _decoding("360M", "int8"),
    "SmolLM2-360M int4, a token": _decoding("360M", "int4"),
    "SmolLM2-360M int4, a token after 2,000": _decoding("360M", "int4", 2000),
    "SmolLM2-1.7B int4, a token": _decoding("1.7B", "int4"),
    "SmolLM2-360M int4, a prompt of 512": Subject(
        partial(_generation, "360M", "int4", 0, 512, 1), SMOL["360M"][0]
    ),
    **{name: _network(name) for name in NETWORKS},
    "MiniLM-L6, 1 by 16": _network(_MINILM, (1, 16)),
    "BERT-base int8, 128 tokens": _network("BERT-base, 128 tokens", weights="int8"),
    "training: small GPT-2": Subject(partial(cases.gpt_step, "npu")),
    "training: SmolLM2-135M LoRA": Subject(_lora_step, SMOL["135M"][0]),
    "training: ResNet-18": Subject(partial(_image_step, "resnet18")),
    "training: MobileNetV3-Large": Subject(partial(_image_step, "mobilenetv3_large_100")),
    "op: a row by 768 by 3,072, `[K,N]`": _op(torch.matmul, (1, 768), (768, 3072)),
    "op: a row by 3,072 by 768, `[K,N]`": _op(torch.matmul, (1, 3072), (3072, 768)),
    "op: a row by 2,048 by 2,048, `[N,K]`": _op(functional.linear, (1, 2048), (2048, 2048)),
    "op: matmul, 1,024 cubed": _op(torch.matmul, (1024, 1024), (1024, 1024)),
    "op: a query, 9 heads over 3, 2,000 keys": _attention(9, 3, 2000),
    "op: a query, 9 heads over 3, 32,000 keys": _attention(9, 3, 32000),
    "op: a query, 8 heads over 1, 32,000 keys": _attention(8, 1, 32000),
    "op: paged attention, a query, 16,384 keys": Subject(partial(_paged, 1, 1, 16384)),
    "op: paged attention, 16 queries, 1,024 keys each": Subject(partial(_paged, 16, 1, 1024)),
    "op: paged attention, a prompt of 512": Subject(partial(_paged, 1, 512, 512)),
    "op: sum of 4M over the outer axis": _op(lambda x: x.sum(0), cases.SUMMED),
    "op: sum of 4,096 rows of 768": _op(lambda x: x.sum(0), (4096, 768)),
    "op: sum of 4M to one value": _op(torch.sum, (cases.ELEMENTS,)),
    "op: max pooling, 64 by 112 by 112": _op(
        lambda x: functional.max_pool2d(x, 3, 2, 1), (1, 64, 112, 112)
    ),
    "op: an embedding's gradient, 1,024 tokens": Subject(_embedding_backward),
    "op: argmax of 151,936": _op(torch.argmax, (151936,)),
    "op: top 50 of 151,936": _op(lambda x: x.topk(50), (151936,)),
    "op: sort of 151,936": _op(torch.sort, (151936,)),
}
