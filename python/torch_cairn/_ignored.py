"""Tells the user, once, of each of a card's settings that has no effect on Cairn."""

import contextlib
import os
import sys
import warnings

_PREFIXES = (
    *("PYTORCH_NPU_", "TORCH_NPU_", "TORCHINDUCTOR_NPU_", "INDUCTOR_ASCEND_", "ASCEND_"),
    *("HCCL_", "TORCH_HCCL_", "ACL_OP_", "ACLNN_", "ATB_"),
    *("INF_NAN_MODE_", "NPU_ASD_", "OOM_SNAPSHOT_"),
)
_NAMES = {
    "COMBINED_ENABLE",
    "CPU_AFFINITY_CONF",
    "MULTI_STREAM_MEMORY_REUSE",
    "P2P_HCCL_BUFFSIZE",
    "PROF_CONFIG_PATH",
    "PYTORCH_NO_NPU_MEMORY_CACHING",
    "RANK_TABLE_FILE",
    "STREAMS_PER_DEVICE",
}
_HONOURED = {
    "ASCEND_LAUNCH_BLOCKING",
    "ASCEND_RT_VISIBLE_DEVICES",
    "INDUCTOR_ASCEND_CHECK_ACCURACY",
    "INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL",
    "TORCHINDUCTOR_NPU_BACKEND",
    "TORCH_NPU_DEVICE_CAPABILITY",
    "TORCH_NPU_DISABLED_WARNING",
    "TORCH_NPU_SANITIZER",
}
# CANN's and ATB's installers set these, which say where files are and ask for nothing.
_LOCATIONS = ("_HOME", "_HOME_PATH", "_OPP_PATH", "_AICPU_PATH")

_said: set[str] = set()


def variable(name: str) -> str:
    """Its value without outer spaces and quotes, as the runtime reads its own."""
    return os.environ.get(name, "").strip().strip("'\"").strip()


def say_once(setting: str, reason: str) -> None:
    """A warning that never raises: where warnings are errors, it is printed instead."""
    is_muted = variable("TORCH_NPU_DISABLED_WARNING").lower() in ("1", "true", "on", "yes")
    if setting in _said or is_muted:
        return
    _said.add(setting)
    message = f"Cairn ignores {setting}: {reason}"
    try:
        warnings.warn(message, stacklevel=3)
    except UserWarning:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be gone
            sys.stderr.write(f"{message}\n")


def check_environment() -> None:
    for name in sorted(os.environ):
        is_a_cards = name in _NAMES or (
            name.startswith(_PREFIXES) and not name.endswith(_LOCATIONS)
        )
        if is_a_cards and name not in _HONOURED and variable(name):
            say_once(name, "only a card's software reads that variable")
