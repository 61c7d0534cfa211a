"""Count how the benchmark's work splits among 8 and 64 threads, on a machine with any cores.

Each launch is planned for so many threads, and one thread runs its tasks in turn and times them
(splits.c). The bound is the time with a plan for one thread, over the time that the tasks would
take on that many ideal cores. It leaves out Python, launching, waking threads, and the limits of
memory and caches, so it is not a speed.
"""

import argparse
import ctypes
import heapq
import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from lines import cells, heading
from split_cases import SUBJECTS, Subject

THREADS = (1, 8, 64)


@dataclass(frozen=True)
class Launch:
    name: str
    shapes: list[list[int]]
    workspace: int
    # The nanoseconds of each task, for each run of the pool. The first is the time outside those.
    runs: list[list[float]]

    @property
    def work(self) -> float:
        return sum(map(sum, self.runs))

    @property
    def tasks(self) -> int:
        """Of its longest run."""
        return len(max(self.runs, key=sum))

    def time_on(self, threads: int) -> float:
        return sum(_finish(tasks, threads) for tasks in self.runs)


def _finish(tasks: list[float], threads: int) -> float:
    """The first free thread takes the next task. Helpers take them from the back."""
    ends = [0.0] * threads
    for task in reversed(tasks):
        heapq.heapreplace(ends, ends[0] + task)
    return max(ends)


def _quickest(tries: tuple[Launch, ...], weight: float) -> Launch:
    runs = [
        [weight * max(min(times), 1) for times in zip(*same, strict=True)]
        for same in zip(*(own.runs for own in tries), strict=True)
    ]
    return Launch(tries[0].name, tries[0].shapes, tries[0].workspace, runs)


def record(library: ctypes.CDLL, subject: Subject, rounds: int) -> dict[int, list[Launch]]:
    torch.manual_seed(0)
    work = subject.setup()
    for _ in range(3):  # to trace graphs and to pack weights
        work()
    tries: dict[int, list[list[Launch]]] = defaultdict(list)
    with tempfile.NamedTemporaryFile("r") as file:
        for threads in THREADS * rounds:
            if not library.cairn_record_splits(file.name.encode(), threads):
                sys.exit(f"cannot write {file.name}")
            work()
            library.cairn_record_splits(None, 0)
            file.seek(0)
            tries[threads].append([Launch(*json.loads(line)) for line in file])
    return {
        threads: [
            _quickest(same, subject.weight(same[0].shapes)) for same in zip(*own, strict=True)
        ]
        for threads, own in tries.items()
    }


def _bound(alone: list[Launch], shared: list[Launch], threads: int) -> float:
    return sum(own.work for own in alone) / sum(own.time_on(threads) for own in shared)


def _usual_tasks(alone: list[Launch], shared: list[Launch]) -> int:
    """Half of the work is in launches with at least so many tasks."""
    left = sum(own.work for own in alone) / 2
    for one, many in sorted(zip(alone, shared, strict=True), key=lambda pair: -pair[1].tasks):
        left -= one.work
        if left <= 0:
            return many.tasks
    return 0


def summary(name: str, launches: dict[int, list[Launch]]) -> str:
    alone, most = launches[1], launches[THREADS[-1]]
    return cells(
        name,
        *(str(_usual_tasks(alone, launches[threads])) for threads in THREADS[1:]),
        *(f"{_bound(alone, launches[threads], threads):.1f}" for threads in THREADS[1:]),
        f"{max(own.workspace for own in most) / 2**20:.1f}",
    )


def details(launches: dict[int, list[Launch]], count: int) -> Iterator[str]:
    """The ops that would take longest on the most threads."""
    threads = THREADS[-1]
    kinds: dict[str, list[int]] = defaultdict(list)
    for index, launch in enumerate(launches[1]):
        shapes = ["x".join(map(str, shape)) for shape in launch.shapes if shape]
        kinds[" ".join([launch.name, *shapes[:3]])].append(index)
    all_work = sum(own.work for own in launches[1])
    times = [own.time_on(threads) for own in launches[threads]]
    for kind in sorted(kinds, key=lambda kind: -sum(times[i] for i in kinds[kind]))[:count]:
        alone, shared = ([launches[n][i] for i in kinds[kind]] for n in (1, threads))
        work, time = sum(own.work for own in alone), sum(times[i] for i in kinds[kind])
        tasks = max(shared[0].runs, key=sum)
        longest = max(tasks) * len(tasks) / sum(tasks)
        yield (
            f"    {kind[:72]:72} {work / all_work:4.0%} of the work, {time / sum(times):4.0%} of "
            f"the time; {len(tasks):3} tasks, the longest {longest:.1f}x the mean, "
            f"{sum(own.work for own in shared) / work:.1f}x the work; bound {work / time:.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="what CMake's target cairn_splits builds")
    parser.add_argument("words", nargs="*", help="to choose rows")
    parser.add_argument("--ops", type=int, default=0, help="how many ops to list under each row")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    options = parser.parse_args()
    os.environ.update(CAIRN_NUM_THREADS="1", TASK_QUEUE_ENABLE="0")
    torch.set_num_threads(1)
    # The adapter finds its functions in this library before it looks in its own.
    library = ctypes.CDLL(options.library.resolve(), ctypes.RTLD_GLOBAL)
    library.cairn_record_splits.restype = ctypes.c_bool
    import torch_npu  # noqa: F401

    columns = [f"{what}, {threads}" for what in ("Tasks", "Bound") for threads in THREADS[1:]]
    print(heading("Work", *columns, f"Workspace MiB, {THREADS[-1]}"))
    for name, subject in SUBJECTS.items():
        if not options.words or any(word in name for word in options.words):
            launches = record(library, subject, options.rounds)
            print(summary(name, launches), *details(launches, options.ops), sep="\n", flush=True)


if __name__ == "__main__":
    main()
