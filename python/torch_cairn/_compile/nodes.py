"""Questions about the nodes of a post-grad graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves


def value_of(node: object) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def tensors_of(node: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]


def storages_of(node: object) -> set[int]:
    return {t.untyped_storage()._cdata for t in tensors_of(node) if t.layout == torch.strided}


def results_of(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def is_backward(graph: fx.Graph) -> bool:
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def is_on_npu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def aliases_behind(node: fx.Node) -> Iterator[fx.Node]:
    """The node, and each that it is a view or an update of, back to the owner of the storage."""
    storages = storages_of(node)
    found: fx.Node | None = node
    while found is not None:
        yield found
        found = next((n for n in found.all_input_nodes if storages & storages_of(n)), None)


def base_of(node: fx.Node) -> fx.Node:
    tensors = [n for n in aliases_behind(node) if isinstance(value_of(n), torch.Tensor)]
    return tensors[-1] if tensors else node
