"""When Triton's kernels go to the npu. Triton refuses to choose between two active drivers."""

import os
import sys

NAME = "npu"  # of the entry point


def _named_backend() -> str | None:
    return os.environ.get("TRITON_DEFAULT_BACKEND") or None


def is_preferred() -> bool:
    """Whether the user names this backend, or names none and has no GPU that Triton drives."""
    if named := _named_backend():
        return named == NAME
    from triton.backends import backends

    return not any(name != NAME and other.driver.is_active() for name, other in backends.items())


def is_active() -> bool:
    """Unless it is named, the backend waits for the program to import the device."""
    is_wanted = _named_backend() is not None or sys.modules.get("torch_cairn") is not None
    return is_wanted and is_preferred()
