"""Extends transformers' GGUF loader and torchao, each once it has been imported."""

import importlib
import sys
from functools import partial

from torch_cairn._import_hooks import after_import

_PACKAGE = "torch_cairn._quantization"
_TORCHAO = "torchao.quantization.quantize_.workflows"
_READERS = {
    "transformers.integrations.gguf.reader": "read_gguf_metadata",
    "transformers.modeling_gguf_pytorch_utils": "load_gguf_checkpoint",
}


def _extend_gguf_loader() -> None:
    stock = getattr(sys.modules.get("transformers.quantizers.auto"), "GgufHfQuantizer", None)
    if hasattr(stock, "read_header"):  # earlier releases load GGUF files another way
        importlib.import_module(f"{_PACKAGE}.gguf.loading").register()


def _explain_errors(module: str, function: str) -> None:
    importlib.import_module(f"{_PACKAGE}.gguf.errors").explain(module, function)


def _extend_torchao() -> None:
    tensors = sys.modules[_TORCHAO]
    fields = getattr(getattr(tensors, "Int8Tensor", None), "optional_tensor_data_names", ())
    # Earlier releases lay their tensors out another way, and are left to themselves.
    if {"zero_point", "act_quant_zero_point", "act_pre_scale"} <= set(fields):
        importlib.import_module(f"{_PACKAGE}.foreign.torchao").register()


def register() -> None:
    after_import("transformers.modeling_utils", _extend_gguf_loader)
    for module, function in _READERS.items():
        after_import(module, partial(_explain_errors, module, function))
    after_import(_TORCHAO, _extend_torchao)
