"""How Dynamo and Inductor reach `torch.npu`. Importing this module registers it."""

import dataclasses
from typing import Any

import torch
from torch._dynamo import device_interface
from torch.utils._triton import has_triton

import triton_cairn
from torch_cairn import npu

# Inductor splits reductions by this count. With the number of threads, results would depend on it.
_PROCESSORS = 128


class _Interface(device_interface.DeviceInterface):
    device: Any = npu.device
    Event: Any = torch.Event
    Stream: Any = npu.Stream
    stream: Any = staticmethod(npu.stream)
    current_device: Any = staticmethod(npu.current_device)
    set_device: Any = staticmethod(npu.set_device)
    device_count: Any = staticmethod(npu.device_count)
    is_available: Any = staticmethod(npu.is_available)
    current_stream: Any = staticmethod(npu.current_stream)
    set_stream: Any = staticmethod(npu.set_stream)
    synchronize: Any = staticmethod(npu.synchronize)
    is_bf16_supported: Any = staticmethod(npu.is_bf16_supported)

    @classmethod
    def get_device_properties(cls, device: Any = None) -> Any:
        properties = npu.get_device_properties(device)
        return dataclasses.replace(properties, multi_processor_count=_PROCESSORS)

    @staticmethod
    def get_compute_capability(device: Any = None) -> str:
        return ""

    @staticmethod
    def is_triton_capable(device: Any = None) -> bool:
        """Dynamo puts a user's kernels in its graphs only if some device says yes."""
        return triton_cairn.is_supported()


for _name in ("npu", *(f"npu:{index}" for index in range(npu.device_count()))):
    device_interface.register_interface_for_device(_name, _Interface)
has_triton.cache_clear()
