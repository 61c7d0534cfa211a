"""How long capturing and first calls of `torch.compile` take: `python bench/compiling.py`.

Each figure comes from a new process. A cold one has an empty cache, and a warm one has the cache
that the cold one left.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from cases import Work, capture, compiled_gpt_inference, gpt_step, long_chain

ROUNDS = 3


def _seconds_to_capture(setup: Callable[[], Work], cache: str) -> float:
    os.environ["CAIRN_CACHE_DIR"] = cache
    from torch_cairn import npu

    work = setup()
    work()
    npu.synchronize()
    start = time.perf_counter()
    capture(work)
    return time.perf_counter() - start


def _seconds_to_first_result(setup: Callable[[str], Work], device: str, cache: str) -> float:
    os.environ["CAIRN_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    # Inductor keeps its precompiled headers under the temporary folder, outside its cache.
    os.environ["TMPDIR"] = tempfile.tempdir = cache
    sys.modules["torch_npu"] = None  # type: ignore[assignment]
    if device == "npu":
        import torch_cairn  # noqa: F401
    work = setup(device)
    start = time.perf_counter()
    work().cpu()
    return time.perf_counter() - start


def _in_new_process(job: Callable[[str], float], cache: str) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(job, cache).result()


def cold_and_warm(job: Callable[[str], float]) -> list[float]:
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([_in_new_process(job, cache), _in_new_process(job, cache)])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def compare_first_calls(name: str, setup: Callable[[str], Work]) -> None:
    seconds = []
    for device in ("cpu", "npu"):
        with tempfile.TemporaryDirectory() as cache:
            seconds.append(_in_new_process(partial(_seconds_to_first_result, setup, device), cache))
    cpu, npu = seconds
    verdict = "met" if cpu / npu >= 3 else "missed"
    print(f"{name:32}{cpu:8.1f}{npu:8.1f}{cpu / npu:8.2f}x  3x {verdict}", flush=True)


def main() -> None:
    print(f"\n{'seconds to a first compiled call':32}{'cpu':>8}{'npu':>8}{'ratio':>9}  target")
    compare_first_calls("small GPT-2, inference", compiled_gpt_inference)
    compare_first_calls("small GPT-2, training", partial(gpt_step, compiled=True))
    print()
    print(f"{'seconds to capture and compile':32}{'cold':>8}{'warm':>8}  target")
    cold, warm = cold_and_warm(partial(_seconds_to_capture, partial(gpt_step, "npu", True)))
    verdict = "met" if cold < 3 and warm < 0.3 else "missed"
    print(f"{'small GPT-2 step':32}{cold:8.2f}{warm:8.2f}  3 and 0.3 {verdict}", flush=True)
    for ops in (500, 5_000, 50_000):
        cold, warm = cold_and_warm(partial(_seconds_to_capture, partial(long_chain, ops)))
        print(f"{f'{ops:,} ops':32}{cold:8.2f}{warm:8.2f}  {warm / ops * 1e6:.0f} us an op, warm")


if __name__ == "__main__":
    main()
