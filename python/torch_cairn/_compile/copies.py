"""Puts back the copies that Inductor's passes take for needless, where they are not."""

from functools import partial

import torch
from torch import fx
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch.utils._pytree import tree_leaves

from torch_cairn._compile.nodes import (
    aliases_behind,
    base_of,
    is_backward,
    is_in_place,
    results_of,
    storages_of,
    value_of,
)

aten = torch.ops.aten


def _copy(node: fx.Node, before: fx.Node) -> fx.Node:
    with node.graph.inserting_before(before):
        copy = node.graph.call_function(aten.clone.default, (node,))
    with value_of(node).fake_mode:
        copy.meta["val"] = value_of(node).clone()
    return copy


def read_inputs_before_updates(graph: fx.Graph) -> None:
    """A graph ends by writing its changed inputs one by one, each from the values before any."""
    written: dict[fx.Node, fx.Node] = {}
    for update in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, source = update.args[:2]
        base = base_of(source)
        if base in written and not any(map(is_in_place, aliases_behind(source))):
            first_write = written[base]
            for view in reversed(list(aliases_behind(source))):
                if view > first_write:
                    first_write.prepend(view)
            update.update_arg(1, _copy(source, first_write))
        written.setdefault(base_of(target), update)


def _apart(user: fx.Node, written: list[fx.Node], source: fx.Node) -> fx.Node:
    if source in written or not isinstance(value_of(source), torch.Tensor):
        return source
    overlaps = any(storages_of(source) & storages_of(target) for target in written)
    return _copy(source, user) if overlaps else source


def separate_sources(graph: fx.Graph) -> None:
    """An op that was put back in place may now read the storage that it writes."""
    for node in list(graph.nodes):
        if is_in_place(node) and node.target.namespace == "aten" and node.target._opname != "set_":
            written = tree_leaves(node.args[0])
            node.args = (node.args[0], *fx.map_arg(node.args[1:], partial(_apart, node, written)))


def separate_results(graph: fx.Graph) -> None:
    """`x * 1` has become `x`, but the caller was promised a tensor of its own."""
    context = TracingContext.try_get()
    if context is None or context.fw_metadata is None or is_backward(graph):
        return
    facts, output = context.fw_metadata, graph.output_node()
    first = facts.num_mutated_inp_runtime_indices + len(facts.tokens)
    results = list(results_of(graph))
    for index, (result, fact) in enumerate(zip(results[first:], facts.output_info, strict=False)):
        is_new = fact.output_type in (OutputType.non_alias, OutputType.unsafe_view_alias)
        is_tensor = isinstance(result, fx.Node) and isinstance(value_of(result), torch.Tensor)
        if is_new and is_tensor and base_of(result).op == "placeholder":
            results[first + index] = _copy(result, output)
    output.update_arg(0, tuple(results))
