"""Train the small GPT on npu, and time its step on both devices."""

import copy
import statistics
import textwrap
import time

import torch
from torch.nn import functional
from tqdm import tqdm

from torch_cairn import npu
from torch_cairn.demo.gpt import GPT

BATCH, CONTEXT = 8, 64
DEVICES = ("cpu", "npu")


class Trainer:
    def __init__(self, model: GPT, text: bytes, device: str) -> None:
        self.model = copy.deepcopy(model).to(device)
        self.text = torch.tensor(list(text), device=device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-3, fused=True)

    def step(self) -> float:
        device = self.text.device
        starts = torch.randint(len(self.text) - CONTEXT, (BATCH, 1), device=device)
        tokens = self.text[starts + torch.arange(CONTEXT + 1, device=device)]
        logits = self.model(tokens[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def step_times(model: GPT, text: bytes, rounds: int = 4, steps: int = 6) -> dict[str, float]:
    """Median seconds a step. The devices take turns, so that both meet the same noise."""
    trainers = {device: Trainer(model, text, device) for device in DEVICES}
    times: dict[str, list[float]] = {device: [] for device in DEVICES}
    for _ in range(rounds):
        for device, trainer in trainers.items():
            trainer.step()
            for _ in range(steps):
                start = time.perf_counter()
                trainer.step()
                times[device].append(time.perf_counter() - start)
    return {device: statistics.median(taken) for device, taken in times.items()}


def train(text: bytes, steps: int) -> None:
    if len(text) <= CONTEXT:
        raise ValueError(f"the text should be longer than {CONTEXT} bytes, not {len(text)}")
    torch.manual_seed(0)
    model = GPT(CONTEXT)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"Training a GPT with {size:,} parameters and dropout on {len(text):,} bytes of text")

    trainer = Trainer(model, text, "npu")
    losses = []
    with tqdm(range(steps), desc="npu", unit="step") as progress:
        for _ in progress:
            losses.append(trainer.step())
            progress.set_postfix(loss=f"{losses[-1]:.2f}", refresh=False)
    print(f"Loss: {losses[0]:.2f} at first, {statistics.mean(losses[-10:]):.2f} at the end\n")
    sample = trainer.model.sample(b"The ", 240).decode(errors="replace")
    print("Sample:", textwrap.indent(textwrap.fill(sample, 90), "    "), sep="\n")

    times = step_times(model, text)
    print(f"\n{'':14}{'cpu':>8}{'npu':>8}{'speed-up':>10}")
    cells = "".join(f"{times[device] * 1e3:8.1f}" for device in DEVICES)
    print(f"{'ms a step':14}{cells}{times['cpu'] / times['npu']:9.2f}x")
    stats = npu.runtime_stats()
    print(f"\n{stats['launches']:,} native launches, {stats['host_calls']:,} host calls")
