"""Loads what a command's argument names: a model on the hub, a folder or a GGUF file."""

import logging
import sys
from pathlib import Path
from typing import Any

import torch

import torch_cairn


def import_transformers() -> Any:
    # transformers takes the paths for Ascend cards wherever it can import torch_npu.
    sys.modules.setdefault("torch_npu", None)  # type: ignore[arg-type]
    # transformers imports torchao if it is there, which PyTorch then warns about.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    import transformers

    return transformers


def locate(name: str) -> tuple[str, dict[str, str]]:
    """`from_pretrained`'s arguments for a hub name, a folder or a GGUF file."""
    path = Path(name).expanduser()
    if path.suffix.lower() == ".gguf":
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        return str(path.parent.absolute()), {"gguf_file": path.name}
    if not name.startswith(("~", "/", ".")):
        return name, {}
    if not path.is_dir():
        raise ValueError(f"there is no folder {path}")
    return str(path), {}


def load_tokenizer(name: str) -> Any:
    place, file = locate(name)
    return import_transformers().AutoTokenizer.from_pretrained(place, **file)


def load_config(name: str) -> Any:
    place, file = locate(name)
    return import_transformers().AutoConfig.from_pretrained(place, **file)


def load_model(
    name: str,
    device: str | None = None,
    dtype: torch.dtype | str = "auto",
    quantize: str | None = None,
    class_name: str = "AutoModelForCausalLM",
) -> Any:
    place, file = locate(name)
    load = getattr(import_transformers(), class_name).from_pretrained
    if not quantize:
        return load(place, dtype=dtype, device_map=device, **file)
    config = torch_cairn.QuantizationConfig(quantize)
    if not file:
        return load(place, dtype=dtype, device_map=device, quantization_config=config)
    # transformers takes no quantization_config beside a GGUF file.
    model = load(place, dtype=dtype, device_map=device, **file)
    if any(hasattr(weight, "packed") for weight in model.parameters()):
        raise ValueError(f"{name} is already quantised, and needs no --quantize")
    return torch_cairn.quantize(model, quantize)
