"""Greedy decoding with a real model."""

from typing import Any

import torch

WARM_UP_TOKENS = 4  # enough for a step to be captured


def weight_bytes(model: torch.nn.Module) -> int:
    """A quantised weight has the shape and dtype of its values, and its bytes in `packed`."""
    return sum(getattr(weight, "packed", weight).nbytes for weight in model.parameters())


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


def encode(tokenizer: Any, text: str) -> torch.Tensor:
    prompt: torch.Tensor = tokenizer(text, return_tensors="pt").input_ids
    if prompt.numel() == 0:
        raise ValueError("the prompt is empty")
    return prompt
