"""Loads and runs one saved network: `python bench/peak_memory.py NAME WAY FOLDER THREADS`.

Prints the seconds from the imports to the first result, and then the bytes that the process has
after its imports, once the network runs, and at most. It imports only what that engine's users
would, so a peer's figures include no PyTorch.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy

import runtimes
from resident import resident_bytes

RUNS = 3


def _imported(name: str, way: str, folder: Path, threads: int) -> Callable[[], Callable[[], Any]]:
    """Imports the engine, and gives the function that loads the network into it."""
    if way in runtimes.FILES:
        runtimes.library_of(way)
        inputs = list(numpy.load(folder / "inputs.npz").values())
        return lambda: runtimes.inference(way, folder, inputs, threads)
    import network_files
    import torch_cairn
    from networks import NETWORKS

    NETWORKS[name].source.model_class()
    _ = torch_cairn.optimize  # which is imported on first use

    def load() -> Callable[[], Any]:
        work: Callable[[], Any] = network_files.inference(name, way, folder)
        return lambda: work().cpu()

    return load


def main(name: str, way: str, folder: str, threads: str) -> None:
    load = _imported(name, way, Path(folder), int(threads))
    idle = resident_bytes("VmRSS")
    start = time.perf_counter()
    work = load()
    work()
    seconds = time.perf_counter() - start
    for _ in range(RUNS - 1):
        work()
    print(seconds, idle, resident_bytes("VmRSS"), resident_bytes("VmHWM"))


if __name__ == "__main__":
    main(*sys.argv[1:])
