"""What PyTorch stops doing for CPU tensors once it has an accelerator.

A library may have imported torch_npu in a program that never asked for the device.
"""

import functools
from typing import Any


def _keep_cpu_collectives(module: Any) -> None:
    """With no backend named, a group would take only the accelerator's tensors."""
    stock = module.BackendConfig.__init__

    @functools.wraps(stock)
    def configure(self: Any, backend: Any) -> None:
        stock(self, backend)
        if backend == module.Backend.UNDEFINED and "npu" in self.device_backend_map:
            self.device_backend_map.setdefault("cpu", module.Backend.GLOO)

    module.BackendConfig.__init__ = configure


def _leave_data_parallel_whole(module: Any) -> None:
    """It can scatter only to GPUs. With no accelerator, it calls its module as it is."""
    stock = module._get_available_device_type
    module._get_available_device_type = lambda: None if stock() == "npu" else stock()


FIXES = (
    ("torch.distributed.distributed_c10d", "BackendConfig", _keep_cpu_collectives),
    ("torch.nn.parallel.data_parallel", "_get_available_device_type", _leave_data_parallel_whole),
)
