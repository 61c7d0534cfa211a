"""Has Inductor lower one group of ops, fuse them and write their kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor import config, inductor_prims, ir, lowering
from torch._inductor.codegen import wrapper
from torch._inductor.graph import GraphLowering
from torch._inductor.index_propagation import SymPyOps, TypedExpr
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._indented_buffer import IndentedBuffer
from torch.utils._python_dispatch import _disable_current_modes

from torch_cairn._compile import helpers
from torch_cairn._compile.nodes import value_of
from torch_cairn._compile.triton_codegen import operators
from torch_cairn._compile.triton_codegen.groups import Group
from torch_cairn._compile.triton_codegen.scheduling import Choices

aten = torch.ops.aten

_SETTINGS = {
    # Cairn's compiler places the temporaries, and results have the strides that were traced.
    "allow_buffer_reuse": False,
    "comprehensive_padding": False,
    "inplace_padding": False,
    "reorder_for_peak_memory": False,
    # One kernel for a whole concatenation would compute every part at each element.
    "max_complex_pointwise_cat_inputs": 0,
    # 16-bit values are rounded wherever eager mode rounds them.
    "emulate_precision_casts": True,
    # Only indices that PyTorch's own decompositions compute reach a kernel.
    "assert_indirect_indexing": False,
    "do_not_emit_runtime_assertions": True,
    # One kernel for each set of fused ops, with nothing timed.
    "benchmark_fusion": False,
    "combo_kernels": False,
    "graph_partition": False,
    "max_autotune": False,
    "triton.coalesce_tiling_analysis": False,
    "triton.cooperative_reductions": False,
    "triton.mix_order_reduction": False,
    "triton.prefer_nd_tiling": False,
    "triton.tile_reductions": False,
    "triton.use_block_ptr": False,
    "triton.use_tensor_descriptor": False,
}

_TRANSLATIONS: dict[Any, Any] = {helpers.copy: aten.clone.default, helpers.fma: inductor_prims.fma}


@dataclass
class Launch:
    """A kernel's line of code, and the buffers that it writes which hold some node's value."""

    kernel: str
    line: str
    values: dict[fx.Node, str]


@dataclass
class Lowered:
    lines: list[str | Launch]
    results: list[str]


def _rounded(argument: Any, dtype: torch.dtype) -> Any:
    if type(argument) not in (int, float):
        return argument
    with _disable_current_modes():
        return torch.tensor(argument, dtype=torch.float64, device="cpu").to(dtype).item()


def extract(group: Group) -> fx.Graph:
    """The group alone. Its nodes' names follow from their order, so equal groups read the same."""
    graph, fake_mode = fx.Graph(), value_of(group.outputs[0]).fake_mode
    copies: dict[fx.Node, fx.Node] = {}
    for index, node in enumerate(group.inputs):
        value = value_of(node)
        if isinstance(value, torch.Tensor):
            with fake_mode:
                place: Any = {"dtype": value.dtype, "device": group.device}
                value = torch.empty_strided(value.shape, value.stride(), **place)
        copies[node] = graph.placeholder(f"input_{index}")
        copies[node].meta["val"] = value
    for node in group.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.target in operators.SAME_VALUES:
            copies[node] = args[0]  # type: ignore[assignment]
            continue
        if operators.rounds_its_numbers(node):
            args = tuple(_rounded(argument, value_of(node).dtype) for argument in args)
        target = _TRANSLATIONS.get(node.target, node.target)
        copy = graph.call_function(
            target, args[:1] if node.target is helpers.copy else args, kwargs
        )
        copy.meta.update(val=value_of(node), low_precision_pointwise_barrier=True)
        copy.meta["original_aten"] = node.meta.get("original_aten")
        copies[node] = copy
    graph.output(tuple(copies[node] for node in group.outputs))
    return graph


class _Wrapper(wrapper.PythonWrapperCodegen):
    """Collects a function's body, and leaves the module around it to the caller."""

    def __init__(self, name_kernel: Callable[[str, str], str]) -> None:
        super().__init__()
        self.name_kernel = name_kernel

    def write_header(self) -> None:
        pass

    def write_prefix(self) -> None:
        pass

    def write_triton_header_once(self) -> None:  # type: ignore[override]
        pass

    def make_allocation(self, name: str, device: Any, dtype: Any, *layout: Any) -> str:
        shape, strides = map(self.codegen_python_shape_tuple, layout[:2])
        return f"{name} = torch.empty_strided({shape}, {strides}, dtype={dtype}, device='{device}')"

    def _launch(self, line: wrapper.KernelCallLine, known: set[str]) -> Launch:
        arguments = self.prepare_triton_kernel_call(line.call_args)
        values = {}
        for name in set(arguments) & set(V.graph.name_to_buffer) - known:
            known.add(name)
            buffer = V.graph.get_buffer(name)
            node = buffer.get_origin_node()
            if node is not None and _holds(buffer, value_of(node)):
                values[node] = name
        call = f"{line.kernel_name}.run({', '.join(arguments)})"
        return Launch(line.kernel_name, call, dict(sorted(values.items())))

    def body(self) -> Iterator[str | Launch]:
        known: set[str] = set()
        for line in self.lines:
            if isinstance(line, wrapper.KernelCallLine):
                yield self._launch(line, known)
            elif isinstance(line, wrapper.WrapperLine):
                is_removed = getattr(getattr(line, "node", None), "name", "") in (
                    V.graph.removed_buffers
                )
                if is_removed or isinstance(line, wrapper.FreeLine | wrapper.FreeIfNotReusedLine):
                    continue
                code = IndentedBuffer()
                with self.set_writeline(code, code.writeline):
                    line.codegen(code)
                yield from code.getvalue().splitlines()

    def results(self) -> Iterator[str]:
        """Each has a storage of its own, whatever Inductor has found to be equal."""
        taken = set(V.graph.graph_inputs)
        for output in V.graph.graph_outputs:
            name, text = output.get_name(), output.codegen_reference()
            is_part = isinstance(V.graph.get_buffer(name).get_output_spec(), ir.NonOwningLayout)
            yield f"{text}.clone()" if name in taken or is_part else text
            taken.add(name)


def _holds(buffer: Any, value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or buffer.get_dtype() != value.dtype:
        return False
    return list(map(str, buffer.get_size())) == list(map(str, value.shape))


def _convert_index(value: TypedExpr, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    """Inductor folds every conversion of a size or an index away, with its rounding or wrapping."""
    is_exact = dtype == torch.int64 and value.dtype in (torch.int32, torch.int64)
    return TypedExpr(value.expr, dtype) if is_exact else NotImplemented


@contextmanager
def _settings(is_static: bool) -> Iterator[None]:
    with (
        config.patch(_SETTINGS),
        # Tiles for a transposition are shaped by both of its sizes.
        config.patch("triton.max_tiles", 2 if is_static else 1),
        V.set_choices_handler(Choices()),
        # Inductor would multiply by any constant's reciprocal. The exact ones are done already.
        mock.patch.object(lowering, "get_constant_value", return_value=None),
        mock.patch.object(SymPyOps, "to_dtype", _convert_index),
        # Two plain sums cost less than Welford's combiner, which divides at each element.
        mock.patch.object(lowering, "use_two_step_variance", return_value=True),
    ):
        yield


def lower(graph: fx.Graph, name_kernel: Callable[[str, str], str]) -> Lowered | None:
    """None if Inductor would call an op of its own accord, and assume the result's strides."""
    examples = [value_of(node) for node in graph.find_nodes(op="placeholder")]
    outer = V.graph
    with _settings(is_static=not free_symbols(examples)):
        inner = GraphLowering(
            fx.GraphModule({}, graph),
            examples,
            shape_env=outer.sizevars.shape_env,
            layout_opt=False,
            is_inference=outer.is_inference,
        )
        with V.set_graph_handler(inner):
            inner.run(*examples)
            allowed = ir.ComputedBuffer | ir.ConcatKernel
            if inner.constants or not all(isinstance(op, allowed) for op in inner.operations):
                return None
            inner.device_type, inner.device_ops = outer.device_type, outer.device_ops
            code = inner.wrapper_code = _Wrapper(name_kernel)
            inner._update_scheduler()
            code.push_codegened_graph(inner)
            inner.scheduler.codegen()
            return Lowered(list(code.body()), list(code.results()))
