"""Inductor's decompositions, less those that would change what an op means on npu."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.decomposition import select_decomp_table
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_cairn._compile.nodes import is_on_npu
from torch_cairn._compile.uncompiled import nodes_in

aten = torch.ops.aten

Table = dict[Any, Callable[..., Any]]

# They refuse a negative index, which their decompositions would count from the end.
_KEPT_WHOLE = (aten.index_select.default, aten.index_copy.default, aten.index_add.default)

# Layers whose native ops are faster than the gathers, scatters or divisions that they would become.
_NATIVE_LAYERS = re.compile(
    r"_?(native_(batch|group)_norm|batch_norm_(with_update|backward)|(adaptive_)?max_pool"
    r"|(reflection|replication)_pad|hardswish|hardsigmoid)"
)


def _is_kept_whole(op: object) -> bool:
    if not isinstance(op, OpOverload) or op._can_decompose():
        return False
    return op in _KEPT_WHOLE or bool(_NATIVE_LAYERS.match(op._opname))


def _unless_on_npu(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if is_on_npu(args[0]) else decompose(*args, **kwargs)


def _storage(value: object) -> int | None:
    if isinstance(value, Tensor) and value.layout == torch.strided and is_fake(value):
        return int(value.untyped_storage()._cdata)
    return None


def _with_new_results(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A decomposition that finds nothing to do may give its argument back, where the op copies."""
    taken = set(map(_storage, tree_leaves((args, kwargs))))

    def separate(result: Tensor) -> Tensor:
        storage = _storage(result)
        if storage is not None and storage in taken:
            return result.clone()
        taken.add(storage)
        return result

    return tree_map_only(Tensor, separate, decompose(*args, **kwargs))


def _makes_new_tensors(op: object) -> bool:
    """Composite ops, and those named unsafe, may give a view without saying so."""
    return (
        isinstance(op, OpOverload)
        and all(result.alias_info is None for result in op._schema.returns)
        and "unsafe" not in op._opname
        and not op._can_decompose()
    )


def table() -> Table:
    chosen: Table = {}
    for op, decompose in select_decomp_table().items():
        if _is_kept_whole(op):
            chosen[op] = functools.partial(_unless_on_npu, decompose)
        elif _makes_new_tensors(op):
            chosen[op] = functools.partial(_with_new_results, decompose)
        else:
            chosen[op] = decompose
    return chosen


def fill_diagonals_through_views(module: fx.GraphModule) -> None:
    """`fill_diagonal_` writes through `as_strided`, which cannot be traced for a view of a view."""
    for node in nodes_in(module):
        if node.op != "call_method" or node.target != "fill_diagonal_":
            continue
        given = dict(zip(("self", "fill_value", "wrap"), node.args, strict=False)) | node.kwargs
        matrix: Any = given["self"]
        if given.get("wrap") or "example_value" not in matrix.meta:
            continue
        diagonal = matrix
        with node.graph.inserting_before(node):
            while (value := diagonal.meta["example_value"]).dim() > 1:
                diagonal = node.graph.call_function(torch.diagonal, (diagonal,))
                diagonal.meta.update(node.meta, example_value=value.detach().diagonal())
        node.replace_all_uses_with(matrix)
        node.target, node.args, node.kwargs = "fill_", (diagonal, given["fill_value"]), {}
        node.meta["example_value"] = value
        if node.graph.owning_module is not None:
            node.graph.owning_module.recompile()
