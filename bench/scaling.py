"""How Cairn copes with more work, and with other numbers of cores: `python bench/scaling.py`."""

import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from cases import Work, capture, gpt_step, long_chain
from turns import Contender, check_agreement, new_process

ROUNDS = 15
FACTOR = 10

# Each takes how many times the usual size to make the work, and whether it will be captured.
GROWING: dict[str, Callable[[int, bool], Work]] = {
    "batch, small GPT-2 step": lambda n, captured: gpt_step("npu", captured, batch=8 * n),
    "depth, small GPT-2 step": lambda n, captured: gpt_step("npu", captured, layers=4 * n),
    "ops, a chain of 2,000": lambda n, _: long_chain(2000 * n),
}


def _grown(name: str, factor: int, captured: bool) -> Work:
    from torch_cairn import npu

    work = GROWING[name](factor, captured)
    work()
    npu.reset_peak_memory_stats()
    return capture(work) if captured else work


def _peak_bytes() -> int:
    from torch_cairn import npu

    return npu.max_memory_allocated()


def _ratio(above: ProcessPoolExecutor, below: ProcessPoolExecutor) -> str:
    """Of the two processes' times."""
    ratios = sorted(
        above.submit(Contender.take_turn).result() / below.submit(Contender.take_turn).result()
        for _ in range(ROUNDS)
    )
    return f"{statistics.median(ratios):6.2f}x ({ratios[0]:.2f}-{ratios[-1]:.2f})"


def show_growth(name: str, captured: bool) -> None:
    with new_process("npu") as large, new_process("npu") as usual:
        for own, factor in ((large, FACTOR), (usual, 1)):
            own.submit(Contender.prepare, partial(_grown, name, factor, captured)).result()
        time = _ratio(large, usual)
        memory = large.submit(_peak_bytes).result() / usual.submit(_peak_bytes).result()
    print(f"{name:26}{'replay' if captured else 'eager':8}{time:24}{memory:6.2f}x", flush=True)


class _HostCall(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = torch.special.i0e(x)
        return result


def _products_and_host_calls(device: str, captured: bool) -> Work:
    """Cairn's team and PyTorch's OpenMP team take turns, a few hundred microseconds each."""
    layers = [(_HostCall(), nn.Linear(256, 256), nn.GELU()) for _ in range(8)]
    model = nn.Sequential(*(own for layer in layers for own in layer)).requires_grad_(False)
    return partial(model.to(device), torch.randn(4, 64, 256).to(device))


def _beside_cpu(setup: Callable[[str, bool], Work], device: str, captured: bool) -> Work:
    work = setup(device, captured)
    work()
    return capture(work) if captured else work


def show_sharing(
    name: str,
    setup: Callable[[str, bool], Work],
    threads: int | None = None,
    cores: int | None = None,
) -> None:
    ways = ("cpu", False), ("npu", False), ("npu", True)
    with ExitStack() as stack:
        pools = [stack.enter_context(new_process(device, threads, cores)) for device, _ in ways]
        results = [
            pool.submit(Contender.prepare, partial(_beside_cpu, setup, *way)).result()
            for pool, way in zip(pools, ways, strict=True)
        ]
        check_agreement(name, results, 1e-2)
        cpu, eager, replay = pools
        print(f"{name:34}{_ratio(cpu, eager):24}{_ratio(cpu, replay)}", flush=True)


def main() -> None:
    print(f"\n{f'{FACTOR} times the':34}{'takes this long':24}and this much memory")
    for name in GROWING:
        for captured in (False, True):
            show_growth(name, captured)
    print(f"\n{'speed over the CPU device':34}{'eager':24}replay")
    show_sharing("small GPT-2 step, one core", gpt_step, threads=1, cores=1)
    show_sharing("the same, 4 threads on one core", gpt_step, threads=4, cores=1)
    show_sharing("the same, 8 threads on two cores", gpt_step, threads=8, cores=2)
    show_sharing("products between host calls", _products_and_host_calls)


if __name__ == "__main__":
    main()
