"""Time model files in the `cairn` command: `python bench/shipping.py FOLDER [WORD...]`.

Start-up and memory are against ONNX Runtime, and the steady speed against `optimize`. Results are
compared first, and the contenders then take turns. The table goes to shipping.md in the folder.
"""

import inspect
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import load_file, save_file

import network_files
import torch_cairn
from lines import HEADER, line, ratios, verdict
from networks import NETWORKS, folder_of
from rows import OPTIMIZE
from runtimes import FUSED_ONNX, ONNX, inference
from turns import REST_SECONDS, Contender, check_agreement, new_process

NAMES = ("MiniLM-L6, 8 by 64", "ResNet-50")
ROUNDS = 9
TURN_SECONDS = 0.75
TOLERANCE = 1e-3
COMMAND = Path(torch_cairn._C.__file__).with_name("cairn")
MODEL, INPUTS, OUTPUTS = "model.cairn", "inputs.safetensors", "outputs.safetensors"


def _export(name: str, saved: Path, folder: Path) -> None:
    model = NETWORKS[name].source.load(saved, "npu").eval()
    inputs = network_files.saved_inputs(saved)
    torch_cairn.export(model, tuple(x.to("npu") for x in inputs), folder / MODEL)
    parameters = inspect.signature(model.forward).parameters
    save_file(dict(zip(parameters, inputs, strict=False)), folder / INPUTS)


def _result() -> list[float]:
    return torch.as_tensor(Contender.work()).cpu().flatten().tolist()


def _seconds_to_run(folder: Path) -> float:
    """The whole process, with writing the outputs and exiting."""
    start = time.perf_counter()
    subprocess.run([COMMAND, "run", MODEL, INPUTS, OUTPUTS], cwd=folder, check=True)
    return time.perf_counter() - start


def _command_bench(folder: Path) -> tuple[float, float]:
    """The seconds of a steady call, and the whole process's peak MiB."""
    time.sleep(REST_SECONDS)
    arguments = [str(COMMAND), "bench", MODEL, INPUTS, f"--seconds={TURN_SECONDS}"]
    printed = subprocess.check_output(arguments, cwd=folder, text=True)
    facts = dict(re.findall(r"^(steady call|peak memory) +([\d.]+)", printed, re.MULTILINE))
    return float(facts["steady call"]) / 1e3, float(facts["peak memory"])


def _onnx_start(name: str, way: str, saved: Path) -> tuple[float, float]:
    """The seconds to the first result and the peak MiB, both counted from after the imports."""
    script = Path(__file__).with_name("peak_memory.py")
    arguments = (sys.executable, script, name, way, saved, torch.get_num_threads())
    printed = subprocess.check_output([str(argument) for argument in arguments], text=True)
    seconds, idle, _, peak = map(float, printed.split()[-4:])
    return seconds, (peak - idle) / 2**20


def _line(work: str, unit: str, own: list[float], other: str, its: list[float]) -> str:
    scale = 1e3 if unit == "ms" else 1
    own_text, its_text = (f"{median(figures) * scale:.1f}" for figures in (own, its))
    rounds = ratios(own, its)
    target = "1x, met" if median(rounds) >= 1 else verdict("1x", False)
    return line(work, unit, own_text, other, its_text, rounds, target)


def _measure(name: str, cache: Path, folder: Path) -> Iterator[str]:
    saved = folder_of(cache, name)
    if not saved.exists():
        with new_process("cpu") as process:
            process.submit(network_files.write, name, cache).result()
    with new_process("npu") as process:
        process.submit(_export, name, saved, folder).result()
        setup = partial(network_files.inference, name, OPTIMIZE, saved)
        process.submit(Contender.prepare, setup).result()
        _seconds_to_run(folder)  # which warms the kernel cache
        (output,) = load_file(folder / OUTPUTS).values()
        result = output.flatten().tolist()
        if result != process.submit(_result).result():
            sys.exit(f"{name}: the command's result is not that of optimize")
        steady = [
            (*_command_bench(folder), process.submit(Contender.take_turn, TURN_SECONDS).result())
            for _ in range(ROUNDS)
        ]
    calls, peaks, optimized = map(list, zip(*steady, strict=True))

    ways = (ONNX, FUSED_ONNX) if NETWORKS[name].is_transformer else (ONNX,)
    inputs = [x.numpy() for x in network_files.saved_inputs(saved)]
    theirs = [inference(way, saved, inputs, torch.get_num_threads())() for way in ways]
    check_agreement(name, [result, *(own.flatten().tolist() for own in theirs)], TOLERANCE)
    starts = []
    onnx: dict[str, list[tuple[float, float]]] = {way: [] for way in ways}
    for _ in range(ROUNDS):
        starts.append(_seconds_to_run(folder))
        for way in ways:
            onnx[way].append(_onnx_start(name, way, saved))
    onnx_starts, onnx_peaks = (
        min(([figures[i] for figures in onnx[way]] for way in ways), key=median) for i in range(2)
    )
    yield _line(f"{name}: start to first result", "ms", starts, ONNX, onnx_starts)
    yield _line(f"{name}: peak memory", "MiB", peaks, ONNX, onnx_peaks)
    yield _line(f"{name}: steady call", "ms", calls, "`optimize`", optimized)


def main(cache: Path, words: list[str]) -> None:
    names = [name for name in NAMES if any(word in f"shipping:{name}" for word in words or [""])]
    if not names:
        print(f"No row of model files matches. They are: shipping:{'; shipping:'.join(NAMES)}")
        return
    print(f"\nThe cairn command on {torch.get_num_threads()} threads, as a whole process.")
    print("ONNX Runtime's time and memory are counted from after its Python's imports.\n")
    print(HEADER, flush=True)
    cache.mkdir(parents=True, exist_ok=True)
    lines = [HEADER]
    for name in names:
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            for row in _measure(name, cache, Path(folder)):
                print(row, flush=True)
                lines.append(row)
    (cache / "shipping.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
