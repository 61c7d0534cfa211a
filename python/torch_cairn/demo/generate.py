"""Generate with a real model's weights on both devices."""

import copy
import sys
import time
from pathlib import Path
from typing import Any

import torch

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


def _run(model: Any, prompt: torch.Tensor, tokens: int) -> tuple[list[int], float]:
    start = time.perf_counter()
    prompt = prompt.to(model.device)
    out = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        pad_token_id=0,
    )
    return out[0].tolist(), tokens / (time.perf_counter() - start)


def generate(name: str, text: str, tokens: int) -> None:
    tokenizer, model = _load(name)
    prompt = tokenizer(text, return_tensors="pt").input_ids
    if prompt.numel() == 0:
        raise ValueError("the prompt is empty")
    models = {"cpu": model, "npu": copy.deepcopy(model).to("npu")}
    outputs: dict[str, list[int]] = {}
    best = dict.fromkeys(models, 0.0)
    for _ in range(ROUNDS):
        for device, placed in models.items():
            outputs[device], speed = _run(placed, prompt, tokens)
            best[device] = max(best[device], speed)

    print(f"\n{tokenizer.decode(outputs['npu'])}\n")
    if outputs["cpu"] == outputs["npu"]:
        print(f"The cpu device gave the same {tokens} tokens.")
    else:
        print(f"The cpu device gave other tokens:\n\n{tokenizer.decode(outputs['cpu'])}")
    print(f"\n{'':14}{'cpu':>8}{'npu':>8}{'speed-up':>10}")
    print(f"{'tokens/s':14}{best['cpu']:8.1f}{best['npu']:8.1f}{best['npu'] / best['cpu']:9.2f}x")
