"""The other places where Lightning does something only for CUDA."""

from types import ModuleType
from typing import Any

import torch

from torch_cairn import npu
from torch_cairn._extensions.wrapping import Function, wrap
from torch_cairn.npu._device import DeviceLike, index_of


def _ddp_device_ids(stock: Function, strategy: Any) -> Any:
    """With any ids Lightning makes a CUDA stream. DDP then takes the parameters' device."""
    return None if strategy.root_device.type == "npu" else stock(strategy)


def extend_ddp(module: ModuleType) -> None:
    def register_hooks(stock: Function, strategy: Any) -> None:
        stock(strategy)
        if strategy.root_device.type == "npu":
            hook = strategy._ddp_comm_state, strategy._ddp_comm_hook, strategy._ddp_comm_wrapper
            module._register_ddp_comm_hook(strategy.model, *hook)

    wrap(module.DDPStrategy, "determine_ddp_device_ids", _ddp_device_ids)  # Trainer's
    wrap(module.DDPStrategy, "_determine_ddp_device_ids", _ddp_device_ids)  # Fabric's
    wrap(module.DDPStrategy, "_register_ddp_hooks", register_hooks)


def _to_npu(self: torch.nn.Module, device: DeviceLike = None) -> torch.nn.Module:
    return self.to(torch.device("npu", index_of(device)))


def extend_modules(module: ModuleType) -> None:
    """A module's `device` follows `to`, but not `torch.nn.Module.npu`."""
    module._DeviceDtypeModuleMixin.npu = _to_npu


def _is_out_of_memory(stock: Function, exception: BaseException) -> bool:
    return isinstance(exception, torch.OutOfMemoryError) or bool(stock(exception))


def extend_out_of_memory(module: ModuleType) -> None:
    """The search for a batch size looks for "CUDA" in the message."""
    wrap(module, "is_cuda_out_of_memory", _is_out_of_memory)


def _collect_states(stock: Function, include_cuda: bool = True) -> dict[str, Any]:
    states: dict[str, Any] = stock(include_cuda)
    if include_cuda and npu.is_initialized():
        states["torch.npu"] = npu.get_rng_state_all()
    return states


def _set_states(stock: Function, states: dict[str, Any]) -> None:
    stock(states)
    npu.set_rng_state_all(states.get("torch.npu", ()))


def extend_isolate_rng(module: ModuleType) -> None:
    """It keeps the sanity check from changing what training draws."""
    wrap(module, "_collect_rng_states", _collect_states)
    wrap(module, "_set_rng_states", _set_states)
