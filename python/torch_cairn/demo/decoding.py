"""Loading a real model, and greedy decoding with it."""

import logging
import sys
from pathlib import Path
from typing import Any

import torch

import torch_cairn


def _transformers() -> Any:
    # transformers changes its attention, on the CPU too, wherever it can import torch_npu.
    sys.modules.setdefault("torch_npu", None)  # type: ignore[arg-type]
    # transformers imports torchao if it is there, which PyTorch then warns about.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    import transformers

    return transformers


def _locate(name: str) -> tuple[str, dict[str, str]]:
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
    place, file = _locate(name)
    return _transformers().AutoTokenizer.from_pretrained(place, **file)


def load_model(
    name: str,
    device: str | None = None,
    dtype: torch.dtype | str = "auto",
    quantize: str | None = None,
) -> Any:
    place, file = _locate(name)
    load = _transformers().AutoModelForCausalLM.from_pretrained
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


def weight_bytes(model: torch.nn.Module) -> int:
    """A quantised weight has the shape and dtype of its values, and its bytes in `packed`."""
    return sum(getattr(weight, "packed", weight).nbytes for weight in model.parameters())


def greedy(model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> list[int]:
    prompt = prompt.to(model.device)
    out = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=tokens,
        eos_token_id=None,
        pad_token_id=0,
        **options,
    )
    result: list[int] = out[0].tolist()
    return result


def encode(tokenizer: Any, text: str) -> torch.Tensor:
    prompt: torch.Tensor = tokenizer(text, return_tensors="pt").input_ids
    if prompt.numel() == 0:
        raise ValueError("the prompt is empty")
    return prompt
