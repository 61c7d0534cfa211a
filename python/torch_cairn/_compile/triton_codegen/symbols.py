"""The symbols of dynamic shapes, and where a graph finds their values."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from torch_cairn._compile.nodes import is_strided, value_of

aten = torch.ops.aten


def _names(size: Any) -> set[str]:
    """A symbol that proved equal to another goes by both names."""
    forms: Any = (size.node.expr, size.node._expr) if isinstance(size, torch.SymInt) else ()
    return {str(form) for form in forms if form.is_Symbol}


class Symbols:
    """Knows those that are inputs of the graph, or sizes or strides of its inputs."""

    def __init__(self, graph: fx.Graph) -> None:
        self._inputs = graph.find_nodes(op="placeholder")
        self._nodes: dict[str, fx.Node] = {
            name: node for node in self._inputs for name in _names(value_of(node))
        }
        self._queries: dict[str, tuple[Any, fx.Node, int, torch.SymInt]] = {}
        for node in filter(is_strided, self._inputs):
            value = value_of(node)
            for op, sizes in ((aten.sym_stride, value.stride()), (aten.sym_size, value.shape)):
                for axis, size in enumerate(sizes):
                    self._queries |= dict.fromkeys(_names(size), (op.int, node, axis, size))

    def __contains__(self, name: str) -> bool:
        return name in self._nodes or name in self._queries

    def cover(self, value: Any) -> bool:
        sizes = [
            size
            for leaf in tree_leaves(value)
            for size in ((*leaf.shape, *leaf.stride()) if torch.is_tensor(leaf) else [leaf])
            if isinstance(size, torch.SymInt)
        ]
        return all(str(s) in self and s.name[0] != "u" for s in free_symbols(sizes))

    def node_for(self, name: str) -> fx.Node:
        if name not in self._nodes:
            op, tensor, axis, size = self._queries[name]
            with tensor.graph.inserting_after(self._inputs[-1]):
                self._nodes[name] = tensor.graph.call_function(op, (tensor, axis))
            self._nodes[name].meta["val"] = size
        return self._nodes[name]
