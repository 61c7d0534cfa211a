"""Finds the groups of ops that Inductor is given, and puts a call in the place of each."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from torch_cairn._compile import helpers
from torch_cairn._compile.nodes import (
    is_in_place,
    is_on_npu,
    owners_of,
    tensors_of,
    value_of,
    written_by,
)
from torch_cairn._compile.triton_codegen import operators
from torch_cairn._compile.triton_codegen.symbols import Symbols


@dataclass
class Group:
    """A pure function whose results are new tensors."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    device: torch.device


# Gives what to call, and the symbols that this takes after the group's inputs; or else None.
Lower = Callable[[Group], tuple[Callable[..., object], list[str]] | None]


def _devices_of(node: fx.Node) -> set[torch.device]:
    tensors = (tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each))
    return {tensor.device for tensor in tensors if is_on_npu(tensor)}


def _may_go_first(node: fx.Node) -> bool:
    """Whether it surely changes nothing that an earlier op reads."""
    if node.op == "get_attr" or node.target is operator.getitem:
        return True
    if isinstance(node.target, OpOverload):
        return node.target.namespace in ("aten", "prims", "cairn") and not is_in_place(node)
    module = getattr(node.target, "__module__", "")
    return module in (helpers.__name__, "_operator") and not is_in_place(node)


def _is_part(node: fx.Node) -> bool:
    return node.target is operator.getitem and isinstance(value_of(node.args[0]), tuple | list)


class _Grouper:
    def __init__(self, graph: fx.Graph, lower: Lower) -> None:
        self.graph, self.lower, self.symbols = graph, lower, Symbols(graph)
        owners = owners_of(graph)
        self.written = {owners[target] for node in graph.nodes for target in written_by(node)}
        self.open: dict[fx.Node, None] = {}  # in order, with the views of their results

    def fits(self, node: fx.Node) -> bool:
        values = [(value_of(given), True) for given in node.all_input_nodes]
        values.append((value_of(node), False))
        return len(_devices_of(node)) == 1 and all(
            self.symbols.cover(value)
            and all(operators.fits_in_kernel(leaf, is_input) for leaf in tree_leaves(value))
            for value, is_input in values
        )

    def is_free_to_repeat(self, node: fx.Node) -> bool:
        return operators.is_constant(node) and node not in self.written and self.fits(node)

    def visit(self, node: fx.Node) -> None:
        is_reader = any(given in self.open for given in node.all_input_nodes)
        if is_reader and (_is_part(node) or (operators.is_view(node) and self.fits(node))):
            self.open[node] = None
        elif (operators.computes(node) or operators.is_move(node)) and self.fits(node):
            if self.open and _devices_of(node) != _devices_of(next(iter(self.open))):
                self.close(node)
            self.open[node] = None
        elif is_reader or not _may_go_first(node):
            self.close(node)

    def _worth_lowering(self) -> set[fx.Node]:
        """The ops that compute, and all that is joined to one."""
        found, waiting = set(), list(filter(operators.computes, self.open))
        while waiting:
            if (node := waiting.pop()) in self.open and node not in found:
                found.add(node)
                waiting += [*node.all_input_nodes, *node.users]
        return found

    def close(self, place: fx.Node) -> None:
        """The ops move to `place`. Nothing before that reads them or changes their inputs."""
        chosen = self._worth_lowering()
        members = [node for node in self.open if node in chosen]
        self.open = {}
        if not members:
            return
        # A view that is needed outside is taken there, from the group's result.
        needed: set[fx.Node] = set()
        for node in reversed(members):
            if any(u not in chosen or (u in needed and operators.is_view(u)) for u in node.users):
                needed.add(node)
        outputs = [node for node in members if node in needed and not operators.is_view(node)]
        constants = list(filter(self.is_free_to_repeat, _read_by(members)))
        nodes = [*constants, *members]
        group = Group(nodes, list(_read_by(nodes)), outputs, *_devices_of(members[0]))
        if outputs and (lowered := self.lower(group)):
            self._replace(group, *lowered, place)

    def _replace(
        self, group: Group, function: Callable[..., object], symbols: list[str], place: fx.Node
    ) -> None:
        arguments = (*group.inputs, *map(self.symbols.node_for, symbols))
        with self.graph.inserting_before(place):
            call = self.graph.call_function(function, arguments)
            call.meta["val"] = tuple(map(value_of, group.outputs))
            for index, output in enumerate(group.outputs):
                result = self.graph.call_function(operator.getitem, (call, index))
                result.meta["val"] = value_of(output)
                output.replace_all_uses_with(result)
        for view in filter(operators.is_view, group.nodes):
            place.prepend(view)
        for node in reversed(group.nodes):
            if not node.users:
                self.graph.erase_node(node)


def _read_by(nodes: list[fx.Node]) -> Iterator[fx.Node]:
    seen = set(nodes)
    for given in (given for node in nodes for given in node.all_input_nodes):
        if given not in seen:
            seen.add(given)
            yield given


def replace_all(graph: fx.Graph, lower: Lower) -> None:
    grouper = _Grouper(graph, lower)
    for node in list(graph.nodes):
        if node.op != "placeholder":
            grouper.visit(node)
