"""Gives a tensor its traced strides wherever they can be seen. The ops here may choose others."""

from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import optimization_hint

from torch_cairn._compile import helpers, user_kernels
from torch_cairn._compile.nodes import base_of, is_on_npu, is_packed_copy, results_of, value_of

aten = torch.ops.aten

# They address their first argument's whole storage.
STORAGE_READERS = (
    aten.as_strided.default,
    aten.as_strided_.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
)

# Their results depend on the strides of their first argument, and not only on its values.
STRIDE_READERS = (*STORAGE_READERS, aten.view.dtype, aten.view_as_complex.default)


def axis_order(value: torch.Tensor) -> list[int]:
    """From the outermost axis in."""
    strides = [optimization_hint(stride) for stride in value.stride()]
    return sorted(range(value.dim()), key=lambda axis: -strides[axis])


def _lay_out(node: fx.Node) -> None:
    value = value_of(node)
    if not is_on_npu(value) or value.dim() < 2 or not is_non_overlapping_and_dense_or_false(value):
        return
    if node.target in (helpers.laid_out, helpers.moved):
        return
    if any(user.target is helpers.laid_out for user in node.users):
        return
    place = node.next
    while place.op == "placeholder":
        place = place.next
    with node.graph.inserting_before(place):
        laid_out = node.graph.call_function(helpers.laid_out, (node, axis_order(value)))
    laid_out.meta["val"] = value
    # An in-place op may come later, so every later reader must see the same tensor.
    node.replace_all_uses_with(laid_out, lambda other: other is not laid_out)


def _lay_out_with_base(node: Any) -> None:
    """A view gets its strides from its base, and must stay a view of it."""
    if isinstance(node, fx.Node):
        _lay_out(base_of(node))
        _lay_out(node)


def _is_custom(target: object) -> bool:
    if isinstance(target, OpOverload):
        return target.namespace not in ("aten", "prims")
    return target in (user_kernels.launch, helpers.copy_with_strides)


def keep_layouts(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in STRIDE_READERS:
            _lay_out_with_base(node.args[0])
        elif is_packed_copy(node):
            continue  # it takes any strides, and must see the graph's inputs themselves
        elif _is_custom(node.target):
            for given in node.all_input_nodes:
                _lay_out_with_base(given)
    for index in graph.output_node().meta.get("user_visible_output_idxs", ()):
        result = results_of(graph)[index]
        if isinstance(result, fx.Node) and result.op != "placeholder":
            _lay_out_with_base(result)
