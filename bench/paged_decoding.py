"""Loading a model and decoding with part of it in RAM. Each function needs a new process."""

import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import disk
from checkpoints import on_meta, weight_files, write_tiny_twin
from footprint import Footprint
from jobs import Tokens
from routing import Choices, Routing
from rows import quiet_transformers

SETTLING = 3  # untimed tokens: the prompt's, one that is traced, and one for the pager to settle
WARM_TOKENS = 2


@dataclass
class Decoding:
    tokens: list[int]
    first_token: float  # seconds from the call of from_pretrained
    speed: float  # tokens a second
    written: int
    warm_speed: float = 0
    loaded: float = 0  # bytes a token
    peak: int = 0
    choices: Choices = field(default_factory=Choices)  # of the timed tokens


class _Clock:
    """A streamer for generate(). It calls `between` with the number of tokens so far."""

    def __init__(self) -> None:
        self.between: Callable[[int], None] = lambda count: None
        self.tokens: list[int] = []
        self.seconds: list[float] = []  # of each token, without `between`
        self._start = time.perf_counter()

    def put(self, tokens: Tensor) -> None:
        if tokens.dim() == 1:  # the prompt has two axes
            self.seconds.append(time.perf_counter() - self._start)
            self.tokens.append(int(tokens))
            self.between(len(self.tokens))
            self._start = time.perf_counter()

    def end(self) -> None:
        pass

    def generate(self, model: Any, device: str, prompt: Tokens, count: int) -> None:
        ids = torch.tensor([prompt], device=device)
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            no_repeat_ngram_size=1,  # a random model's text would loop, and so would its routing
            eos_token_id=None,
            pad_token_id=0,
            streamer=self,
        )

    def speed(self, tokens: slice) -> float:
        return len(self.seconds[tokens]) / sum(self.seconds[tokens])


def _load(checkpoint: Path, **options: Any) -> Any:
    load = quiet_transformers().AutoModelForCausalLM.from_pretrained
    return load(checkpoint, dtype=torch.bfloat16, **options)


def _decode_on_npu(checkpoint: Path, prompt: Tokens, count: int, optimizes: bool) -> Decoding:
    import torch_cairn

    stats = torch_cairn.npu.placement.stats
    stored, loaded, choices = stats()["bytes_stored"], [], Choices()
    clock = _Clock()
    model = _load(checkpoint, device_map="npu")
    routing = Routing(model)

    def between(tokens: int) -> None:
        loaded.append(stats()["bytes_loaded"])
        routing.after_token(choices if tokens > SETTLING else None)

    clock.between = between
    model = torch_cairn.optimize(model) if optimizes else model
    clock.generate(model, "npu", prompt, SETTLING + count)
    return Decoding(
        clock.tokens,
        clock.seconds[0],
        clock.speed(slice(SETTLING, None)),
        stats()["bytes_stored"] - stored,
        loaded=(loaded[-1] - loaded[SETTLING - 1]) / count,
        choices=choices,
    )


def with_cairn(
    checkpoint: Path, budget: int, prompt: Tokens, count: int, optimizes: bool
) -> Decoding:
    from torch_cairn.npu import placement

    warnings.filterwarnings("error", "torch_cairn.optimize")  # it would be timing eager calls
    placement.configure(ram=budget)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as tiny:
        write_tiny_twin(checkpoint, Path(tiny))
        _decode_on_npu(Path(tiny), prompt, 1, optimizes)
    footprint = Footprint(weight_files(checkpoint))
    result = _decode_on_npu(checkpoint, prompt, count, optimizes)
    result.peak = footprint.peak()
    return result


def _device_map(checkpoint: Path, budget: int) -> dict[str, str]:
    """RAM gets the embeddings, and then the smallest modules that fit, so experts come last.

    That favours Accelerate: the module that it is running comes on top of the budget.
    """
    model = on_meta(checkpoint)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    room = budget - sum(own.nbytes for own in {end.weight for end in ends})
    sizes = {
        name: 0 if module in ends else sum(own.nbytes for own in module.parameters(False))
        for name, module in model.named_modules()
        if [*module.parameters(False), *module.buffers(False)]
    }
    places = {}
    for name in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[name]
        places[name] = "cpu" if room >= 0 or not sizes[name] else "disk"
    return places


def with_accelerate(checkpoint: Path, budget: int, prompt: Tokens, count: int) -> Decoding:
    """Its files leave the page cache before each of `count` tokens, and stay for a few more.

    It maps them, so it too reads only the chosen experts. As much of the files that it wrote stays
    in that cache as whole modules have left of the budget.
    """
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    places, files = _device_map(checkpoint, budget), weight_files(checkpoint)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        tiny, offloaded = Path(folder, "tiny"), Path(folder, "offloaded")
        write_tiny_twin(checkpoint, tiny)
        _Clock().generate(_load(tiny, device_map="cpu"), "cpu", prompt, 2)
        disk.drop_from_cache(files)
        clock = _Clock()
        model = _load(checkpoint, device_map=places, offload_folder=offloaded)
        # What is meant to be in RAM would otherwise still be mapped from the checkpoint.
        for parameter in model.parameters():
            if not parameter.is_meta:
                parameter.data = parameter.data.clone()
                budget -= parameter.nbytes
        written = sorted(offloaded.glob("*"))

        def between(tokens: int) -> None:
            if tokens <= count:
                disk.drop_from_cache(files)
                disk.drop_from_cache(written, spared=max(budget, 0))

        clock.between = between
        clock.generate(model, "cpu", prompt, 1 + count + WARM_TOKENS)
        return Decoding(
            clock.tokens,
            clock.seconds[0],
            clock.speed(slice(1, 1 + count)),
            disk.total_size(written),
            warm_speed=clock.speed(slice(1 + count, None)),
        )
