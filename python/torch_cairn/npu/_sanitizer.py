"""The stream sanitizer, which `TORCH_NPU_SANITIZER=1` turns on too."""

from torch_cairn import _C


def enable_npu_sanitizer() -> None:
    """From now on, raise at a use of memory that a card could run beside a conflicting one."""
    _C.switch_sanitizer(True)
