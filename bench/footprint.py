"""What work under a budget adds to an idle process."""

import gc
from pathlib import Path

import torch

import disk
from resident import forget_peak, resident_bytes


class Footprint:
    """Make it once the same work has run on a tiny model. It drops the files from the page cache.

    What they have in that cache afterwards counts as resident, though no process is charged for it.
    """

    def __init__(self, files: list[Path]) -> None:
        gc.collect()
        torch.accelerator.empty_cache()
        disk.drop_from_cache(files)
        forget_peak()
        self._files, self._idle = files, resident_bytes("VmRSS")

    def peak(self) -> int:
        return resident_bytes("VmHWM") - self._idle + disk.cached_bytes(self._files)
