"""A stretch of npu work in the output code."""

from collections.abc import Callable, Sequence
from typing import Any

from torch_cairn import _C, npu
from torch_cairn._compile.accuracy import Reference


class Region:
    def __init__(
        self, ops: Callable[..., tuple[Any, ...]], reads_offsets: bool, device: int
    ) -> None:
        self._ops, self._device = ops, device
        self._plans = _C.Plans(ops, reads_offsets, device)
        self.run: Callable[..., Sequence[Any]] = self._plans.run
        self._tolerances = _C.accuracy_tolerances()
        if self._tolerances is not None:
            self.run = self._run_and_check

    def _run_and_check(self, *arguments: Any) -> Sequence[Any]:
        if self._tolerances is None or _C.is_capturing():
            return self._plans.run(*arguments)
        with npu.device(self._device):
            reference = Reference(self._ops, arguments, self._tolerances)
        results = self._plans.run(*arguments)
        reference.compare(results)
        return results
