"""GPT-2 decoding with half of its weights in RAM: `python bench/paging.py`.

Cairn's pager is set against Accelerate's disk offload. Each has a process of its own, they take
turns, and their tokens are compared. Every token is read before the next is started.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, ClassVar

import torch

from cases import capture

MODEL = "openai-community/gpt2"
PROMPT = [32, 1275, 77, 318, 257, 14540, 286, 14966, 326]
TOKENS = 12
ROUNDS = 5
SHARE = 0.5
LOAD_TARGETS = {"npu, eager": 1.4, "npu, replay": 1.15}
SPEED_TARGET = 2.5
COLD, WARM = "Accelerate, cold cache", "Accelerate, warm cache"

Step = Callable[[], int]


def _weights_on_meta() -> Any:
    # transformers changes its attention, on the CPU too, wherever it finds torch_npu.
    sys.modules["torch_npu"] = None  # type: ignore[assignment]
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))


def _size(module: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def _start_eager(model: Any, device: str) -> Step:
    cache, tokens = None, torch.tensor([PROMPT], device=device)

    def step() -> int:
        nonlocal cache, tokens
        out = model(tokens, cache=cache, logits_to_keep=1)
        cache, tokens = out.cache, out.logits.argmax(-1)
        return int(tokens.item())

    step()
    return step


@torch.no_grad()
def _replayer(model: Any) -> Callable[[], Step]:
    """Each token after the first is one replay, over a static cache."""
    from transformers import StaticCache

    cache = StaticCache(model.config, max_cache_len=len(PROMPT) + TOKENS + 3)
    prompt = torch.tensor([PROMPT], device="npu")

    def following(tokens: torch.Tensor) -> Any:
        return model(tokens, cache=cache, logits_to_keep=1).logits.argmax(-1)

    token = following(prompt)
    replay = capture(lambda: token.copy_(following(token)))

    def start() -> Step:
        cache.reset()
        token.copy_(following(prompt))
        return lambda: int(replay().item())

    return start


class Contender:
    """What runs inside one process."""

    starts: ClassVar[dict[str, Callable[[], Step]]] = {}
    files: ClassVar[list[Path]] = []
    loaded: Callable[[], int] = int

    @classmethod
    def start_npu(cls, folder: str) -> tuple[int, int]:
        """Gives the bytes that a token reads, and those in RAM."""
        from torch_cairn.demo.decoding import load_model
        from torch_cairn.npu import placement

        shapes = _weights_on_meta()
        budget = int(_size(shapes) * SHARE)
        placement.configure(ram=budget, spill_dir=folder)
        model = load_model(MODEL, "npu", torch.float32)
        cls.starts["npu, eager"] = lambda: _start_eager(model, "npu")
        cls.starts["npu, replay"] = _replayer(model)
        cls.loaded = lambda: placement.stats()["bytes_loaded"]
        return _size(shapes) - _size(shapes.transformer.wpe), budget

    @classmethod
    def start_accelerate(cls, folder: str) -> int:
        shapes = _weights_on_meta()
        from transformers import AutoModelForCausalLM
        from transformers.utils import cached_file

        body = shapes.transformer
        places = dict.fromkeys(["transformer.wte", "transformer.wpe", "transformer.ln_f"], "cpu")
        in_ram = _size(body) - _size(body.h)
        for number, block in enumerate(body.h):
            fits = in_ram + _size(block) <= _size(shapes) * SHARE
            in_ram += _size(block) * fits
            places[f"transformer.h.{number}"] = "cpu" if fits else "disk"
        model = AutoModelForCausalLM.from_pretrained(
            MODEL, device_map=places | {"lm_head": "cpu"}, offload_folder=folder
        )
        # What is meant to be in RAM would otherwise still be mapped from the checkpoint.
        for parameter in model.parameters():
            if not parameter.is_meta:
                parameter.data = parameter.data.clone()
        cls.files += [Path(str(cached_file(MODEL, "model.safetensors"))), *Path(folder).iterdir()]
        cls.starts[COLD] = cls.starts[WARM] = lambda: _start_eager(model, "cpu")
        return in_ram

    @classmethod
    def drop_files_from_cache(cls) -> None:
        for path in cls.files:
            with path.open("rb") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    @classmethod
    def take_turn(cls, way: str) -> tuple[list[int], float, float]:
        """Gives the tokens, and the seconds and bytes loaded for each."""
        with torch.no_grad():
            step = cls.starts[way]()
            tokens, times = [step(), step()], []
            loaded = cls.loaded()
            for _ in range(TOKENS):
                if way == COLD:
                    cls.drop_files_from_cache()
                start = time.perf_counter()
                tokens.append(step())
                times.append(time.perf_counter() - start)
        return tokens, statistics.median(times), (cls.loaded() - loaded) / TOKENS


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "missed"


def report(turns: dict[str, list[tuple[list[int], float, float]]], bound: int) -> None:
    if len({tuple(tokens) for rounds in turns.values() for tokens, _, _ in rounds}) != 1:
        sys.exit("The contenders gave different tokens")
    print(
        f"{'':24}{'tokens/s':>9}{'over cold':>11}{'range':>12}{'MB a token':>12}{'over bound':>12}"
    )
    for way, rounds in turns.items():
        speed = 1 / statistics.median(seconds for _, seconds, _ in rounds)
        ratios = sorted(cold[1] / own[1] for cold, own in zip(turns[COLD], rounds, strict=True))
        ratio, spread = statistics.median(ratios), f"{ratios[0]:.2f}-{ratios[-1]:.2f}"
        line = f"{way:24}{speed:9.1f}{ratio:10.2f}x{spread:>12}"
        if way in LOAD_TARGETS:
            loads = statistics.median(loaded for _, _, loaded in rounds)
            line += (
                f"{loads / 1e6:12.1f}{loads / bound:11.2f}x"
                f"  speed {SPEED_TARGET}x {_verdict(ratio >= SPEED_TARGET)},"
                f" loads {LOAD_TARGETS[way]}x {_verdict(loads <= LOAD_TARGETS[way] * bound)}"
            )
        print(line)


def main() -> None:
    spawn = get_context("spawn")
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        ProcessPoolExecutor(1, spawn) as ours,
        ProcessPoolExecutor(1, spawn) as theirs,
    ):
        used, budget = ours.submit(Contender.start_npu, folder).result()
        in_ram = theirs.submit(Contender.start_accelerate, folder).result()
        print(
            f"\nGPT-2 reads {used / 1e6:.0f} MB a token. Cairn's budget is {budget / 1e6:.0f} MB, "
            f"so it must load {(used - budget) / 1e6:.0f}. "
            f"Accelerate keeps {in_ram / 1e6:.0f} in RAM."
        )
        pools = {COLD: theirs, WARM: theirs, **dict.fromkeys(LOAD_TARGETS, ours)}
        turns: dict[str, list[tuple[list[int], float, float]]] = {way: [] for way in pools}
        for _ in range(ROUNDS):
            for way, pool in pools.items():
                turns[way].append(pool.submit(Contender.take_turn, way).result())
    report(turns, used - budget)


if __name__ == "__main__":
    main()
