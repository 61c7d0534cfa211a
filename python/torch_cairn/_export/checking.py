"""Runs the examples through the model, and then through its file, to compare the two."""

import dataclasses
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from torch_cairn._export.examples import Example, dense_copy
from torch_cairn._export.loading import Model
from torch_cairn._export.tracing import Refusal

# Both sides run the same kernels, and so nearly always give the same bits. But a library may choose
# other ops while it is traced, as transformers does for masks. These are relative to the peak.
_TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-8}
_TOLERANCE = 1e-4


@dataclasses.dataclass
class _Step:
    example: Example
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


def other_floats(tensor: Tensor) -> Tensor:
    return tensor / 2 + 0.25 if tensor.is_floating_point() else tensor


def other_integers(tensor: Tensor) -> Tensor:
    """A mask stays a mask, and an index nearly always stays in range."""
    return tensor if tensor.is_floating_point() else tensor ^ torch.ones_like(tensor)


class Reference:
    """The model's own results, in sequences of calls that each start from the exported state."""

    def __init__(self, device: torch.device, start_again: Callable[[], None]) -> None:
        self._device, self._start_again = device, start_again
        self._sequences: list[list[_Step]] = [[]]

    def run(
        self, examples: Iterable[Example], vary: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """`vary` gives each input other values, which the model need not accept."""
        varies = vary is not None
        for example in examples:
            inputs = example.copy_inputs(self._device)
            if vary is not None:
                inputs = {name: vary(own) for name, own in inputs.items()}
            if not self._try(example, inputs, may_fail=varies or bool(self._sequences[-1])):
                # State can run out, as when a cache is full.
                self._start_again()
                self._sequences.append([])
                if not varies:
                    self._try(example, inputs, may_fail=False)

    def _try(self, example: Example, inputs: dict[str, Tensor], may_fail: bool) -> bool:
        stream = torch.accelerator.current_stream()
        try:
            try:
                results, _ = example.call({name: own.clone() for name, own in inputs.items()})
                outputs = {name: dense_copy(own, self._device) for name, own in results.items()}
            finally:
                stream.synchronize()
        except (RuntimeError, IndexError, ValueError) as error:
            if not may_fail or isinstance(error, torch.OutOfMemoryError):
                raise
            return False
        self._sequences[-1].append(_Step(example, inputs, outputs))
        return True

    def compare(self, loaded: Model) -> None:
        for steps in self._sequences:
            session = loaded.session()
            for number, step in enumerate(steps, 1):
                found = session._call_flat(step.example.name, step.inputs)
                if problem := _difference(found, step.outputs):
                    raise Refusal(
                        f"the file disagrees with it at call {number}, of {step.example.name}: "
                        f"{problem}. It may depend on Python's state, or act differently when "
                        "it is traced"
                    )
        torch.accelerator.current_stream().synchronize()


def _difference(found: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    if found.keys() != expected.keys():
        return f"its outputs are {list(found)}, and the model's are {list(expected)}"
    for name, wanted in expected.items():
        own = found[name]
        if (own.dtype, own.shape) != (wanted.dtype, wanted.shape):
            return (
                f"{name!r} is {own.dtype} {list(own.shape)}, and the model's is "
                f"{wanted.dtype} {list(wanted.shape)}"
            )
        if not torch.equal(own, wanted) and not _is_close(own, wanted):
            return f"{name!r} has other values"
    return None


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return False
    # The most negative float, which stands for a mask, says nothing about the rest.
    sizes = expected.abs()
    largest = torch.where(sizes < torch.finfo(expected.dtype).max / 2, sizes, 0).max().item()
    tolerance = largest * _TOLERANCES.get(expected.dtype, _TOLERANCE)
    return torch.allclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)
