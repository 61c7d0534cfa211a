"""The modules that stand in for Triton's own while a kernel is compiled for the npu."""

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


_language = ModuleType(tl.__name__)
vars(_language).update(load=_load, dot=_dot, __getattr__=lambda name: getattr(tl, name))

MODULE_MAP: dict[str, ModuleType] = {
    "triton.language": _language,
    "triton.language.extra.libdevice": libdevice,
    "triton.language.extra.cuda.libdevice": libdevice,
    "triton.language.extra.hip.libdevice": libdevice,
}
