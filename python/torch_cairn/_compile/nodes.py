"""Questions about the nodes of a post-grad graph."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from torch_cairn._compile import helpers, user_kernels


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


def is_packed_copy(node: fx.Node) -> bool:
    """By name, since the op is defined only once a library needs it."""
    return str(node.target) == "cairn.packed_copy.default"


def is_in_place(node: fx.Node) -> bool:
    if node.target in (helpers.assign, user_kernels.launch):
        return True
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def written_by(node: fx.Node) -> list[fx.Node]:
    if not is_in_place(node):
        return []
    if node.target is user_kernels.launch:
        return user_kernels.written_by(node)
    if not isinstance(node.target, OpOverload):
        return node.all_input_nodes[:1]
    given = [
        node.args[place] if place < len(node.args) else node.kwargs.get(parameter.name)
        for place, parameter in enumerate(node.target._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(given) if isinstance(leaf, fx.Node)]


def is_strided(node: object) -> bool:
    value = value_of(node)
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def is_input(node: fx.Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def input_updates(graph: fx.Graph) -> list[fx.Node]:
    """A functional graph ends by writing its changed inputs, one by one."""
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return [node for node in copies if is_input(node.args[0])]


def _aliased_by(node: fx.Node) -> fx.Node | None:
    """Traced values go stale when an op is put in place, so the op's schema comes first."""
    if node.op != "call_function":
        return None
    if node.target is operator.getitem:
        maker = node.all_input_nodes[0]
        if getattr(maker.target, "_opname", "").startswith("_foreach_") and is_in_place(maker):
            return written_by(maker)[node.args[1]]  # type: ignore[index]
        return maker if getattr(maker.target, "is_view", False) else None
    if isinstance(node.target, OpOverload) and node.all_input_nodes:
        returns = node.target._schema.returns
        if len(returns) == 1 and returns[0].alias_info is not None:
            return (written_by(node) or node.all_input_nodes)[0]
    storages = storages_of(node)
    return next((given for given in node.all_input_nodes if storages & storages_of(given)), None)


def owners_of(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node, the one that made its storage: itself, unless it is a view or an update."""
    owners: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        aliased = _aliased_by(node)
        owners[node] = node if aliased is None else owners[aliased]
    return owners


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
