"""Time the npu device against PyTorch's CPU device: `python bench/run.py [WORD...]`.

Each device has a process of its own, on the same cores. They take turns, so that both meet the same
noise, and their results are compared before they are timed. Words choose the rows to run.
"""

import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import torch

import limits
from cases import CASES
from turns import Contender, check_agreement, new_process

DEVICES = ("cpu", "npu")
ROUNDS = 9


def measure(index: int, pools: list[ProcessPoolExecutor]) -> str:
    case = CASES[index]
    try:
        results = [
            pool.submit(Contender.prepare, partial(case.setup, device), case.random).result()
            for pool, device in zip(pools, DEVICES, strict=True)
        ]
    except OSError as error:
        return f"{case.name:22}not run: {str(error).splitlines()[0]}"
    check_agreement(case.name, results, case.tolerance)
    rounds, shares = [], []
    for _ in range(ROUNDS):
        rounds.append([pool.submit(Contender.take_turn).result() for pool in pools])
        if case.bandwidth_share:
            shares.append(case.amount / rounds[-1][1] / limits.gigabytes_a_second())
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
        print(f"No row against the CPU matches. They are: {'; '.join(c.name for c in CASES)}")
        return
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {ROUNDS} rounds")
    print(f"{'':32}{'cpu':>8}{'npu':>8}{'ratio':>9}{'range':>13}  target")
    with ExitStack() as stack:
        pools = [stack.enter_context(new_process(device)) for device in DEVICES]
        for index in chosen:
            print(measure(index, pools), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
