"""The modules that stand in for Triton's own while a kernel is compiled for the npu."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import triton.language as tl
import triton.language.extra.libdevice  # noqa: F401  (kernels may name it as `tl.extra.libdevice`)
from triton.language import core

from triton_cairn import libdevice


@core.builtin
def _load(*arguments: Any, care_padding: Any = True, _semantic: Any = None, **options: Any) -> Any:
    """Ascend's `care_padding=False` allows any value in masked lanes, and so the usual one."""
    return tl.load(*arguments, **options, _semantic=_semantic)


@core.builtin
def _dot(
    *arguments: Any, input_precision: Any = None, _semantic: Any = None, **options: Any
) -> Any:
    """Ascend's "hf32" allows fewer bits, as "tf32" does. The product never uses fewer."""
    if input_precision is not None:
        options["input_precision"] = "tf32" if input_precision == "hf32" else input_precision
    return tl.dot(*arguments, **options, _semantic=_semantic)


def _widening(function: Callable[..., tl.tensor]) -> Any:
    """Ascend's maths functions take 16-bit floats, which Triton's own refuse."""

    @core.builtin
    def widened(x: Any, _semantic: Any = None) -> tl.tensor:
        if not isinstance(x, tl.tensor) or x.dtype not in (tl.float16, tl.bfloat16):
            return function(x, _semantic=_semantic)
        result = function(_semantic.cast(x, tl.float32), _semantic=_semantic)
        return _semantic.cast(result, x.dtype)

    return widened


def _overriding(module: ModuleType, **names: Any) -> ModuleType:
    stand_in = ModuleType(module.__name__)
    vars(stand_in).update(names, __getattr__=lambda name: getattr(module, name))
    return stand_in


_MATHS = {
    name: _widening(getattr(tl.math, name))
    for name in (
        "ceil",
        "cos",
        "erf",
        "exp",
        "exp2",
        "floor",
        "log",
        "log2",
        "rsqrt",
        "sin",
        "sqrt",
    )
}

MODULE_MAP: dict[str, ModuleType] = {
    "triton.language": _overriding(tl, load=_load, dot=_dot, **_MATHS),
    "triton.language.math": _overriding(tl.math, **_MATHS),
    "triton.language.extra.libdevice": libdevice,
    "triton.language.extra.cuda.libdevice": libdevice,
    "triton.language.extra.hip.libdevice": libdevice,
}
