"""How much memory a process has."""

import ctypes
import mmap
import os
import re
from pathlib import Path
from typing import Any

import numpy


def resident_bytes(field: str) -> int:
    """This process's: VmRSS is what it has now, and VmHWM the most that it has had."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def pages_in_ram(address: int, size: int) -> Any:
    """Linux's answer for each of the system's pages that the range touches, as booleans."""
    start = address - address % mmap.PAGESIZE
    answers = numpy.empty(-((start - address - size) // mmap.PAGESIZE), numpy.uint8)
    if ctypes.CDLL(None, use_errno=True).mincore(
        ctypes.c_void_p(start),
        ctypes.c_size_t(address + size - start),
        ctypes.c_void_p(answers.ctypes.data),
    ):
        raise OSError(ctypes.get_errno(), f"mincore: {os.strerror(ctypes.get_errno())}")
    return (answers & 1).view(bool)
