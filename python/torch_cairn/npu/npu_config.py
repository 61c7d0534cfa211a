"""A card's options. Those that would trade accuracy for speed, or tune its hardware, do nothing."""

import enum
from typing import Any

import torch

from torch_cairn._ignored import say_once
from torch_cairn.npu._device import DeviceLike, get_device_properties

_FULL_PRECISION = "its kernels always sum in float32 or wider"
_NO_FORMATS = "it has no private formats"
_CORES = "CAIRN_NUM_THREADS sets how many cores it uses"

_CHOICES = {
    "ACL_PRECISION_MODE": (
        "allow_fp32_to_fp16",
        "must_keep_origin_dtype",
        "allow_fp32_to_bf16",
        "allow_mix_precision",
        "force_fp16",
        "force_fp32",
    ),
    "ACL_OP_SELECT_IMPL_MODE": ("high_performance", "high_precision"),
    "ACL_OP_DEBUG_LEVEL": tuple("01234"),
    "ACL_OP_COMPILER_CACHE_MODE": ("disable", "enable", "force"),
    "ACL_AICORE_NUM": tuple(map(str, range(1, 33))),
}
_SYNC_DEBUG_MODES = ("default", "warn", "error")

_kept: dict[str, Any] = {"format_nd": True, "compatible": False, "sync_debug_mode": 0}


class CubeMathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = 4


class _Permissions:
    """Switches that let a card take a short cut. They keep their values, and Cairn takes none."""

    def __init__(self, name: str, reason: str, **defaults: object) -> None:
        vars(self).update(defaults, _name=name, _reason=reason)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in vars(self):
            raise AttributeError(f"torch.npu.{vars(self)['_name']} has no setting {name!r}")
        if value:
            say_once(f"torch.npu.{vars(self)['_name']}.{name}", vars(self)["_reason"])
        vars(self)[name] = value


config = _Permissions("config", _NO_FORMATS, allow_internal_format=False)
conv = _Permissions("conv", _FULL_PRECISION, allow_hf32=True, allow_tf32=False)
matmul = _Permissions(
    "matmul",
    _FULL_PRECISION,
    allow_hf32=False,
    allow_tf32=False,
    allow_bf16_reduced_precision_reduction=False,
    allow_fp16_reduced_precision_reduction=False,
    allow_fp16_accumulation=False,
    cube_math_type=None,
)


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"npu option must be a dict, not {option!r}")
    for name, value in option.items():
        if name in _CHOICES and str(value) not in _CHOICES[name]:
            raise ValueError(f"value of {name} should be in {_CHOICES[name]}, but got {value!r}")
    for name, value in option.items():
        if name == "MM_BMM_ND_ENABLE":
            set_mm_bmm_format_nd(value != "disable")
        else:
            say_once(f"the option {name}", "it is for CANN, which is not here")


def set_compile_mode(jit_compile: bool = False) -> None:
    if jit_compile:
        say_once("jit_compile=True", "it has no jit_compile mode; eager ops run prebuilt kernels")


def is_jit_compile_false() -> bool:
    return True


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    if not is_nd:
        say_once("set_mm_bmm_format_nd(False)", _NO_FORMATS)
    _kept["format_nd"] = bool(is_nd)


def get_mm_bmm_format_nd() -> bool:
    return bool(_kept["format_nd"])


def use_compatible_impl(is_enable: bool) -> None:
    """Asks for PyTorch's own meaning of each op, which is the only one that Cairn has."""
    _kept["compatible"] = bool(is_enable)


def are_compatible_impl_enabled() -> bool:
    return bool(_kept["compatible"])


def set_sync_debug_mode(debug_mode: int | str) -> None:
    mode = _SYNC_DEBUG_MODES.index(debug_mode) if debug_mode in _SYNC_DEBUG_MODES else debug_mode
    if mode not in (0, 1, 2):
        raise RuntimeError(f"invalid value of debug_mode, expected one of {_SYNC_DEBUG_MODES}")
    if mode:
        say_once("set_sync_debug_mode", "its timeline shows each wait")
    _kept["sync_debug_mode"] = mode


def get_sync_debug_mode() -> int:
    return int(_kept["sync_debug_mode"])


def set_op_timeout_ms(timeout: int) -> None:
    say_once("set_op_timeout_ms", "it gives an op all the time that it needs")


def get_device_limit(device: DeviceLike) -> dict[str, int]:
    properties = get_device_properties(device)
    return {name: getattr(properties, name) for name in ("cube_core_num", "vector_core_num")}


def set_device_limit(device: DeviceLike, cube_num: int = -1, vector_num: int = -1) -> None:
    get_device_limit(device)
    say_once("set_device_limit", _CORES)


def get_stream_limit(stream: torch.Stream) -> dict[str, int]:
    return get_device_limit(stream.device)


def set_stream_limit(stream: torch.Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    get_stream_limit(stream)
    say_once("set_stream_limit", _CORES)


def reset_stream_limit(stream: torch.Stream) -> None:
    get_stream_limit(stream)
