"""Registers Cairn's quantiser once transformers is imported, so that its checkpoints open."""

import importlib
import sys

from torch_cairn._import_hooks import after_import

_REGISTRY = "transformers.quantizers.auto"


def _register() -> None:
    has_quantizers = hasattr(sys.modules.get(_REGISTRY), "get_hf_quantizer")
    if has_quantizers and not sys.modules["transformers"].__version__.startswith("4."):
        importlib.import_module("torch_cairn._quantization.huggingface.quantizer")


def register() -> None:
    after_import(_REGISTRY, _register)
