"""Time the npu device against PyTorch's CPU device: `python bench/run.py [WORD...]`.

Each device has a process of its own, on the same cores. They take turns, so that both meet the same
noise, and their results are compared before they are timed. Words choose the rows to run.
"""

import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context

import torch

import bandwidth
from cases import CASES, Case, Work

DEVICES = ("cpu", "npu")
ROUNDS = 9
TURN_SECONDS = 0.25
REST_SECONDS = 0.05  # for the last turn's threads to stop spinning


class Contender:
    """What runs inside one device's process."""

    device: str
    work: Work
    wait: Callable[[], None] | None = None

    @classmethod
    def start(cls, device: str) -> None:
        cls.device = device
        if device == "npu":
            from torch_cairn import npu

            cls.wait = npu.current_stream().synchronize
        else:
            # transformers changes its attention, on the CPU too, wherever it finds torch_npu.
            sys.modules["torch_npu"] = None  # type: ignore[assignment]

    @classmethod
    def prepare(cls, index: int) -> list[float]:
        """Set a case up, and give numbers that stand for its result."""
        torch.manual_seed(0)
        cls.work = CASES[index].setup(cls.device)
        result = cls.work().cpu().double().flatten()
        if CASES[index].random:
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
    def take_turn(cls) -> float:
        time.sleep(REST_SECONDS)
        times = []
        end = time.perf_counter() + TURN_SECONDS
        while time.perf_counter() < end:
            times.append(cls.run_once())
        return statistics.median(times)


def check_agreement(case: Case, results: list[list[float]]) -> None:
    expected, actual = (torch.tensor(result) for result in results)
    gap = (expected - actual).abs().max().item()
    if not gap <= case.tolerance * expected.abs().max().item():
        sys.exit(f"{case.name}: the devices' results differ by {gap}")


def measure(index: int, pools: list[ProcessPoolExecutor]) -> str:
    case = CASES[index]
    try:
        results = [pool.submit(Contender.prepare, index).result() for pool in pools]
    except OSError as error:
        return f"{case.name:22}not run: {str(error).splitlines()[0]}"
    check_agreement(case, results)
    rounds, shares = [], []
    for _ in range(ROUNDS):
        rounds.append([pool.submit(Contender.take_turn).result() for pool in pools])
        if case.bandwidth_share:
            shares.append(case.amount / rounds[-1][1] / bandwidth.gigabytes_a_second())
    speeds = [case.amount / statistics.median(times) for times in zip(*rounds, strict=True)]
    ratios = sorted(cpu / npu for cpu, npu in rounds)
    ratio = statistics.median(ratios)
    spread = f"{ratios[0]:.2f}-{ratios[-1]:.2f}"
    verdict = f"{case.target}x {'met' if ratio >= case.target else 'missed'}" if case.target else ""
    if case.bandwidth_share:
        share = statistics.median(shares)
        met = "met" if share >= case.bandwidth_share else "missed"
        verdict = f"{case.bandwidth_share:.0%} of memory bandwidth {met}: {share:.0%}"
    return (
        f"{case.name:22}{case.unit:10}{speeds[0]:8.1f}{speeds[1]:8.1f}{ratio:8.2f}x"
        f"{spread:>13}  {verdict}"
    )


def main(words: list[str]) -> None:
    chosen = [i for i, case in enumerate(CASES) if not words or any(w in case.name for w in words)]
    if not chosen:
        sys.exit(f"No row matches. The rows are: {'; '.join(case.name for case in CASES)}")
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {ROUNDS} rounds")
    print(f"{'':32}{'cpu':>8}{'npu':>8}{'ratio':>9}{'range':>13}  target")
    with ExitStack() as stack:
        pools = [
            stack.enter_context(
                ProcessPoolExecutor(1, get_context("spawn"), Contender.start, (device,))
            )
            for device in DEVICES
        ]
        for index in chosen:
            print(measure(index, pools), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
