"""Inductor's Triton kernels, with blocks that suit a CPU. Nothing is autotuned."""

from typing import Any

from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.common import BackendFeature, TensorArg
from torch._inductor.codegen.triton import FixedTritonConfig, TritonKernel, TritonScheduling
from torch._inductor.codegen.triton_utils import signature_of
from torch._inductor.ir import NonOwningLayout
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.utils import IndentedBuffer, Placeholder, get_fused_kernel_name
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

_POINTWISE_BLOCK = 4096  # enough to pay for an instance, and few enough for threads to share
_REDUCTION_BLOCK = 2048  # a few blocks of floats fit in L1
_LONGEST_PERSISTENT_ROW = 4096  # is read once, and kept between its reductions
_COLUMNS_BLOCK = 1024  # a page of each row, where vectors run across the results
_SPLIT_SIZE = 1 << 15  # elements that are worth a thread
_SPLIT_INSTANCES = 64  # keep a large CPU busy; with as many, a reduction is not split
_FEWEST_SPLIT_ROWS = 64  # so that partial sums are a small part of the traffic

_IMPORTS = """\
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math
from torch_cairn._compile.triton_codegen.kernels import fixed_config
"""


class Choices(InductorChoices):
    def reduction_split_factor(
        self, device: Any, reduction_numel_hint: int, numel_hint: int, inner_reduction: bool
    ) -> int:
        width = 1 if inner_reduction else min(numel_hint, _COLUMNS_BLOCK)
        instances = -(-numel_hint // width)
        rows = max(_SPLIT_SIZE // width, _FEWEST_SPLIT_ROWS)
        most = min(_SPLIT_INSTANCES // instances, reduction_numel_hint // rows)
        return 1 << max(most.bit_length() - 1, 0)


def _runs_along_rows(features: Any) -> bool:
    """Whether more accesses are contiguous along the reduced axes than across them."""
    balance = 0
    for node in features.reduction_nodes():
        body = node._body
        kept, reduced = list(body.iter_vars), list(body.reduce_vars)
        for index in body.indexing_exprs.values():
            if index.free_symbols.isdisjoint(reduced):
                continue
            strides = V.graph.sizevars.stride_hints(index, kept + reduced)
            balance += (1 in strides[len(kept) :]) - (1 in strides[: len(kept)])
    return balance >= 0


def _block_for(numel: Any, most: int) -> int:
    """A size that may change gets room to grow."""
    hint = next_power_of_2(int(V.graph.sizevars.optimization_hint(numel)))
    return max(1, min(most, hint if numel.is_number else max(hint, 64)))


def _blocks(features: Any) -> tuple[dict[str, int], bool]:
    """Also says whether one block holds a whole row."""
    results, row = features.numel, features.reduction_numel
    if not features.is_reduction():
        return {"XBLOCK": _block_for(results, _POINTWISE_BLOCK)}, False
    if not _runs_along_rows(features):
        across = _block_for(results, _COLUMNS_BLOCK)
        return {"XBLOCK": across, "R0_BLOCK": _block_for(row, _COLUMNS_BLOCK // across)}, False
    is_persistent = bool(row.is_number and row <= _LONGEST_PERSISTENT_ROW)
    along = _block_for(row, _LONGEST_PERSISTENT_ROW if is_persistent else _REDUCTION_BLOCK)
    across = _block_for(results, _REDUCTION_BLOCK // along)
    return {"XBLOCK": across, "R0_BLOCK": along}, is_persistent


class Kernel(TritonKernel):
    """Stock kernels ask for a GPU's driver, and hash all of Triton for the autotuner's cache."""

    def want_no_x_dim(self) -> bool:
        return False

    def _written_only(self) -> list[str]:
        """All outputs, except the parts of a concatenation, whose spans hold each other's."""
        return [
            inner
            for outer, inner in self.args.output_buffers.items()
            if isinstance(inner, str)
            and not isinstance(V.graph.get_buffer(outer).get_output_spec(), NonOwningLayout)
        ]

    def codegen_kernel(self, name: str | None = None) -> str:
        self.inductor_meta = {}
        self.codegen_body()
        declared, _, arguments, _ = self.args.python_argdefs()
        signature = {
            each.name: signature_of(given, size_dtype=None) if type(given) is TensorArg else "i64"
            for each, given in zip(declared, arguments, strict=True)
        }
        index_type = self.index_dtype.replace("tl.int", "i")
        signature |= {f"{tree.prefix}numel": index_type for tree in self.active_range_trees()}
        blocks = dict(self.fixed_config.config)  # type: ignore[union-attr]
        if self.persistent_reduction:
            del blocks["R0_BLOCK"]
        code = IndentedBuffer()
        code.splice(_IMPORTS)
        for helper in self.helper_functions:
            code.splice(helper)
        code.writelines(["", f"@fixed_config({signature}, {blocks}, {self._written_only()})"])
        parameters = ", ".join([*signature, *(f"{block}: tl.constexpr" for block in blocks)])
        code.writelines(["@triton.jit", f"def {Placeholder.KERNEL_NAME}({parameters}):"])
        with code.indent():
            self.codegen_static_numels(code)
            code.splice(self.body)
        return code.getvalue()


class Scheduling(TritonScheduling):
    @classmethod
    def get_backend_features(cls, device: Any) -> OrderedSet[BackendFeature]:
        return OrderedSet()

    def create_kernel_choices(  # type: ignore[override]
        self, kernel_features: Any, kernel_args: list[Any], kernel_kwargs: dict[str, Any]
    ) -> list[TritonKernel]:
        blocks, is_persistent = _blocks(kernel_features)
        options = kernel_kwargs | {
            "fixed_config": FixedTritonConfig(blocks),
            "override_persistent_reduction": is_persistent,
            "override_cooperative_reduction": False,
        }
        return [Kernel(*kernel_args, **options)]

    def codegen_comment(self, node_schedule: Any, kernel_name: str | None = None) -> None:
        pass

    def define_kernel(self, src_code: str, node_schedule: Any, kernel: Any) -> str:
        kind = "per" if kernel.persistent_reduction else "red" if kernel.inside_reduction else "poi"
        stem = f"triton_{kind}_{get_fused_kernel_name(node_schedule, 'original_aten')}"
        name: str = V.graph.wrapper_code.name_kernel(stem, src_code)  # type: ignore[attr-defined]
        return name
