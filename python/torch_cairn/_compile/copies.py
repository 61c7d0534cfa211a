"""Drops each barrier whose copy nothing could tell from its source, and makes the rest copies."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from torch import fx

from torch_cairn._compile import helpers
from torch_cairn._compile.barriers import BARRIER
from torch_cairn._compile.layouts import STRIDE_READERS
from torch_cairn._compile.nodes import is_input, owners_of, written_by


@dataclass
class _Storage:
    """Times are positions in the graph."""

    is_visible: bool = False  # to the caller, or to an op that reads strides
    last_use: float = -1
    writes: list[int] = field(default_factory=list)

    def is_written_between(self, start: int, end: float) -> bool:
        return any(start < write <= end for write in self.writes)

    def absorb(self, other: "_Storage") -> None:
        self.is_visible |= other.is_visible
        self.last_use = max(self.last_use, other.last_use)
        self.writes += other.writes


def _describe(graph: fx.Graph, owners: dict[fx.Node, fx.Node]) -> dict[fx.Node, _Storage]:
    storages: dict[fx.Node, _Storage] = defaultdict(_Storage)
    for time, node in enumerate(graph.nodes):
        for given in node.all_input_nodes:
            storages[owners[given]].last_use = time
        for written in written_by(node):
            storages[owners[written]].writes.append(time)
        if node.target in STRIDE_READERS:
            storages[owners[node.args[0]]].is_visible = True
    for node in (*filter(is_input, graph.nodes), *graph.output_node().all_input_nodes):
        storages[owners[node]].is_visible = True
        storages[owners[node]].last_use = math.inf
    return storages


def drop_needless(graph: fx.Graph) -> None:
    owners = owners_of(graph)
    storages = _describe(graph, owners)
    for time, node in enumerate(list(graph.nodes)):
        if node.target is not BARRIER:
            continue
        given, order, _ = node.args
        source, copy = storages[owners[given]], storages[node]
        if (
            (source.is_visible and copy.is_visible)
            or source.is_written_between(time, copy.last_use)
            or copy.is_written_between(time, source.last_use)
        ):
            node.target, node.args = helpers.copy, (given, order)
            continue
        source.absorb(copy)
        storages[node] = source
        if order is not None and copy.is_visible:
            node.target, node.args = helpers.moved, (given, order)
        else:
            node.replace_all_uses_with(given)
            graph.erase_node(node)
