"""Cairn's backend for Triton, which finds `compiler` and `driver` through an entry point.

Every `import triton` imports those two, whatever the program and whichever release of Triton. So at
import they need nothing but Triton's two base classes, and never PyTorch or `torch_cairn`.
"""

import sys
from importlib import metadata

# The translator reads the printed form of Triton's IR, which changes between releases.
TRITON_RELEASE = "3.8"


def triton_version() -> str | None:
    """The version of the Triton that is imported, or else of the one that would be."""
    if "triton" in sys.modules:
        return getattr(sys.modules["triton"], "__version__", None)
    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:
        return None


def is_supported() -> bool:
    return (triton_version() or "").startswith(f"{TRITON_RELEASE}.")
