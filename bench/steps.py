"""Whole training steps, with a schedule and clipping: `python bench/steps.py [WORD...]`.

Each way has a process of its own. Their losses are compared, and they then take turns.
"""

import itertools
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

import cases
from cases import Work
from turns import Contender, check_agreement, new_process

ROUNDS = 9
BATCHES = 8
FIRST_STEPS = 6  # by which every way has traced or compiled

CPU, EAGER, COMPILED = "cpu eager", "npu eager", "torch.compile(step)"
BY_HAND, OPTIMIZED = "a graph by hand", "optimize(step)"
WAYS = (CPU, EAGER, COMPILED, BY_HAND, OPTIMIZED)
MOST_OVER_BY_HAND = 1.1

Batch = tuple[Tensor, ...]
Job = tuple[nn.Module, Callable[..., Tensor], list[Batch]]  # a model, its loss, and batches


def _mlp(device: str) -> Job:
    model = cases.mlp(device)
    batches = [(torch.randn(32, 64), torch.randint(8, (32,))) for _ in range(BATCHES)]
    return model, lambda x, labels: functional.cross_entropy(model(x), labels), list(batches)


def _gpt(device: str) -> Job:
    model, tokens = cases.small_gpt(device)
    batches: list[Batch] = [(torch.randint(256, tokens.shape),) for _ in range(BATCHES)]
    return model, lambda own: model(own, labels=own).loss, batches


JOBS = {"step, MLP": _mlp, "step, small GPT-2": _gpt}


def _by_hand(step: Callable[..., Tensor], sample: Batch) -> Callable[..., Tensor]:
    inputs = [own.clone() for own in sample]
    replay = cases.capture(partial(step, *inputs))

    def run(*batch: Tensor) -> Tensor:
        for kept, own in zip(inputs, batch, strict=True):
            kept.copy_(own)
        return replay()

    return run


def setup(name: str, way: str) -> Work:
    device = "cpu" if way == CPU else "npu"
    model, loss_of, batches = JOBS[name](device)
    batches = [tuple(own.to(device) for own in batch) for batch in batches]
    # A captured or compiled step can follow the rate only if that is a tensor.
    rate = torch.tensor(1e-3, device=device) if way in (BY_HAND, COMPILED) else 1e-3
    optimizer = torch.optim.AdamW(model.parameters(), rate, capturable=way in (BY_HAND, COMPILED))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: (1 + count) ** -0.5)

    def step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    run: Callable[..., Tensor] = step
    step(*batches[0])
    if way == OPTIMIZED:
        import torch_cairn

        run = torch_cairn.optimize(step)
    elif way in (BY_HAND, COMPILED):
        run = _by_hand(step, batches[0]) if way == BY_HAND else torch.compile(step)
    endless = itertools.cycle(batches)

    def work() -> Tensor:
        loss = run(*next(endless))
        scheduler.step()
        return loss

    for _ in range(FIRST_STEPS):
        work()
    return work


def measure(name: str) -> None:
    with ExitStack() as stack:
        processes = {
            way: stack.enter_context(new_process("cpu" if way == CPU else "npu")) for way in WAYS
        }
        losses = [
            own.submit(Contender.prepare, partial(setup, name, way)).result()
            for way, own in processes.items()
        ]
        check_agreement(name, losses, 1e-2)  # dropout's masks differ between the devices
        rounds = [
            {way: own.submit(Contender.take_turn).result() for way, own in processes.items()}
            for _ in range(ROUNDS)
        ]
    ratios = sorted(own[OPTIMIZED] / own[BY_HAND] for own in rounds)
    ratio = statistics.median(ratios)
    print(
        f"{name}: {OPTIMIZED} takes {ratio:.2f}x ({ratios[0]:.2f}-{ratios[-1]:.2f}) the time of "
        f"{BY_HAND}; {MOST_OVER_BY_HAND}x {'met' if ratio <= MOST_OVER_BY_HAND else 'missed'}"
    )
    for way in WAYS:
        print(
            f"    {way:22}{statistics.median(own[way] for own in rounds) * 1e3:10.4g} ms",
            flush=True,
        )


if __name__ == "__main__":
    for job in JOBS:
        if not sys.argv[1:] or any(word in job for word in sys.argv[1:]):
            measure(job)
