"""Generate with a model that is larger than the RAM budget."""

import copy
import time
from collections.abc import Callable
from functools import partial

import torch

import torch_cairn
from torch_cairn._hub.loading import load_model, load_tokenizer
from torch_cairn.demo.decoding import WARM_UP_TOKENS, encode, greedy, weight_bytes
from torch_cairn.npu import placement

MIB = 2**20


def _measure(run: Callable[[], list[int]], tokens: int) -> tuple[list[int], float, float]:
    """The output, the tokens a second, and the MiB loaded for each."""
    loaded, start = placement.stats()["bytes_loaded"], time.perf_counter()
    output = run()
    seconds = time.perf_counter() - start
    return output, tokens / seconds, (placement.stats()["bytes_loaded"] - loaded) / tokens / MIB


def generate_within(budget: str, name: str, text: str, tokens: int, quantize: str | None) -> None:
    placement.configure(ram=budget)
    model = load_model(name, "npu", "auto" if quantize else torch.float32, quantize)
    tokenizer = load_tokenizer(name)
    prompt = encode(tokenizer, text)
    optimized = torch_cairn.optimize(copy.copy(model))  # with the same weights
    greedy(optimized, prompt, min(tokens, WARM_UP_TOKENS))
    models = {"npu": model, "graph": optimized}
    ways = {way: partial(greedy, own, prompt, tokens) for way, own in models.items()}
    outputs, speeds, loads = zip(*(_measure(run, tokens) for run in ways.values()), strict=True)

    for output in dict.fromkeys(map(tuple, outputs)):
        print(f"\n{tokenizer.decode(output)}\n")
    size = weight_bytes(model) / MIB
    peak = placement.stats()["peak_resident_bytes"] / MIB
    print(f"The weights take {size:.0f} MiB, and at most {peak:.0f} MiB of tensors were in RAM.\n")
    print(placement.summary())
    print(f"\n{'':22}" + "".join(f"{way:>10}" for way in ways))
    for label, figures in (("tokens/s", speeds), ("MiB loaded a token", loads)):
        print(f"{label:22}" + "".join(f"{figure:10.1f}" for figure in figures))
