"""What the output code calls to load Inductor's Triton kernels and to launch them."""

from collections.abc import Callable
from typing import Any

import triton
from torch._inductor.codecache import PyCodeCache
from triton.compiler import ASTSource

from torch_cairn import _C
from triton_cairn.compiler import TARGET


class Kernel:
    """It names its target, so it needs no active driver, and leaves a GPU's in place."""

    def __init__(
        self, function: Any, signature: dict[str, str], blocks: dict[str, int], outputs: list[str]
    ) -> None:
        source = ASTSource(function, signature | dict.fromkeys(blocks, "constexpr"), blocks)
        compiled = triton.compile(source, target=TARGET, options={"build_ahead": False})
        self.translated = _C.TritonKernel(compiled.metadata.ttir)
        names = list(signature)
        written_only = [names.index(name) for name in outputs]
        self._launch = self.translated.launcher(range(len(names)), written_only)
        self._count_at, self._block = names.index("xnumel"), blocks["XBLOCK"]

    def run(self, *arguments: Any) -> None:
        self._launch(-(-arguments[self._count_at] // self._block), 1, 1, *arguments)


def fixed_config(
    signature: dict[str, str], blocks: dict[str, int], outputs: list[str]
) -> Callable[[Any], Kernel]:
    """`outputs` are the parameters that the kernel overwrites whole."""
    return lambda function: Kernel(function, signature, blocks, outputs)


class AsyncCompile:
    """In the place of Inductor's, which keeps a pool of Python processes."""

    def __init__(self) -> None:
        self._kernels: list[Kernel] = []

    def triton(self, name: str, source: str) -> Kernel:
        self._kernels.append(getattr(PyCodeCache.load(source), name))
        return self._kernels[-1]

    def wait(self) -> None:
        """Runs the C compiler on all the kernels, side by side."""
        _C.build_triton_kernels([kernel.translated for kernel in self._kernels])
