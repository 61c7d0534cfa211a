"""Makes `state_dict()` give plain tensors in the stored layout, and `load_state_dict` take them."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_cairn._quantization.packing import check_finite, pack
from torch_cairn._quantization.records import SUFFIX, Record, about, crc_of, keeps_to_a_budget
from torch_cairn._quantization.weight import QuantizedWeight
from torch_cairn.npu import placement


def _after_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, _weight in module.named_parameters(remove_duplicate=False):
        value = state.get(key := prefix + name)
        # With `keep_vars` the caller wants the parameters themselves.
        if isinstance(value, QuantizedWeight) and not isinstance(value, nn.Parameter):
            state[key], state[key + SUFFIX] = value.packed.detach(), Record.of(value).as_tensor()


def _verified(record: Record, value: QuantizedWeight, own: Tensor, assigns: bool) -> Tensor:
    packed, has_budget = value.packed, keeps_to_a_budget(own.device)
    may_lie_in_a_file = (
        has_budget
        and packed.device.type == "npu"
        and placement.tier_of(packed) == placement.Tier.NVME_MMAP
    )
    if may_lie_in_a_file and not assigns:
        # A copy leaves bytes in their file only until they have been read.
        value = value.but(packed=packed.clone())
    if not packed.is_meta:
        record.verify(crc_of(packed, through_npu=has_budget and packed.is_cpu))
    return value


def _decode(value: Tensor, stored: Tensor | None, own: Tensor, assigns: bool) -> Tensor:
    if stored is not None:
        record = Record.parse(stored)
        value = _verified(record, record.wrap(value.detach().contiguous(), own.dtype), own, assigns)
    elif value.dtype == torch.uint8 and own.is_floating_point() and value.dim() > 1:
        raise ValueError(f"it is packed, but the key that ends in {SUFFIX} is missing")
    if not nn.parameter.is_lazy(own) and value.shape != own.shape and own.dim() > 0:
        raise ValueError(f"its shape is {list(value.shape)}, and the model's is {list(own.shape)}")
    return value


def _before_load(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """Checks every parameter under the module before any is changed. `state` is PyTorch's copy."""
    weights = {prefix + name: own for name, own in module.named_parameters(remove_duplicate=False)}
    assigns = metadata.get("assign_to_params_buffers", False)
    given = {id(own) for key, own in weights.items() if key in state}  # tied ones may come once
    for key, own in weights.items():
        stored = state.pop(key + SUFFIX, None) if key + SUFFIX not in weights else None
        if stored is not None and id(own) not in given:
            raise ValueError(f"cannot load {key}: it has a format record, but not its bytes")
        if not isinstance(value := state.get(key), Tensor):
            continue
        with about(key):
            value = _decode(value, stored, own, assigns)
        if isinstance(own, QuantizedWeight) and not isinstance(value, QuantizedWeight):
            if own.format.subgroup == 16:
                raise ValueError(
                    f"cannot load {key}: it is float, and the model's is in GGUF's Q6_K, "
                    "which Cairn only reads; load it into a float model"
                )
            check_finite(key, value)
            value = pack(value, own.format, own.transposed)
        state[key] = value
    for key, own in weights.items():
        if isinstance(value := state.get(key), QuantizedWeight):
            _prepare(own, value, state, key, assigns)


def _prepare(
    own: Tensor, value: QuantizedWeight, state: dict[str, Any], key: str, assigns: bool
) -> None:
    """Makes the parameter and the value fit each other, for PyTorch's own copy or assignment."""
    if not isinstance(own, QuantizedWeight):
        state[key] = value.dequantize()
    elif not assigns and (own.format, own.transposed) != (value.format, value.transposed):
        own.data = value.but(packed=value.packed.to(own.device, copy=True), dtype=own.dtype)


def add_hooks(model: nn.Module) -> None:
    """The model's own hook makes a load all or nothing, and a layer's serves any other owner."""
    for module in model.modules():
        holds = any(isinstance(own, QuantizedWeight) for own in module.parameters(recurse=False))
        if (
            holds or module is model
        ) and _after_state_dict not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(_after_state_dict)
            module.register_load_state_dict_pre_hook(_before_load)
