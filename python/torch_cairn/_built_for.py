"""The extension module works with one PyTorch release, whose number is in a file beside it."""

import importlib.util
from pathlib import Path

import torch


def check() -> None:
    spec = importlib.util.find_spec("torch_cairn._C")
    if spec is None or spec.origin is None:
        raise ImportError("torch_cairn has not been built: install it with pip, or run make setup")
    built_for = Path(spec.origin).with_name("torch-version").read_text()
    if built_for.partition("+")[0] != torch.__version__.partition("+")[0]:
        raise ImportError(
            f"torch_cairn was built for PyTorch {built_for}, not {torch.__version__}. To build it "
            "for this one, install it again with pip's --no-build-isolation"
        )
