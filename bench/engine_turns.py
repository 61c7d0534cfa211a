"""What runs inside the process of a language model's engine."""

import functools
import statistics
import time
from pathlib import Path

import torch

import llama_engine
from jobs import Engine, Generate, Job, Tokens
from resident import resident_bytes
from rows import quiet_transformers
from turns import REST_SECONDS


@functools.cache
def _prepared(engine: Engine, job: Job) -> Generate:
    return engine.prepare(job)


def forget_jobs() -> None:
    _prepared.cache_clear()


def weight_bytes(engine: Engine) -> int:
    return engine.weight_bytes()


def answers(engine: Engine, job: Job) -> list[list[int]]:
    """Of a second run, since `optimize` traces a call when it comes again."""
    generate = _prepared(engine, job)
    generate()
    return generate()


def take_turn(engine: Engine, job: Job) -> float:
    generate = _prepared(engine, job)
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    generate()
    return time.perf_counter() - start


def shortfall(judge: Engine, job: Job, answer: list[int]) -> float:
    return llama_engine.shortfall(_prepared(judge, job), job.prompts[0], answer)


def added_peak(engine: Engine, job: Job) -> int:
    """The most bytes that loading and running add to a process, which must be new."""
    engine.warm_up()
    idle = resident_bytes("VmRSS")
    answers(engine, job)
    return resident_bytes("VmHWM") - idle


@torch.no_grad()
def write_reference(name: str, passages: list[Tokens], path: Path) -> None:
    """The checkpoint's log-probabilities. PyTorch's CPU device works them out in float32, so that
    they share no rounding with a contender."""
    model = quiet_transformers().AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    logits = model(torch.tensor(passages), use_cache=False).logits
    unfinished = path.with_suffix(".part")
    torch.save(logits.log_softmax(-1), unfinished)
    unfinished.rename(path)


def divergence(engine: Engine, passages: list[Tokens], reference: Path) -> float:
    """KL(reference, engine), in nats a token."""
    means = []
    for tokens, expected in zip(passages, torch.load(reference, mmap=True), strict=True):
        actual = engine.logits(tokens).log_softmax(-1)
        means.append((expected.exp() * (expected - actual)).sum(-1).mean().item())
    return float(statistics.mean(means))
