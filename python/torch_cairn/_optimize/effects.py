"""What a call depends on, and what it does, besides its ops on the npu."""

import random
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

from torch_cairn import _C


def is_being_traced() -> bool:
    """Whether something else wants to see each op, which a replay would hide from it."""
    return (
        torch.compiler.is_compiling()
        or _C.is_capturing()
        or torch._C._get_tracing_state() is not None
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or any(not isinstance(mode, DeviceContext) for mode in _function_modes())
    )


def _function_modes() -> list[Any]:
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(i) for i in range(count)]


def modes() -> Hashable:
    """The settings that decide which ops a model's Python launches."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("npu") and torch.get_autocast_dtype("npu"),
        torch.get_default_dtype(),
        torch._C._get_overrideable_sdp_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        *[mode.device for mode in _function_modes()],
    )


def host_random_state() -> object:
    states: list[object] = [
        random.getstate(),
        torch.default_generator.get_state().numpy().tobytes(),
    ]
    if numpy_random := sys.modules.get("numpy.random"):
        _, key, *rest = numpy_random.get_state()
        states += [key.tobytes(), rest]
    return states


def places(tensors: Sequence[Tensor]) -> object:
    """It changes with `resize_`, `unsqueeze_` or `.data =`, none of which is an op."""
    return [(own.device, own.data_ptr(), own.shape, own.stride()) for own in tensors]


def versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if own.is_inference() else own._version for own in tensors]
