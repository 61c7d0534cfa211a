"""The npu device, as Triton's runtime sees it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase

import triton_cairn
from triton_cairn import ascend_names, selection
from triton_cairn.compiler import TARGET

if TYPE_CHECKING:
    import torch

    from torch_cairn import _C

# A CPU has none of these limits. Programs size their grids and blocks by them, so they are a GPU's.
_REGISTERS_PER_CORE = 65536
_REGISTERS_PER_THREAD = 32
_SHARED_MEMORY = 228 * 1024
# What `do_bench` overwrites between runs for each thread. It clears a core's own caches; clearing
# the shared one would take far longer than most kernels do.
_FLUSHED_BYTES = 2 * 1024 * 1024

_C_TYPES = {"i1": "bool", "u1": "bool", "fp64": "double"}


class _Utils:
    def get_device_properties(self, device: Any = None) -> dict[str, int]:
        from torch_cairn import npu

        threads = npu.get_device_properties(device).multi_processor_count
        return {
            "multiprocessor_count": threads,
            "num_aicore": threads,
            "num_vectorcore": threads,
            "max_num_regs": _REGISTERS_PER_CORE,
            "max_shared_mem": _SHARED_MEMORY,
            "warpSize": TARGET.warp_size,
        }

    def get_aicore_num(self) -> int:
        return self.get_device_properties()["num_aicore"]

    def get_aivector_core_num(self) -> int:
        return self.get_device_properties()["num_vectorcore"]

    def load_binary(
        self, name: str, ttir: bytes, shared: int, device: int
    ) -> tuple[_C.TritonKernel, _C.TritonKernel, int, int, int]:
        """Gives the module, the function, its registers, its spills and its most threads."""
        from torch_cairn import _C

        kernel = _C.TritonKernel(ttir.decode())
        return kernel, kernel, _REGISTERS_PER_THREAD, 0, sys.maxsize

    def unload_module(self, module: _C.TritonKernel) -> None:
        """Code is never unloaded, since a queued launch or a graph may still need it."""


class NpuDriver(DriverBase):
    def __init__(self) -> None:
        if not triton_cairn.is_supported():
            release = triton_cairn.TRITON_RELEASE
            raise RuntimeError(
                f"Cairn runs the kernels of Triton {release}, not {triton_cairn.triton_version()}; "
                f"install triton~={release}.0"
            )
        from torch_cairn import _C, npu
        from triton_cairn.launcher import make_launcher

        self.utils = _Utils()
        self.launcher_cls = make_launcher
        # Each launch calls the first two, so no Python stands between Triton and the adapter.
        self.get_current_device = _C.current_device
        self.get_current_stream = _C.current_stream_id
        self.set_current_device = npu.set_device

    @classmethod
    def is_active(cls) -> bool:
        return selection.is_active()

    def get_current_target(self) -> GPUTarget:
        return TARGET

    def get_active_torch_device(self) -> torch.device:
        import torch

        return torch.device("npu", self.get_current_device())

    def get_device_interface(self) -> ModuleType:
        from torch_cairn import npu

        return npu

    def map_python_to_cpp_type(self, kind: str) -> str:
        if kind.startswith("*"):
            return "void*"
        if kind in _C_TYPES:
            return _C_TYPES[kind]
        return {"i": f"int{kind[1:]}_t", "u": f"uint{kind[1:]}_t"}.get(kind[0], "float")

    def get_benchmarker(self) -> Callable[..., Any]:
        from triton.testing import do_bench

        benchmarker: Callable[..., Any] = do_bench
        return benchmarker

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        import torch

        size = _FLUSHED_BYTES * self.utils.get_device_properties()["multiprocessor_count"]
        return torch.empty(size // 4, dtype=torch.int32, device="npu")

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()


# If another release's base class had more abstract methods, `import triton` would fail.
NpuDriver.__abstractmethods__ = frozenset()

if triton_cairn.is_supported():
    ascend_names.register()
