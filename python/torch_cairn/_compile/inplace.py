"""Puts writes, such as a KV cache's, back in place: Inductor's pass, with what makes it safe."""

from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor.fx_passes import post_grad
from torch._inductor.fx_passes import reinplace as inductor
from torch._inductor.fx_utils import FakeTensorUpdater
from torch._ops import OpOverload

from torch_cairn._compile import helpers, user_kernels
from torch_cairn._compile.barriers import barrier_on
from torch_cairn._compile.layouts import axis_order
from torch_cairn._compile.nodes import (
    input_updates,
    is_strided,
    owners_of,
    value_of,
    written_by,
)

aten = torch.ops.aten

# Inductor never meets these, as it decomposes them.
_MORE_OPS = {
    aten.index_copy.default: inductor.InplaceableOp(aten.index_copy_.default, 0),
    aten.index_add.default: inductor.InplaceableOp(aten.index_add_.default, 0),
}

# Inductor would scatter into a clone, which does not have the storage that this op addresses.
_SCATTERS = {
    scatter: view
    for scatter, view in inductor._SCATTER_OP_TO_VIEW.items()
    if scatter is not aten.as_strided_scatter.default
}


def _copy(node: fx.Node, before: fx.Node) -> fx.Node:
    with node.graph.inserting_before(before):
        copy = node.graph.call_function(aten.clone.default, (node,))
    with value_of(node).fake_mode:
        copy.meta["val"] = value_of(node).clone()
    return copy


def _replace_by_barrier(node: fx.Node, source: Any) -> None:
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(barrier_on(source, axis_order(value_of(node))))
    node.graph.erase_node(node)


def _expose_aliases(graph: fx.Graph) -> None:
    """Two of Inductor's patterns give their input back, but are traced as making new tensors."""
    for node in list(graph.nodes):
        name = getattr(node.target, "__name__", "")
        if name == "splitwithsizes_cat_replace":
            _replace_by_barrier(node, node.kwargs["input_"])
        elif name == "cat_splitwithsizes_replace":
            for part in list(node.users):
                _replace_by_barrier(part, node.kwargs["input_"][part.args[1]])
            graph.erase_node(node)


def _hoist(node: fx.Node, limit: fx.Node) -> None:
    if node > limit:
        for given in node.all_input_nodes:
            _hoist(given, limit)
        limit.prepend(node)


def _read_before_updates(graph: fx.Graph, updates: list[fx.Node]) -> None:
    """Each update must write the value that its source had before any update."""
    owners = owners_of(graph)
    written: dict[fx.Node, fx.Node] = {}
    for update in updates:
        target, source = update.all_input_nodes[0], update.all_input_nodes[-1]
        earlier = written.get(owners[source])
        if earlier is not None:
            _hoist(source, earlier)
            update.update_arg(1, _copy(source, earlier))
        written.setdefault(target, update)


def _separate_sources(node: fx.Node, owners: dict[fx.Node, fx.Node]) -> None:
    """An op that is now in place may read the storage that it writes."""
    written = {owners[target] for target in written_by(node)}
    if node.target is user_kernels.launch:
        user_kernels.copy_inputs(node, lambda source: owners[source] in written)
    if not written or not isinstance(node.target, OpOverload) or node.target._opname == "set_":
        return
    if node.target is aten.copy_.default:
        if owners[node.all_input_nodes[-1]] in written:
            node.target, node.args, node.kwargs = helpers.assign, node.args[:2], {}
        return

    def apart(source: Any) -> Any:
        is_shared = isinstance(source, fx.Node) and owners.get(source) in written
        return _copy(source, node) if is_shared and is_strided(source) else source

    is_foreach = node.target._opname.startswith("_foreach_")
    for place, parameter in enumerate(node.target._schema.arguments):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            continue
        if place >= len(node.args):
            if parameter.name in node.kwargs:
                node.update_kwarg(parameter.name, fx.map_arg(node.kwargs[parameter.name], apart))
        elif is_foreach and isinstance(given := node.args[place], list | tuple):
            # Each element may be read by the step that writes it.
            pairs = zip(given, written_by(node), strict=True)
            node.update_arg(place, [x if x is target else apart(x) for x, target in pairs])
        else:
            node.update_arg(place, fx.map_arg(node.args[place], apart))


def reinplace(module: fx.GraphModule) -> None:
    graph = module.graph
    _expose_aliases(graph)
    updates = input_updates(graph)
    _read_before_updates(graph, updates)
    launches = graph.find_nodes(op="call_function", target=user_kernels.FUNCTIONAL)
    written = [list(launch.kwargs["tensors_to_clone"]) for launch in launches]
    with (
        mock.patch.dict(inductor.inplaceable_ops, _MORE_OPS),
        mock.patch.object(inductor, "_SCATTER_OP_TO_VIEW", _SCATTERS),
    ):
        inductor.reinplace_inplaceable_ops(FakeTensorUpdater(module), graph)
    for launch, names in zip(launches, written, strict=True):
        user_kernels.make_launch(launch, names)
    post_grad.decompose_auto_functionalized(graph)
    for node in graph.find_nodes(op="call_function", target=aten.clone):
        node.target = aten.clone.default
    graph.eliminate_dead_code()
    _read_before_updates(graph, [update for update in updates if not update._erased])
    owners = owners_of(graph)
    for node in list(graph.nodes):
        _separate_sources(node, owners)
