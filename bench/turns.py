"""What runs inside a contender's own process."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from cases import Work
from resident import resident_bytes

TURN_SECONDS = 0.25
REST_SECONDS = 0.05  # for the last turn's threads to stop spinning


class Contender:
    work: Work
    wait: Callable[[], None] | None = None

    @classmethod
    def start(cls, device: str, threads: int | None, cores: int | None) -> None:
        if cores:
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        if threads:
            os.environ["CAIRN_NUM_THREADS"] = str(threads)
            torch.set_num_threads(threads)
        if device == "npu":
            from torch_cairn import npu

            cls.wait = npu.current_stream().synchronize
        else:
            # transformers changes its attention, on the CPU too, wherever it finds torch_npu.
            sys.modules["torch_npu"] = None  # type: ignore[assignment]

    @classmethod
    def prepare(cls, setup: Callable[[], Work], is_random: bool = False) -> list[float]:
        """Set the work up, and give numbers that stand for its result."""
        torch.manual_seed(0)
        cls.work = setup()
        result = torch.as_tensor(cls.work()).cpu().double().flatten()
        if is_random:
            return [result.mean().item(), result.std().item()]
        return result[:: max(len(result) // 9973, 1)].tolist()

    @classmethod
    def run_once(cls) -> float:
        start = time.perf_counter()
        cls.work()
        if cls.wait:
            cls.wait()
        return time.perf_counter() - start

    @classmethod
    def take_turn(cls, seconds: float = TURN_SECONDS) -> float:
        time.sleep(REST_SECONDS)
        times = []
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            times.append(cls.run_once())
        return statistics.median(times)


def peak_mebibytes() -> int:
    return resident_bytes("VmHWM") >> 20


def new_process(
    device: str, threads: int | None = None, cores: int | None = None
) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"), Contender.start, (device, threads, cores))


def check_agreement(name: str, results: list[list[float]], tolerance: float) -> None:
    """`tolerance` is relative to the first result's largest number."""
    expected, *others = (torch.tensor(result) for result in results)
    gap = max((expected - actual).abs().max().item() for actual in others)
    if not gap <= tolerance * expected.abs().max().item() or any(o.isnan().any() for o in others):
        sys.exit(f"{name}: the contenders' results differ by {gap}")
