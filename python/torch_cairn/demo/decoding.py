"""Loading a real model, and greedy decoding with it."""

import sys
from pathlib import Path
from typing import Any

import torch

from torch_cairn import npu


def load(name: str, **options: Any) -> tuple[Any, Any]:
    # transformers changes its attention, on the CPU too, wherever it can import torch_npu.
    sys.modules.setdefault("torch_npu", None)  # type: ignore[arg-type]
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if name.startswith(("~", "/", ".")):
        name = str(Path(name).expanduser())
        if not Path(name).is_dir():
            raise ValueError(f"there is no folder {name}")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    return AutoTokenizer.from_pretrained(name), model


def greedy(model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> list[int]:
    prompt = prompt.to(model.device)
    out = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=tokens,
        eos_token_id=None,
        pad_token_id=0,
        **options,
    )
    result: list[int] = out[0].tolist()
    return result


class Graphed:
    """Greedy decoding in which each token after the first is one replay, over a static cache."""

    @torch.no_grad()
    def __init__(self, model: Any, prompt: torch.Tensor, tokens: int) -> None:
        from transformers import StaticCache

        self.model, self.prompt, self.tokens = model, prompt.to("npu"), tokens
        self.cache = StaticCache(model.config, max_cache_len=prompt.numel() + tokens)
        self.token = self._next(self.prompt)
        self.graph = npu.NPUGraph()
        with npu.graph(self.graph):
            self.token.copy_(self._next(self.token))

    def _next(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(tokens, cache=self.cache, logits_to_keep=1).logits
        return logits.argmax(-1)

    @torch.no_grad()
    def restart(self) -> None:
        """Read the prompt, which gives the first token."""
        self.cache.reset()
        self.token.copy_(self._next(self.prompt))

    def __call__(self) -> list[int]:
        self.restart()
        parts = [self.prompt, self.token.clone()]
        for _ in range(self.tokens - 1):
            self.graph.replay()
            parts.append(self.token.clone())
        return torch.cat(parts, 1)[0].tolist()


def encode(tokenizer: Any, text: str) -> torch.Tensor:
    prompt: torch.Tensor = tokenizer(text, return_tensors="pt").input_ids
    if prompt.numel() == 0:
        raise ValueError("the prompt is empty")
    return prompt
