"""Generate with a real model's weights in each way of running it."""

import copy
import time
from collections.abc import Callable
from functools import partial

import torch

from torch_cairn.demo.decoding import Graphed, encode, greedy, load
from torch_cairn.demo.table import print_comparison

ROUNDS = 3


def generate(name: str, text: str, tokens: int) -> None:
    tokenizer, model = load(name)
    prompt = encode(tokenizer, text)
    placed = copy.deepcopy(model).to("npu")
    ways: dict[str, Callable[[], list[int]]] = {
        "cpu": partial(greedy, model, prompt, tokens),
        "npu": partial(greedy, placed, prompt, tokens),
    }
    try:
        ways["graph"] = Graphed(placed, prompt, tokens)
    except RuntimeError as error:
        print(f"This model cannot be captured: {error}")
    compiled = copy.copy(placed)  # with the same weights
    compiled.forward = torch.compile(placed.forward)
    ways["compile"] = partial(greedy, compiled, prompt, tokens, cache_implementation="static")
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
