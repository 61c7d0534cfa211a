"""Train the small GPT on npu by replay, and time its step in each way of running it."""

import copy
import statistics
import textwrap
import time

import torch
from torch.nn import functional
from tqdm import tqdm

import torch_cairn
from torch_cairn import npu
from torch_cairn.demo.gpt import GPT
from torch_cairn.demo.table import print_comparison

BATCH, CONTEXT = 8, 64
WAYS = ("cpu", "npu", "graph", "compile")


class Trainer:
    def __init__(self, model: GPT, text: bytes, way: str) -> None:
        device = "cpu" if way == "cpu" else "npu"
        self.model = copy.deepcopy(model).to(device)
        self.forward = torch.compile(self.model) if way == "compile" else self.model
        self.text = torch.tensor(list(text), device=device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-3, fused=True)
        self.launch = torch_cairn.optimize(self._launch) if way == "graph" else self._launch
        self.first_loss = self.step()

    def _launch(self) -> torch.Tensor:
        device = self.text.device
        starts = torch.randint(len(self.text) - CONTEXT, (BATCH, 1), device=device)
        tokens = self.text[starts + torch.arange(CONTEXT + 1, device=device)]
        logits = self.forward(tokens[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def step(self) -> float:
        return self.launch().item()


def step_times(model: GPT, text: bytes, rounds: int = 4, steps: int = 6) -> dict[str, float]:
    """Median seconds a step. The ways take turns, so that all meet the same noise."""
    trainers = {way: Trainer(model, text, way) for way in WAYS}
    times: dict[str, list[float]] = {way: [] for way in WAYS}
    for _ in range(rounds):
        for way, trainer in trainers.items():
            trainer.step()
            for _ in range(steps):
                start = time.perf_counter()
                trainer.step()
                times[way].append(time.perf_counter() - start)
    return {way: statistics.median(taken) for way, taken in times.items()}


def train(text: bytes, steps: int) -> None:
    if len(text) <= CONTEXT:
        raise ValueError(f"the text should be longer than {CONTEXT} bytes, not {len(text)}")
    torch.manual_seed(0)
    model = GPT(CONTEXT)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"Training a GPT with {size:,} parameters and dropout on {len(text):,} bytes of text")

    trainer = Trainer(model, text, "graph")
    losses = []
    with tqdm(range(steps), desc="npu", unit="step") as progress:
        for _ in progress:
            losses.append(trainer.step())
            progress.set_postfix(loss=f"{losses[-1]:.2f}", refresh=False)
    print(
        f"Loss: {trainer.first_loss:.2f} at first, {statistics.mean(losses[-10:]):.2f} at the end\n"
    )
    sample = trainer.model.sample(b"The ", 240).decode(errors="replace")
    print("Sample:", textwrap.indent(textwrap.fill(sample, 90), "    "), sep="\n")

    times = step_times(model, text)
    print_comparison(
        "ms a step",
        {way: seconds * 1e3 for way, seconds in times.items()},
        {way: 1 / seconds for way, seconds in times.items()},
    )
    stats = npu.runtime_stats()
    print(f"\n{stats['launches']:,} native launches, {stats['host_calls']:,} host calls")
