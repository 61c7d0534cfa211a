"""Generate with a real model's weights in each way of running it."""

import copy
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

import torch_cairn
from torch_cairn._hub.loading import load_model, load_tokenizer
from torch_cairn.demo.decoding import encode, greedy, weight_bytes
from torch_cairn.demo.table import print_comparison, print_row

ROUNDS = 3


def _race(
    ways: Mapping[str, Callable[[], list[int]]], tokens: int
) -> tuple[dict[str, list[int]], dict[str, float]]:
    """Each way's output, and its best tokens a second."""
    outputs: dict[str, list[int]] = {}
    best = dict.fromkeys(ways, 0.0)
    for _ in range(ROUNDS):
        for way, run in ways.items():
            start = time.perf_counter()
            outputs[way] = run()
            best[way] = max(best[way], tokens / (time.perf_counter() - start))
    return outputs, best


def generate(name: str, text: str, tokens: int) -> None:
    model, tokenizer = load_model(name, dtype=torch.float32), load_tokenizer(name)
    prompt = encode(tokenizer, text)
    placed = copy.deepcopy(model).to("npu")
    # Shallow copies have the same weights.
    optimized, compiled = torch_cairn.optimize(copy.copy(placed)), copy.copy(placed)
    compiled.forward = torch.compile(placed.forward)
    ways = {
        "cpu": partial(greedy, model, prompt, tokens),
        "npu": partial(greedy, placed, prompt, tokens),
        "graph": partial(greedy, optimized, prompt, tokens),
        "compile": partial(greedy, compiled, prompt, tokens, cache_implementation="static"),
    }
    outputs, speeds = _race(ways, tokens)

    print(f"\n{tokenizer.decode(outputs['npu'])}\n")
    others = {way: output for way, output in outputs.items() if output != outputs["npu"]}
    for way, output in others.items():
        print(f"The {way} column gave other tokens:\n\n{tokenizer.decode(output)}\n")
    if not others:
        print(f"Every column gave the same {tokens} tokens.")
    print_comparison("tokens/s", speeds, speeds)


def generate_quantized(name: str, text: str, tokens: int, quantize: str) -> None:
    """The CPU device runs the checkpoint in its own dtype."""
    quantized = torch_cairn.optimize(load_model(name, "npu", quantize=quantize))
    models = {"cpu": load_model(name), f"npu {quantize}": quantized}
    tokenizer = load_tokenizer(name)
    prompt = encode(tokenizer, text)
    ways = {way: partial(greedy, model, prompt, tokens) for way, model in models.items()}
    outputs, speeds = _race(ways, tokens)

    dtype = str(models["cpu"].dtype).removeprefix("torch.")
    for title, output in zip(
        (f"cpu in {dtype}", f"npu in {quantize}"), outputs.values(), strict=True
    ):
        print(f"\nOn {title}:\n\n{tokenizer.decode(output)}")
    print_comparison("tokens/s", speeds, speeds)
    print_row("weights, MiB", [weight_bytes(model) / 2**20 for model in models.values()])
