"""Time whole networks against OpenVINO, ONNX Runtime and the CPU device, in Markdown tables.

Each contender has a process of its own, on the same cores. Their results are compared, and they
then take turns.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch

import network_files
import runtimes
from cases import Work
from lines import cells, heading, ratios, verdict
from networks import BATCHED, MAIN, NETWORKS, folder_of, timm_model
from rows import EAGER, NPU, OPTIMIZE, device_of
from runtimes import FUSED_ONNX, ONNX, OPENVINO
from turns import Contender, check_agreement, new_process

LEAST_EAGER, MEAN_EAGER = 1.0, 1.5  # over the CPU device
LEAST_OPTIMIZED, MEAN_OPTIMIZED = 0.9, 1.1  # over the best peer
TRAINED = {"ResNet-18": ("resnet18", 1.5), "MobileNetV3-Large": ("mobilenetv3_large_100", 2.0)}
TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 5e-2  # rounding switches a few ReLUs, and so whole paths of the gradient

Times = dict[str, list[float]]


def _inference(name: str, folder: Path, way: str) -> Work:
    if way not in runtimes.FILES:
        return network_files.inference(name, way, folder)
    inputs = [x.numpy() for x in network_files.saved_inputs(folder)]
    return runtimes.inference(way, folder, inputs, torch.get_num_threads())


def _training(name: str, way: str) -> Work:
    torch.set_grad_enabled(True)
    device = device_of(way)
    model = timm_model(name).build().to(device)
    x, labels = torch.randn(8, 3, 128, 128).to(device), torch.randint(1000, (8,)).to(device)
    # At the usual rate it would learn the batch by heart, and its gradients would be denormals.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def step() -> Any:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        return next(model.parameters()).grad

    return step


def _ratio(rounds: list[float], target: float | None) -> str:
    text = f"{median(rounds):.2f}x ({min(rounds):.2f}-{max(rounds):.2f})"
    return f"{text}; {verdict(f'{target}x', median(rounds) >= target)}" if target else text


def _milliseconds(times: Times, ways: Iterable[str]) -> list[str]:
    return [f"{median(times[way]) * 1e3:.1f}" for way in ways]


def _onnx_ways(name: str) -> tuple[str, ...]:
    return (ONNX, FUSED_ONNX) if NETWORKS[name].is_transformer else (ONNX,)


class Contest(ExitStack):
    def __init__(self, cache: Path, rounds: int) -> None:
        super().__init__()
        self.cache, self.rounds = cache, rounds
        self.processes: dict[str, ProcessPoolExecutor] = {}

    def _process(self, way: str) -> ProcessPoolExecutor:
        if way not in self.processes:
            self.processes[way] = self.enter_context(new_process(device_of(way)))
        return self.processes[way]

    def _folder(self, name: str) -> Path:
        folder = folder_of(self.cache, name)
        if not folder.exists():
            self._process(EAGER).submit(network_files.write, name, self.cache).result()
        return folder

    def _times(
        self, name: str, setup: Callable[[str], Work], ways: Iterable[str], tolerance: float
    ) -> Times:
        processes = {way: self._process(way) for way in ways}
        preparing = [p.submit(Contender.prepare, partial(setup, w)) for w, p in processes.items()]
        check_agreement(name, [future.result() for future in preparing], tolerance)
        for process in processes.values():
            process.submit(Contender.run_once).result()
        times: Times = {way: [] for way in processes}
        for way in (*processes,) * self.rounds:
            times[way].append(processes[way].submit(Contender.take_turn).result())
        return times

    def inference(self, names: list[str]) -> Iterator[str]:
        columns = (EAGER, ONNX, OPENVINO, NPU, OPTIMIZE)
        yield heading("Inference, ms", *columns, "Eager over CPU", "`optimize` over the best peer")
        gains = {}
        for name in names:
            setup = partial(_inference, name, self._folder(name))
            ways = (EAGER, *_onnx_ways(name), OPENVINO, NPU, OPTIMIZE)
            times = self._times(name, setup, ways, TOLERANCE)
            times[ONNX] = min((times[way] for way in _onnx_ways(name)), key=median)
            eager = ratios(times[NPU], times[EAGER])
            optimized = ratios(times[OPTIMIZE], min(times[ONNX], times[OPENVINO], key=median))
            gains[name] = median(eager), median(optimized)
            target = LEAST_OPTIMIZED if name in MAIN else None
            yield cells(
                name,
                *_milliseconds(times, columns),
                _ratio(eager, LEAST_EAGER if name in MAIN | BATCHED else None),
                _ratio(optimized, MEAN_OPTIMIZED if name in BATCHED else target),
            )
        if MAIN.keys() <= gains.keys():
            means = [geometric_mean(gains[name][i] for name in MAIN) for i in range(2)]
            verdicts = [
                f"{mean:.2f}x; {verdict(f'{target}x', mean >= target)}"
                for mean, target in zip(means, (MEAN_EAGER, MEAN_OPTIMIZED), strict=True)
            ]
            yield cells(f"Geometric mean of the first {len(MAIN)}", *[""] * len(columns), *verdicts)

    def training(self, names: list[str]) -> Iterator[str]:
        ways = (EAGER, NPU)
        yield heading("AdamW step, batch 8 at 128 by 128, ms", *ways, "Over CPU")
        for name in names:
            model, target = TRAINED[name]
            times = self._times(name, partial(_training, model), ways, GRADIENT_TOLERANCE)
            gain = _ratio(ratios(times[NPU], times[EAGER]), target)
            yield cells(name, *_milliseconds(times, ways), gain)

    def _peak(self, name: str, way: str) -> tuple[int, int, int]:
        """The MiB that a new process gains at most, and keeps as it runs; and its whole peak."""
        script = Path(__file__).with_name("peak_memory.py")
        arguments = (sys.executable, script, name, way, self._folder(name), torch.get_num_threads())
        printed = subprocess.check_output([str(argument) for argument in arguments], text=True)
        idle, running, peak = map(int, printed.split()[-3:])
        return (peak - idle) >> 20, (running - idle) >> 20, peak >> 20

    def memory(self, names: list[str]) -> Iterator[str]:
        ways = (ONNX, OPENVINO, OPTIMIZE)
        yield heading(
            "Peak MiB above the imports (once running; with the imports)",
            *ways,
            "Of ONNX Runtime's",
        )
        for name in names:
            peaks = {way: self._peak(name, way) for way in ways}
            share = peaks[OPTIMIZE][0] / peaks[ONNX][0]
            figures = [f"{added} ({running}; {whole})" for added, running, whole in peaks.values()]
            yield cells(name, *figures, f"{share:.2f}x; {verdict('at most 1x', share <= 1)}")


TABLES: dict[str, tuple[Callable[[Contest, list[str]], Iterator[str]], Iterable[str]]] = {
    "inference": (Contest.inference, NETWORKS),
    "training": (Contest.training, TRAINED),
    "peak": (Contest.memory, MAIN | BATCHED),
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the saved models, and gets networks.md")
    parser.add_argument("words", nargs="*", help='to choose rows, as in "networks:training:ResNet"')
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    return parser.parse_args()


def main() -> None:
    options = _options()
    words = options.words or ["networks"]
    chosen = {
        table: [name for name in names if any(word in f"networks:{table}:{name}" for word in words)]
        for table, (_, names) in TABLES.items()
    }
    if not any(chosen.values()):
        print(f"No row of networks matches. They are: {'; '.join([*NETWORKS, *TABLES])}")
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"\nPyTorch {torch.__version__}, {torch.get_num_threads()} threads, ", end="")
    print(f"{options.rounds} rounds", flush=True)
    with (
        Contest(options.folder, options.rounds) as contest,
        (options.folder / "networks.md").open("w") as page,
    ):
        for table, (measure, _) in TABLES.items():
            for line in measure(contest, chosen[table]) if chosen[table] else ():
                print(line, flush=True)
                print(line, file=page, flush=True)


if __name__ == "__main__":
    main()
