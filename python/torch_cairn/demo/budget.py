"""Generate with a model that is larger than the RAM budget."""

import time
from collections.abc import Callable
from functools import partial

from torch_cairn.demo.decoding import Graphed, encode, greedy, load
from torch_cairn.npu import placement

MIB = 2**20


def _measure(run: Callable[[], list[int]], tokens: int) -> tuple[list[int], float, float]:
    """The output, the tokens a second, and the MiB loaded for each."""
    loaded, start = placement.stats()["bytes_loaded"], time.perf_counter()
    output = run()
    seconds = time.perf_counter() - start
    return output, tokens / seconds, (placement.stats()["bytes_loaded"] - loaded) / tokens / MIB


def generate_within(budget: str, name: str, text: str, tokens: int) -> None:
    placement.configure(ram=budget)
    tokenizer, model = load(name, device_map="npu")
    prompt = encode(tokenizer, text)
    ways: dict[str, Callable[[], list[int]]] = {"npu": partial(greedy, model, prompt, tokens)}
    try:
        ways["graph"] = Graphed(model, prompt, tokens)
    except RuntimeError as error:
        print(f"This model cannot be captured: {error}")
    outputs, speeds, loads = zip(*(_measure(run, tokens) for run in ways.values()), strict=True)

    for output in dict.fromkeys(map(tuple, outputs)):
        print(f"\n{tokenizer.decode(output)}\n")
    size = sum(parameter.nbytes for parameter in model.parameters()) / MIB
    peak = placement.stats()["peak_resident_bytes"] / MIB
    print(f"The weights take {size:.0f} MiB, and at most {peak:.0f} MiB of tensors were in RAM.\n")
    print(placement.summary())
    print(f"\n{'':22}" + "".join(f"{way:>10}" for way in ways))
    for label, figures in (("tokens/s", speeds), ("MiB loaded a token", loads)):
        print(f"{label:22}" + "".join(f"{figure:10.1f}" for figure in figures))
