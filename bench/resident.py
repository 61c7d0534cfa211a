"""How much memory a process has."""

import re
from pathlib import Path


def resident_bytes(field: str) -> int:
    """This process's: VmRSS is what it has now, and VmHWM the most that it has had."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10
