"""Generate with a real model's weights in each way of running it."""

import copy
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torch_cairn import npu
from torch_cairn.demo.table import print_comparison

ROUNDS = 3


def _load(name: str) -> tuple[Any, Any]:
    # transformers changes its attention, on the CPU too, wherever it can import torch_npu.
    sys.modules.setdefault("torch_npu", None)  # type: ignore[arg-type]
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if name.startswith(("~", "/", ".")):
        name = str(Path(name).expanduser())
        if not Path(name).is_dir():
            raise ValueError(f"there is no folder {name}")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return AutoTokenizer.from_pretrained(name), model


def _generate(model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> list[int]:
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


class _Graphed:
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
        logits: torch.Tensor = self.model(
            tokens, past_key_values=self.cache, logits_to_keep=1
        ).logits
        return logits.argmax(-1)

    @torch.no_grad()
    def __call__(self) -> list[int]:
        self.cache.reset()
        parts = [self.prompt, self.token.copy_(self._next(self.prompt)).clone()]
        for _ in range(self.tokens - 1):
            self.graph.replay()
            parts.append(self.token.clone())
        return torch.cat(parts, 1)[0].tolist()


def generate(name: str, text: str, tokens: int) -> None:
    tokenizer, model = _load(name)
    prompt = tokenizer(text, return_tensors="pt").input_ids
    if prompt.numel() == 0:
        raise ValueError("the prompt is empty")
    placed = copy.deepcopy(model).to("npu")
    ways: dict[str, Callable[[], list[int]]] = {
        "cpu": partial(_generate, model, prompt, tokens),
        "npu": partial(_generate, placed, prompt, tokens),
    }
    try:
        ways["graph"] = _Graphed(placed, prompt, tokens)
    except RuntimeError as error:
        print(f"This model cannot be captured: {error}")
    compiled = copy.copy(placed)  # with the same weights
    compiled.forward = torch.compile(placed.forward)
    ways["compile"] = partial(_generate, compiled, prompt, tokens, cache_implementation="static")
    outputs: dict[str, list[int]] = {}
    best = dict.fromkeys(ways, 0.0)
    for _ in range(ROUNDS):
        for way, run in ways.items():
            start = time.perf_counter()
            outputs[way] = run()
            best[way] = max(best[way], tokens / (time.perf_counter() - start))

    print(f"\n{tokenizer.decode(outputs['npu'])}\n")
    others = {way: output for way, output in outputs.items() if output != outputs["npu"]}
    for way, output in others.items():
        print(f"The {way} column gave other tokens:\n\n{tokenizer.decode(output)}\n")
    if not others:
        print(f"Every column gave the same {tokens} tokens.")
    print_comparison("tokens/s", best, best)
