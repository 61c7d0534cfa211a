"""How fast all cores together can read memory, and multiply and add."""

import ctypes
import functools
import mmap
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BYTES = 256 << 20
STREAMS = (1, 2, 4, 8)


@functools.cache
def _loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/limits.so"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            [
                "cc",
                "-O2",
                "-march=native",
                "-ffp-contract=fast",
                "-shared",
                "-fPIC",
                "-o",
                built,
                source,
            ],
            check=True,
        )
        library = ctypes.CDLL(built)
    library.read_all.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
    library.multiply_all.argtypes = [ctypes.c_size_t, ctypes.c_float]
    library.multiply_all.restype = ctypes.c_double
    return library


@functools.cache
def _memory() -> mmap.mmap:
    memory = mmap.mmap(-1, BYTES, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(b"\1" * BYTES)
    return memory


def gigabytes_a_second() -> float:
    """With whichever number of streams a core does best."""
    cores = len(os.sched_getaffinity(0))
    start = ctypes.addressof(ctypes.c_char.from_buffer(_memory()))
    share = BYTES // cores // mmap.PAGESIZE * mmap.PAGESIZE
    read_all, times = _loops().read_all, []
    with ThreadPoolExecutor(cores) as pool:
        for streams in STREAMS * 2:
            began = time.perf_counter()
            starts = range(start, start + cores * share, share)
            list(pool.map(read_all, starts, [share] * cores, [streams] * cores))
            times.append(time.perf_counter() - began)
    return cores * share / min(times) / 1e9


def gigaflops() -> float:
    """In float32."""
    cores, multiply_all, rates = len(os.sched_getaffinity(0)), _loops().multiply_all, []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(4):
            began = time.perf_counter()
            done = sum(pool.map(multiply_all, [10_000_000] * cores, [0.5] * cores))
            rates.append(done / (time.perf_counter() - began) / 1e9)
    return float(max(rates))
