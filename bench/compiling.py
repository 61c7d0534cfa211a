"""How long capturing and first calls of `torch.compile` take: `python bench/compiling.py`.

Each figure comes from a new process. A cold one has an empty cache, and a warm one has the cache
that the cold one left. `python bench/compiling.py triton` gives only the rows that compare the two
backends of `torch.compile`.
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
STEPS = 200
BACKENDS = ("cairn", "default")  # the second is Triton


def _seconds_to_capture(setup: Callable[[], Work], cache: str) -> float:
    os.environ["CAIRN_CACHE_DIR"] = cache
    from torch_cairn import npu

    work = setup()
    work()
    npu.synchronize()
    start = time.perf_counter()
    capture(work)
    return time.perf_counter() - start


def _seconds_to_first_result(setup: Callable[[str], Work], backend: str, cache: str) -> float:
    device = "npu" if backend in BACKENDS else "cpu"
    os.environ["CAIRN_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    os.environ["TRITON_CACHE_DIR"] = cache
    # Inductor keeps its precompiled headers under the temporary folder, outside its cache.
    os.environ["TMPDIR"] = tempfile.tempdir = cache
    sys.modules["torch_npu"] = None  # type: ignore[assignment]
    if device == "npu":
        os.environ["TORCHINDUCTOR_NPU_BACKEND"] = backend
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
    for backend in ("cpu", *BACKENDS):
        with tempfile.TemporaryDirectory() as cache:
            job = partial(_seconds_to_first_result, setup, backend)
            seconds.append(_in_new_process(job, cache))
    cpu, *others = seconds
    for label, npu, target in zip((name, "  under Triton"), others, (3, 1), strict=True):
        verdict = "met" if cpu / npu >= target else "missed"
        print(f"{label:32}{cpu:8.1f}{npu:8.1f}{cpu / npu:8.2f}x  {target}x {verdict}", flush=True)


def _step_seconds() -> list[float]:
    """The backends take turns, so that both meet the same disturbances."""
    sys.modules["torch_npu"] = None  # type: ignore[assignment]
    from torch_cairn import npu

    steps = [gpt_step("npu", compiled=True, backend=backend) for backend in BACKENDS]
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(STEPS):
        for step, own in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            npu.synchronize()
            own.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def compare_steps() -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        own, triton = (1e3 * seconds for seconds in pool.submit(_step_seconds).result())
    verdict = "met" if triton / own <= 1.15 else "missed"
    print(f"\n{'ms for a compiled step':32}{'cairn':>8}{'Triton':>8}{'ratio':>9}  target")
    print(f"{'small GPT-2, training':32}{own:8.1f}{triton:8.1f}{triton / own:8.2f}x", end="")
    print(f"  at most 1.15x {verdict}", flush=True)


def main() -> None:
    print(f"\n{'seconds to a first compiled call':32}{'cpu':>8}{'npu':>8}{'ratio':>9}  target")
    compare_first_calls("small GPT-2, inference", compiled_gpt_inference)
    compare_first_calls("small GPT-2, training", partial(gpt_step, compiled=True))
    compare_steps()
    if sys.argv[1:] == ["triton"]:
        return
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
