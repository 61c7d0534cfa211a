"""Time Triton kernels against Cairn's native ops: `python bench/triton_rows.py [WORD...]`.

Each side has a process of its own, and allocates its result in every run. They take turns, and
their results are compared before they are timed. Words choose the rows to run.
"""

import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import triton_kernels
from cases import Work
from turns import Contender, check_agreement, new_process

ROUNDS = 5
LAUNCHES = 1000
LAUNCH_ROW = "Triton launch"
LAUNCH_TARGET_MICROSECONDS = 15

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Row:
    name: str
    native: Callable[..., Tensor]
    kernel: Callable[..., Tensor]
    shapes: tuple[Shape, ...]
    target: float  # the kernel's speed over the native op's


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def _causal_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)


def _rows(
    native: Callable[..., Tensor],
    kernel: Callable[..., Tensor],
    target: float,
    shapes_of: Callable[..., tuple[Shape, ...]],
    sizes: list[Shape],
) -> list[Row]:
    job = kernel.__name__.replace("_", " ")
    return [
        Row(f"Triton {job} {'x'.join(map(str, own))}", native, kernel, shapes_of(*own), target)
        for own in sizes
    ]


# The last size of each is more than the cache holds.
ROWS = [
    *_rows(torch.add, triton_kernels.add, 0.9, lambda n: ((n,), (n,)), [(1_000_003,), (1 << 24,)]),
    *_rows(
        partial(torch.softmax, dim=1),
        triton_kernels.softmax,
        0.9,
        lambda rows, width: ((rows, width),),
        [(1024, 1024), (1823, 781), (4096, 4096)],
    ),
    *_rows(
        _layer_norm,
        triton_kernels.layer_norm,
        0.9,
        lambda rows, width: ((rows, width), (width,), (width,)),
        [(1024, 1024), (2048, 768), (4096, 5120)],
    ),
    *_rows(
        torch.mm,
        triton_kernels.matmul,
        0.7,
        lambda m, k, n: ((m, k), (k, n)),
        [(512, 512, 512), (1000, 777, 900), (2048, 2048, 2048)],
    ),
    *_rows(
        _causal_attention,
        triton_kernels.causal_attention,
        0.6,
        lambda *shape: (shape,) * 3,
        [(1, 8, 512, 64), (2, 12, 1000, 64), (1, 16, 2048, 128)],
    ),
]


def _on_samples(function: Callable[..., Tensor], shapes: tuple[Shape, ...]) -> Work:
    return partial(function, *(torch.randn(shape).to("npu") for shape in shapes))


def measure(row: Row, pools: list[ProcessPoolExecutor]) -> str:
    results = [
        pool.submit(Contender.prepare, partial(_on_samples, function, row.shapes)).result()
        for pool, function in zip(pools, (row.native, row.kernel), strict=True)
    ]
    check_agreement(row.name, results, 1e-4)
    rounds = [[pool.submit(Contender.take_turn).result() for pool in pools] for _ in range(ROUNDS)]
    native, kernel = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    ratios = sorted(native / kernel for native, kernel in rounds)
    ratio, spread = statistics.median(ratios), f"{ratios[0]:.2f}-{ratios[-1]:.2f}"
    verdict = f"{row.target}x {'met' if ratio >= row.target else 'missed'}"
    return f"{row.name:40}{native:9.3f}{kernel:9.3f}{ratio:8.2f}x{spread:>13}  {verdict}"


def _tiny_launches() -> Work:
    one = torch.ones(8, device="npu")
    total, out = torch.empty_like(one), torch.empty_like(one)

    def work() -> Tensor:
        total.zero_()
        for _ in range(LAUNCHES // 2):
            triton_kernels.add_kernel[(1,)](total, one, out, 8, BLOCK=8)
            triton_kernels.add_kernel[(1,)](out, one, total, 8, BLOCK=8)
        return total

    return work


def measure_launch(pool: ProcessPoolExecutor) -> str:
    counts = pool.submit(Contender.prepare, _tiny_launches).result()
    check_agreement(LAUNCH_ROW, [[float(LAUNCHES)] * len(counts), counts], 0)
    turns = [pool.submit(Contender.take_turn).result() for _ in range(ROUNDS)]
    cost = statistics.median(turns) / LAUNCHES * 1e6
    verdict = "met" if cost < LAUNCH_TARGET_MICROSECONDS else "missed"
    return f"{LAUNCH_ROW:40}{cost:18.1f} us{'':19}  {LAUNCH_TARGET_MICROSECONDS} us {verdict}"


def main(words: list[str]) -> None:
    def is_chosen(name: str) -> bool:
        return not words or any(word in name for word in words)

    names = [*(row.name for row in ROWS), LAUNCH_ROW]
    if not any(map(is_chosen, names)):
        print(f"No Triton row matches. They are: {'; '.join(names)}")
        return
    print(f"\n{'milliseconds':40}{'native':>9}{'Triton':>9}{'ratio':>9}{'range':>13}  target")
    with new_process("npu") as native, new_process("npu") as kernels:
        for row in ROWS:
            if is_chosen(row.name):
                print(measure(row, [native, kernels]), flush=True)
        if is_chosen(LAUNCH_ROW):
            print(measure_launch(kernels), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
