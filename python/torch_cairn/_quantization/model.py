"""Quantises a whole model."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn
from tqdm.auto import tqdm

from torch_cairn import npu
from torch_cairn._quantization import layers, state
from torch_cairn._quantization.formats import packed_shape, scheme_named
from torch_cairn._quantization.packing import check_finite, pack
from torch_cairn._quantization.weight import KERNEL_DTYPES, QuantizedWeight

Model = TypeVar("Model", bound=nn.Module)


def _needs_packing(target: layers.Target, format: str) -> bool:
    """Raises if the weight cannot be quantised."""
    weight, name = target.get(), target.names[0]
    if isinstance(weight, QuantizedWeight):
        if weight.format not in scheme_named(format):
            raise ValueError(
                f"{name} is already quantised, to {weight.format.bits} bits in another format than "
                f"{format!r}; name it in `skip`, or start from the float model"
            )
        return False
    if type(weight) is not nn.Parameter or weight.dtype not in (*KERNEL_DTYPES, torch.float64):
        problem = f"is a {type(weight).__name__} of {weight.dtype}, not a plain float parameter"
    elif weight.device.type not in ("cpu", "npu", "meta"):
        problem = f"is on {weight.device}, not on the CPU or on npu"
    elif weight.is_meta and hasattr(target.holders[0][0], "_hf_hook"):
        problem = "is offloaded by accelerate"
    else:
        try:
            packed_shape(target.format, 1, weight.shape[-2 if target.transposed else -1])
        except ValueError as error:
            problem = f"is too wide ({error})"
        else:
            check_finite(name, weight)
            return True
    raise ValueError(f"cannot quantise {name}, which {problem}; change that, or name it in `skip`")


def adopt(model: nn.Module, format: str | None = None, skip: Iterable[str] = ()) -> None:
    """Makes a model whose quantised weights are in place ready to save, load and fine-tune."""
    state.add_hooks(model)
    if layers.is_instance(model, "PreTrainedModel"):
        from torch_cairn._quantization.huggingface import quantizer

        quantizer.take_over(model, format, skip)
    else:
        for child in model.children():
            if any(layers.is_instance(own, "PreTrainedModel") for own in child.modules()):
                adopt(child, format)


def quantize(model: Model, format: str, *, skip: str | Iterable[str] | None = None) -> Model:
    """Quantise a model's linear layers, embeddings and experts in place, and return the model.

    `format` is "int4" or "int8". `skip` names layers that stay float: by their full names, by any
    run of their dotted parts such as "q_proj" or "layers.0", or with wildcards. Bad input raises an
    error before anything is changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize takes a torch.nn.Module, not a {type(model).__name__}")
    skip = layers.skip_list(skip)
    targets = [own for own in layers.plan(model, format, skip) if _needs_packing(own, format)]
    if not targets:
        return model
    uses_npu = any(own.get().device.type == "npu" for own in targets)
    total = sum(own.get().numel() for own in targets)
    bar = tqdm(desc=f"Quantising to {format}", total=total, unit=" weights", unit_scale=True)
    try:
        with bar, torch.inference_mode(False):  # or the weights could not take part in training
            for target in targets:
                target.set(pack(target.get(), target.format, target.transposed).as_parameter())
                bar.update(target.get().numel())
    finally:  # an interrupted call leaves a model that works, and another call finishes it
        adopt(model, format, skip)
    if uses_npu:
        npu.empty_cache()
    return model
