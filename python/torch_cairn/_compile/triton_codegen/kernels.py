"""What the output code calls to load Inductor's Triton kernels and to launch them."""

from collections.abc import Callable
from typing import Any

import triton
from torch._inductor.codecache import PyCodeCache
from triton.compiler import ASTSource

from torch_cairn import _C
from triton_cairn.compiler import TARGET

Blocks = dict[str, int]

_MOST_STEPS = 4  # beyond this, the next block wastes less on padding than this one does on steps


class Kernel:
    """It names its target, so it needs no active driver, and leaves a GPU's in place.

    A launch takes the first of `choices` whose first block covers its axis in a few steps, or else
    the last. `outputs` are the parameters that the kernel overwrites whole.
    """

    def __init__(
        self, function: Any, signature: dict[str, str], choices: list[Blocks], outputs: list[str]
    ) -> None:
        self._function, self._signature, self._choices = function, signature, choices
        self._outputs = [list(signature).index(name) for name in outputs]
        self._launchers: dict[int, Callable[..., None]] = {}

    def _load(self, choice: int) -> "_C.TritonKernel":
        blocks = self._choices[choice]
        signature = self._signature | dict.fromkeys(blocks, "constexpr")
        source = ASTSource(self._function, signature, blocks)
        compiled = triton.compile(source, target=TARGET, options={"build_ahead": False})
        kernel = _C.TritonKernel(compiled.metadata.ttir)
        self._launchers[choice] = kernel.launcher(range(len(self._signature)), self._outputs)
        return kernel

    def load_ahead(self) -> list["_C.TritonKernel"]:
        """If sizes choose the blocks, a launch loads what it needs."""
        return [self._load(0)] if len(self._choices) == 1 else []

    def run(self, *arguments: Any) -> None:
        given = dict(zip(self._signature, arguments, strict=True))

        def count(blocks: Blocks, name: str) -> int:
            size: int = given[name.lower().replace("block", "numel")] if name in blocks else 1
            return -(-size // blocks.get(name, 1))

        steps = [count(blocks, next(iter(blocks))) for blocks in self._choices[:-1]]
        choice = sum(taken > _MOST_STEPS for taken in steps)
        if choice not in self._launchers:
            self._load(choice)
        blocks = self._choices[choice]
        self._launchers[choice](count(blocks, "XBLOCK"), count(blocks, "YBLOCK"), 1, *arguments)


def fixed_config(*settings: Any) -> Callable[[Any], Kernel]:
    return lambda function: Kernel(function, *settings)


class AsyncCompile:
    """In the place of Inductor's, which keeps a pool of Python processes."""

    def __init__(self) -> None:
        self._kernels: list[Kernel] = []

    def triton(self, name: str, source: str) -> Kernel:
        self._kernels.append(getattr(PyCodeCache.load(source), name))
        return self._kernels[-1]

    def wait(self) -> None:
        """Runs the C compiler on all the kernels, side by side."""
        _C.build_triton_kernels([each for kernel in self._kernels for each in kernel.load_ahead()])
