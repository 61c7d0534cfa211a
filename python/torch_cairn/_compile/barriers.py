"""Shields each tensor whose storage can be told from another's, before Inductor's passes run.

Those passes keep values and nothing else: `x.clone()` and `x * 1` become `x`. So such a tensor is
put behind a barrier, a copy that they cannot see through. `copies.py` drops the needless ones.
"""

import itertools

import torch
from torch import fx
from torch._inductor.fx_passes.post_grad import noop_registry
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from torch_cairn._compile import helpers
from torch_cairn._compile.layouts import STORAGE_READERS, STRIDE_READERS, axis_order
from torch_cairn._compile.nodes import (
    input_updates,
    is_input,
    is_strided,
    owners_of,
    tensors_of,
    value_of,
)
from torch_cairn._compile.uncompiled import CannotCompile

Owners = dict[fx.Node, fx.Node]

# The serial number keeps the partitioner from merging two barriers on one tensor.
_library = torch.library.Library("cairn", "FRAGMENT")
_library.define("barrier(Tensor x, int[]? order, int serial) -> Tensor")
_library.impl("barrier", helpers.copy, "CompositeExplicitAutograd")
BARRIER = torch.ops.cairn.barrier.default

# What the partitioner reads, and what error messages show.
_INHERITED = ("partitioner_tag", "recompute", "ac_graph_id", "stack_trace")


def barrier_on(node: fx.Node, order: list[int] | None, serial: int = 0) -> fx.Node:
    """Made at the graph's insertion point."""
    barrier = node.graph.call_function(BARRIER, (node, order, serial))
    with value_of(node).fake_mode:
        barrier.meta["val"] = helpers.copy(value_of(node), order)
    return barrier


def _shield(graph: fx.Graph, nodes: set[fx.Node], keeps_layout: bool) -> None:
    updates, serials = set(input_updates(graph)), itertools.count()
    for node in [node for node in graph.nodes if node in nodes]:
        if is_input(node) or node.target is BARRIER or not is_strided(node):
            continue
        value = value_of(node)
        if value.is_conj() or value.is_neg() or value.is_meta or value.is_pinned():
            continue
        with graph.inserting_after(node):
            barrier = barrier_on(node, axis_order(value) if keeps_layout else None, next(serials))
        barrier.meta.update({key: node.meta[key] for key in _INHERITED if key in node.meta})
        for user in list(node.users):
            # An update that reads the tensor directly can be done in place.
            if user is not barrier and user not in updates:
                user.replace_input_with(node, barrier)


def _fills_storage(value: torch.Tensor) -> bool:
    size = value.numel() * value.element_size()
    return is_non_overlapping_and_dense_or_false(value) and statically_known_true(
        value.untyped_storage().nbytes() == size
    )


def _with_visible_strides(graph: fx.Graph, owners: Owners) -> set[fx.Node]:
    found = set()
    for node in graph.nodes:
        if node.target not in STRIDE_READERS or not node.users:
            continue
        owner = owners[node.all_input_nodes[0]]
        if is_input(owner) or not is_strided(owner):
            continue
        if _fills_storage(value_of(owner)):
            found.add(owner)
        elif node.target in STORAGE_READERS:
            raise CannotCompile("as_strided reads a storage that has gaps")
    return found


def _is_in_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def _keep_from_backward(graph: fx.Graph, owners: Owners, changeable: set[fx.Node]) -> set[fx.Node]:
    """Stops the partitioner from saving a tensor that may change, unless eager mode saves it too.

    Gives the copies of such tensors, which need a barrier for that.
    """
    readers = [node for node in graph.nodes if tensors_of(node) and owners[node] is node]
    saved = {owners[given] for n in readers if _is_in_backward(n) for given in n.all_input_nodes}
    if not saved:
        return set()
    unsaved = (changeable - saved) | {update.args[0] for update in input_updates(graph)}
    copies = set()
    for node in readers:
        if _is_in_backward(node) or "recompute" in node.meta:
            continue
        sources = {owners[given] for given in node.all_input_nodes if tensors_of(given)}
        if sources & unsaved:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        if node.target in noop_registry and sources & changeable:
            copies.add(node)
    return copies


def shield_traced(graph: fx.Graph) -> None:
    """For the graph as it was traced, which shares storages just as eager mode does."""
    owners = owners_of(graph)
    results = {owners[node] for node in graph.output_node().all_input_nodes}
    # These stand for the inputs that they are written to, and the caller gets views of those.
    updated = {owners[update.all_input_nodes[-1]] for update in input_updates(graph)}
    changeable = results | set(graph.find_nodes(op="placeholder"))
    copies = _keep_from_backward(graph, owners, changeable)
    _shield(graph, (results - updated) | copies | _with_visible_strides(graph, owners), True)


def shield_saved(graph: fx.Graph) -> None:
    """For a partitioned graph, whose results now include what the backward pass needs."""
    owners = owners_of(graph)
    _shield(graph, {owners[node] for node in graph.output_node().all_input_nodes}, False)
