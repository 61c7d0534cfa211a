"""Files and the page cache, and how fast the disk reads past that cache."""

import mmap
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy

from resident import pages_in_ram

BLOCK = 8 << 20
THREADS = (1, 4)


def total_size(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def drop_from_cache(files: Iterable[Path], spared: int = 0) -> None:
    """All but the first `spared` bytes of them."""
    for path in files:
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), spared, 0, os.POSIX_FADV_DONTNEED)
        spared = max(spared - path.stat().st_size, 0)


def cached_bytes(files: Iterable[Path]) -> int:
    maps = (numpy.memmap(path, mode="r") for path in files)
    return sum(int(pages_in_ram(own.ctypes.data, own.size).sum()) for own in maps) * mmap.PAGESIZE


def _read_blocks(descriptor: int, offsets: Iterator[int]) -> None:
    with mmap.mmap(-1, BLOCK, mmap.MAP_PRIVATE) as block:
        block.madvise(mmap.MADV_HUGEPAGE)  # so that a request is not split at every page
        for offset in offsets:
            os.preadv(descriptor, [block], offset)


def _seconds_to_read(path: Path, threads: int) -> float:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        offsets, start = iter(range(0, path.stat().st_size, BLOCK)), time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(_read_blocks, [descriptor] * threads, [offsets] * threads))
        return time.perf_counter() - start
    finally:
        os.close(descriptor)


def seconds_to_read(files: list[Path]) -> dict[int, float]:
    """All of the files once, with direct I/O, by the number of threads."""
    return {count: sum(_seconds_to_read(path, count) for path in files) for count in THREADS}
