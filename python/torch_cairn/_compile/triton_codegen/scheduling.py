"""Inductor's Triton kernels, with blocks that suit a CPU. Nothing is autotuned."""

from typing import Any

from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.common import BackendFeature, TensorArg
from torch._inductor.codegen.triton import FixedTritonConfig, TritonKernel, TritonScheduling
from torch._inductor.codegen.triton_utils import signature_of
from torch._inductor.ir import NonOwningLayout
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.utils import Placeholder, get_fused_kernel_name
from torch._inductor.virtualized import V
from torch.utils._indented_buffer import IndentedBuffer
from torch.utils._ordered_set import OrderedSet

_POINTWISE_BLOCK = 4096  # enough to pay for an instance, and few enough for threads to share
_TILE_SIDE = 64  # of a block that transposes: it uses whole cache lines on both sides
_REDUCTION_BLOCK = 2048  # a few blocks of floats fit in L1
_LONGEST_PERSISTENT_ROW = 4096  # is read once, and kept between its reductions
_COLUMNS_BLOCK = 1024  # a page of each row, where vectors run across the results
_NARROW_BLOCKS = (32, 256)  # for a size that changes; padding a block costs as much as filling it
_INSTANCES = 64  # keep a large CPU busy; with as many, a reduction is not split
_FEWEST_INSTANCES = 8  # fewer would not pay for the second kernel of a split
_FEWEST_SPLIT_BLOCKS = 32  # in an instance, so that partial sums are a small part of the traffic

Blocks = dict[str, int]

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
        # How many results an instance takes, and how much of each one's row in a step.
        across, along = (1, _REDUCTION_BLOCK) if inner_reduction else (_COLUMNS_BLOCK, 1)
        wanted = _INSTANCES * across // max(numel_hint, 1)
        most = min(wanted, reduction_numel_hint // (along * _FEWEST_SPLIT_BLOCKS))
        split = 1 << max(most.bit_length() - 1, 0)
        is_worth_it = inner_reduction or split * numel_hint >= _FEWEST_INSTANCES * across
        return split if is_worth_it else 1


def _runs_along_rows(features: Any) -> bool:
    """Whether more loads are contiguous along the reduced axes than across them."""
    balance = 0
    for node in features.reduction_nodes():
        kept, reduced = list(node._body.iter_vars), list(node._body.reduce_vars)
        for index in node._body.get_read_exprs():
            if not index.free_symbols.isdisjoint(reduced):
                strides = V.graph.sizevars.stride_hints(index, kept + reduced)
                balance += (1 in strides[len(kept) :]) - (1 in strides[: len(kept)])
    return balance >= 0


def _block_for(size: Any, most: int) -> int:
    return max(1, min(most, next_power_of_2(int(size))) if size.is_number else most)


def _pointwise_blocks(sizes: dict[str, Any]) -> Blocks:
    if "y" not in sizes:
        return {"XBLOCK": _block_for(sizes["x"], _POINTWISE_BLOCK)}
    width = _block_for(sizes["x"], _POINTWISE_BLOCK // _block_for(sizes["y"], _TILE_SIDE))
    return {"XBLOCK": width, "YBLOCK": _block_for(sizes["y"], _POINTWISE_BLOCK // width)}


def _reduction_blocks(inner: tuple[str, Any], outer: tuple[str, Any], most: int) -> list[Blocks]:
    """Each axis is its block's name and its size. A launch chooses by the inner size."""
    widths = [_block_for(inner[1], most)] if inner[1].is_number else [*_NARROW_BLOCKS, most]
    elements = min(most, _REDUCTION_BLOCK)
    return [{inner[0]: w, outer[0]: _block_for(outer[1], elements // w)} for w in widths]


def _blocks(features: Any, sizes: dict[str, Any]) -> tuple[list[Blocks], bool]:
    """Also says whether one block holds a whole row."""
    if not features.is_reduction():
        return [_pointwise_blocks(sizes)], False
    results, row = ("XBLOCK", features.numel), ("R0_BLOCK", features.reduction_numel)
    if not _runs_along_rows(features):
        return _reduction_blocks(results, row, _COLUMNS_BLOCK), False
    is_persistent = bool(row[1].is_number and row[1] <= _LONGEST_PERSISTENT_ROW)
    most = _LONGEST_PERSISTENT_ROW if is_persistent else _REDUCTION_BLOCK
    return _reduction_blocks(row, results, most), is_persistent


class Kernel(TritonKernel):
    """Stock kernels ask for a GPU's driver, and hash all of Triton for the autotuner's cache."""

    def __init__(self, sizes: dict[str, Any], choices: list[Blocks], **options: Any) -> None:
        self.choices = choices
        # Inductor drops the mask of an axis that this block divides, so the smaller ones must too.
        largest = {name: max(blocks[name] for blocks in choices) for name in choices[0]}
        super().__init__(sizes, fixed_config=FixedTritonConfig(largest), **options)

    def want_no_x_dim(self) -> bool:
        return False

    def needs_yz_grid_overflow(self, entry: Any) -> bool:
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
        choices = self.choices
        if self.persistent_reduction:  # its code names the row's block
            choices = [{"XBLOCK": choices[0]["XBLOCK"]}]
        code = IndentedBuffer()
        code.splice(_IMPORTS)
        for helper in self.helper_functions:
            code.splice(helper)
        code.writelines(["", f"@fixed_config({signature}, {choices}, {self._written_only()})"])
        parameters = ", ".join([*signature, *(f"{block}: tl.constexpr" for block in choices[0])])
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
        (sizes,) = kernel_args
        choices, is_persistent = _blocks(kernel_features, sizes)
        options = kernel_kwargs | {
            "override_persistent_reduction": is_persistent,
            "override_cooperative_reduction": False,
        }
        return [Kernel(sizes, choices, **options)]

    def codegen_comment(self, node_schedule: Any, kernel_name: str | None = None) -> None:
        pass

    def define_kernel(self, src_code: str, node_schedule: Any, kernel: Any) -> str:
        kind = "per" if kernel.persistent_reduction else "red" if kernel.inside_reduction else "poi"
        stem = f"triton_{kind}_{get_fused_kernel_name(node_schedule, 'original_aten')}"
        name: str = V.graph.wrapper_code.name_kernel(stem, src_code)  # type: ignore[attr-defined]
        return name
