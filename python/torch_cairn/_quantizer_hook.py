"""Registers Cairn's quantiser once transformers is imported, so that its checkpoints open."""

import importlib
import sys

from torch_cairn._import_hooks import after_import

_REGISTRY = "transformers.quantizers.auto"


def _register() -> None:
    is_ready = hasattr(sys.modules.get(_REGISTRY), "get_hf_quantizer")  # its last definition
    if is_ready and not sys.modules["transformers"].__version__.startswith("4."):
        importlib.import_module("torch_cairn._quantization.huggingface.quantizer")


def register() -> None:
    after_import(_REGISTRY, _register)
    # The registry may be what is importing PyTorch now, and then it is not ready.
    after_import("transformers.modeling_utils", _register)
