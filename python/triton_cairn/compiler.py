"""Takes a kernel from Triton's front end to the text of its IR, which Cairn translates into C."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from triton.backends.compiler import BaseBackend, GPUTarget

from triton_cairn.options import Options

# Huawei's backend is "npu" too, so the architecture tells the two apart.
TARGET = GPUTarget("npu", "cairn", 32)

Metadata = dict[str, Any]


@functools.cache
def _fingerprint() -> str:
    """Of all that shapes the IR and the C: this package's source, and the translator's build."""
    from torch_cairn import _C

    digest = hashlib.sha256(_C.version.encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for library in sorted(Path(_C.__file__).parent.glob("libcairn*")):
        status = library.stat()
        digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()


def _simplify(module: Any, metadata: Metadata) -> Any:
    from triton._C.libtriton import ir, passes

    manager = ir.pass_manager(module.context)
    manager.enable_debug()
    passes.common.add_inliner(manager)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.ttir.add_combine(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "make_ttir")
    return module


def _print(module: Any, metadata: Metadata) -> bytes:
    """The "binary" is the IR, so that machine code comes only from Cairn's own, checked cache."""
    metadata["name"] = module.get_entry_func_name()
    metadata["shared"] = 1  # there is no shared memory, but programs divide by this
    ttir = metadata["ttir"] = str(module)  # Triton makes a launcher from the metadata alone
    return ttir.encode()


def _translate(ttir: bytes, metadata: Metadata) -> str:
    from torch_cairn import _C

    kernel = _C.TritonKernel(ttir.decode())
    if metadata["build_ahead"]:
        _C.build_triton_kernels([kernel])
    return kernel.source


def _refuse_conversion(*arguments: Any, **options: Any) -> None:
    raise NotImplementedError("float8e4b15 is not supported on npu")


class NpuBackend(BaseBackend):
    binary_ext = "npubin"

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return (target.backend, target.arch) == (TARGET.backend, TARGET.arch)

    def hash(self) -> str:
        return _fingerprint()

    def parse_options(self, options: Mapping[str, Any]) -> Options:
        return Options(options)

    @staticmethod
    def parse_attr(description: str) -> list[Any]:
        """The C assumes no alignment, so aligned and unaligned arguments share one kernel."""
        return []

    def load_dialects(self, context: Any) -> None:
        """The translator reads only dialects that Triton loads itself."""

    def get_codegen_implementation(self, options: Options) -> dict[str, Callable[..., Any]]:
        return {
            "min_dot_size": lambda left, right: (1, 1, 1),
            "convert_custom_types": _refuse_conversion,
        }

    def get_module_map(self) -> dict[str, ModuleType]:
        from triton_cairn.language import MODULE_MAP

        return MODULE_MAP

    def add_stages(self, stages: dict[str, Any], options: Options, language: Any) -> None:
        if language.name != "TRITON":
            raise NotImplementedError(
                f"{language.name.title()} kernels are written for a GPU's layouts, and do not run "
                "on npu; use @triton.jit"
            )
        stages.update({"ttir": _simplify, self.binary_ext: _print, "c": _translate})

    def pack_metadata(self, metadata: Any) -> tuple[()]:
        return ()


# If another release's base class had more abstract methods, `import triton` would fail.
NpuBackend.__abstractmethods__ = frozenset()
