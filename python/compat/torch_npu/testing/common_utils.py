"""Choosing the chips that a test runs on."""

import unittest
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Test = TypeVar("Test", bound=Callable[..., Any])

_CHIP = "Ascend910B"


class SupportedDevices:
    """Skips a test unless it is meant for the chip whose behaviour Cairn follows."""

    def __init__(self, supported_devices: Sequence[str]) -> None:
        self.supported_devices = supported_devices

    def __call__(self, test: Test) -> Test:
        reason = f"Only runs on {self.supported_devices}, and Cairn counts as {_CHIP}"
        return unittest.skipUnless(_CHIP in self.supported_devices, reason)(test)
