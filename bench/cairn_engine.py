"""Cairn as a user runs it: `from_pretrained`, `optimize`, and plain `generate()`."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jobs import Generate, Job, Tokens
from rows import quiet_transformers


@functools.cache
def _model(name: str, weights: str, activations: torch.dtype) -> Any:
    import torch_cairn

    config = None if weights == "bf16" else torch_cairn.QuantizationConfig(weights)
    model = quiet_transformers().AutoModelForCausalLM.from_pretrained(
        name, dtype=activations, quantization_config=config, device_map="npu"
    )
    return torch_cairn.optimize(model)


def _generation(model: Any, job: Job) -> Generate:
    inputs = torch.tensor([job.context + prompt for prompt in job.prompts], device="npu")
    generate = functools.partial(
        model.generate,
        inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=False,
        max_new_tokens=job.new_tokens,
        eos_token_id=None,
    )
    if not job.context:
        return lambda: generate()[:, -job.new_tokens :].tolist()
    cache = quiet_transformers().DynamicCache(config=model.config)
    context = inputs[:, : len(job.context)]
    model.generate(context, attention_mask=torch.ones_like(context), cache=cache, max_new_tokens=1)

    def resume() -> Any:
        cache.crop(len(job.context) - int(cache.get_seq_length()))
        return generate(cache=cache)[:, -job.new_tokens :].tolist()

    return resume


@dataclass(frozen=True)
class Cairn:
    name: str
    weights: str
    activations: torch.dtype = torch.bfloat16
    device = "npu"

    def __str__(self) -> str:
        return f"Cairn {self.weights}"

    def _model(self) -> Any:
        return _model(self.name, self.weights, self.activations)

    def warm_up(self) -> None:
        """Much of PyTorch and transformers is loaded only when a model first runs."""
        import torch_cairn

        library = quiet_transformers()
        sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
        config = library.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
        tiny = library.AutoModelForCausalLM.from_config(config, dtype=self.activations).eval()
        torch_cairn.quantize(tiny.to("npu"), self.weights)
        _generation(torch_cairn.optimize(tiny), Job(((1, 2),), 4))()

    def weight_bytes(self) -> int:
        from torch_cairn.demo.decoding import weight_bytes

        return weight_bytes(self._model())

    def prepare(self, job: Job) -> Generate:
        return _generation(self._model(), job)

    @torch.no_grad()
    def logits(self, tokens: Tokens) -> Tensor:
        inputs = torch.tensor([tokens], device="npu")
        logits: Tensor = self._model()(inputs, use_cache=False).logits
        return logits[0].cpu().float()
