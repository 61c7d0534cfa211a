"""Time Cairn against every peer: `python bench/peers.py FOLDER [WORD...]`.

Each contender has a process of its own, on the same cores. Their results are compared, and they
then take turns. The figures go to peers.json in the folder.
"""

import json
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

import limits
from rows import EAGER, NPU, PRODUCTS, ROWS, Row, device_of
from turns import Contender, check_agreement, new_process, peak_mebibytes

ROUNDS = 5
PRODUCT_TURN_SECONDS = 0.1

Figures = dict[str, Any]


def _spread(values: list[float]) -> Figures:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def measure(row: Row, processes: dict[str, ProcessPoolExecutor]) -> Figures:
    results = [
        own.submit(Contender.prepare, partial(row.setup, way)).result()
        for way, own in processes.items()
    ]
    check_agreement(row.name, results, row.tolerance)
    turn = (
        partial(Contender.take_turn, PRODUCT_TURN_SECONDS) if row.gigaflops else Contender.take_turn
    )
    times: dict[str, list[float]] = {way: [] for way in processes}
    least = []  # the seconds that the machine's limit allows, in each round
    for _ in range(ROUNDS):
        for way, own in processes.items():
            times[way].append(own.submit(turn).result())
        if row.gigabytes:
            least.append(row.gigabytes / limits.gigabytes_a_second())
        elif row.gigaflops:
            least.append(row.gigaflops / limits.gigaflops())
    ranked = sorted(times, key=lambda way: statistics.median(times[way]))
    ours = next(way for way in ranked if device_of(way) == "npu")
    best_peer = next(way for way in ranked if device_of(way) == "cpu")
    peer = EAGER if row.is_against_eager else best_peer
    others = [(ours, best_peer), (NPU, EAGER)]

    def ratio(own: str, other: str) -> Figures:
        return _spread([a / b for a, b in zip(times[other], times[own], strict=True)])

    return {
        "name": row.name,
        "seconds": {way: _spread(own) for way, own in times.items()},
        "best": ours,
        "peer": peer,
        "ratio": ratio(ours, peer),
        "other_ratios": {
            f"{own} over {other}": ratio(own, other)
            for own, other in others
            if {own, other} <= times.keys() and (own, other) != (ours, peer)
        },
        "target": row.target,
        "share_of_limit": statistics.median(a / b for a, b in zip(least, times[ours], strict=True))
        if least
        else None,
    }


def _describe(ratio: Figures) -> str:
    return f"{ratio['median']:6.2f}x ({ratio['least']:.2f}-{ratio['most']:.2f})"


def show(figures: Figures) -> None:
    ratio, target, share = figures["ratio"], figures["target"], figures["share_of_limit"]
    line = f"{figures['name']:30}{_describe(ratio)} {figures['best']} over {figures['peer']}"
    line += f"; {target}x {'met' if ratio['median'] >= target else 'missed'}" if target else ""
    print(line + (f"; {share:.0%} of the limit" if share else ""), flush=True)
    for pair, other in figures["other_ratios"].items():
        print(f"{'':30}{_describe(other)} {pair}")
    for way, peak in figures.get("peak_mebibytes", {}).items():
        median, least, most = (seconds * 1e3 for seconds in figures["seconds"][way].values())
        print(f"    {way:20}{median:10.4g} ms ({least:.4g}-{most:.4g}), at most {peak} MiB")


def start(stack: ExitStack, ways: tuple[str, ...]) -> dict[str, ProcessPoolExecutor]:
    return {way: stack.enter_context(new_process(device_of(way))) for way in ways}


def measure_models(rows: list[Row]) -> list[Figures]:
    table = []
    for row in rows:
        with ExitStack() as stack:
            processes = start(stack, row.ways)
            figures = measure(row, processes)
            figures["peak_mebibytes"] = {
                way: own.submit(peak_mebibytes).result() for way, own in processes.items()
            }
        show(figures)
        table.append(figures)
    return table


def measure_products(rows: list[Row]) -> list[Figures]:
    table = []
    with ExitStack() as stack:
        processes = start(stack, PRODUCTS[0].ways)
        for row in rows:
            table.append(measure(row, processes))
            show(table[-1])
    return table


def main(folder: Path, words: list[str]) -> None:
    def chosen(rows: list[Row]) -> list[Row]:
        return [row for row in rows if not words or any(word in row.name for word in words)]

    if not chosen(ROWS + PRODUCTS):
        print(f"No row with peers matches. They are: {'; '.join(row.name for row in ROWS)}; matmul")
        return
    machine = {"gigaflops": limits.gigaflops(), "gigabytes_a_second": limits.gigabytes_a_second()}
    print(
        f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {ROUNDS} rounds; "
        f"{machine['gigaflops']:.0f} GFLOP/s and {machine['gigabytes_a_second']:.0f} GB/s"
    )
    models, products = measure_models(chosen(ROWS)), measure_products(chosen(PRODUCTS))
    if products:
        mean = statistics.geometric_mean(row["ratio"]["median"] for row in products)
        print(f"matmul's geometric mean: {mean:.2f}x; 1.1x {'met' if mean >= 1.1 else 'missed'}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "peers.json").write_text(
        json.dumps({"machine": machine, "rows": models + products}, indent=1)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
