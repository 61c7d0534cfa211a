"""Writes the output code: the graph as Python, with each stretch of npu work as one region."""

import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

from torch_cairn._compile import helpers, user_kernels
from torch_cairn._compile.layouts import STRIDE_READERS
from torch_cairn._compile.nodes import (
    aliases_behind,
    base_of,
    is_in_place,
    is_on_npu,
    is_packed_copy,
    results_of,
    storages_of,
    tensors_of,
    value_of,
    written_by,
)

SET_ASIDE = "cairn_graph"

_HEADER = """\
# Each region is traced once for each layout of its arguments. Cairn's compiler then fuses its ops
# into C kernels, and a call is one task on the current stream.
import torch
from torch_cairn._compile import helpers
from torch_cairn._compile.region import Region
"""

_TAKEN = re.compile(r"torch|torch_cairn|helpers|args|math|operator|builtins|call|fused_\d+")

# They change a tensor itself, which a plan cannot.
_RESHAPES_IN_PLACE = ("set_", "resize_", "resize_as_", "as_strided_", "record_stream")


class Defined:
    """As a node's target, a pure function of npu tensors that the output code itself defines."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *arguments: Any) -> Any:
        raise NotImplementedError(f"{self.__name__} exists only in the output code")


@dataclass
class _Region:
    nodes: list[fx.Node] = field(default_factory=list)
    members: set[fx.Node] = field(default_factory=set)


def _is_traceable(target: Any) -> bool:
    """A custom op's Python may do anything, so it has to run at every call."""
    if isinstance(target, OpOverload):
        return (
            target.namespace in ("aten", "prims", "cairn")
            and target._opname not in _RESHAPES_IN_PLACE
        )
    if isinstance(target, Defined):
        return True
    return target is operator.getitem or getattr(target, "__module__", "") == helpers.__name__


def _belongs_in(region: _Region, node: fx.Node) -> bool:
    inputs = node.all_input_nodes
    if node.target is operator.getitem and not isinstance(value_of(inputs[0]), torch.Tensor):
        return inputs[0] in region.members
    if node.meta.get("unbacked_bindings"):
        return False
    if not tensors_of(node) and value_of(node) is not None:  # a size, or arithmetic on sizes
        return any(given in region.members for given in inputs)
    if node.target is user_kernels.launch:
        tensors = (tensor for given in inputs for tensor in tensors_of(given))
        return all(map(is_on_npu, tensors)) and not user_kernels.is_tuned(node)
    outside = [t for given in inputs if given not in region.members for t in tensors_of(given)]
    results = tensors_of(node) or [tensor for given in inputs for tensor in tensors_of(given)]
    return (
        _is_traceable(node.target)
        and any(map(is_on_npu, results))
        and all(is_on_npu(tensor) or tensor.dim() == 0 for tensor in outside)
    )


def _must_wait_for(region: _Region, node: fx.Node) -> bool:
    """Work on the CPU alone goes ahead of the open region, unless it changes what that reads."""
    inputs = node.all_input_nodes
    if any(given in region.members for given in inputs):
        return True
    if (
        not tensors_of(node)
        and value_of(node) is not None
        and not node.meta.get("unbacked_bindings")
    ):
        return False
    if not _is_traceable(node.target) or any(is_on_npu(t) for n in inputs for t in tensors_of(n)):
        return True
    if not is_in_place(node) or not inputs:
        return False
    reads = (given for member in region.nodes for given in member.all_input_nodes)
    return any(storages_of(given) & storages_of(inputs[0]) for given in reads)


def _copies_of_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The packed copies of inputs that the graph never writes, with the views that they read. They
    are kept from call to call if their op runs outside a region, and made anew inside one."""
    copies = list(filter(is_packed_copy, graph.nodes))
    if not copies:
        return set()
    written = {base_of(target) for node in graph.nodes for target in written_by(node)}
    found = set()
    for node in copies:
        views = {view for given in node.all_input_nodes for view in aliases_behind(given)}
        if written.isdisjoint(views) and all(
            view.op == "placeholder"
            or (getattr(view.target, "is_view", False) and views.issuperset(view.all_input_nodes))
            for view in views
        ):
            found |= views | {node}
    return found


def _divide(graph: fx.Graph) -> list[fx.Node | _Region]:
    steps: list[fx.Node | _Region] = []
    region, ahead = _Region(), _copies_of_inputs(graph)
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        if node in ahead:
            steps.append(node)
            continue
        if node.op == "call_function" and _belongs_in(region, node):
            region.nodes.append(node)
            region.members.add(node)
            continue
        if node.op == "call_function" and region.nodes and _must_wait_for(region, node):
            steps.append(region)
            region = _Region()
        steps.append(node)
    return [*steps, region] if region.nodes else steps


def _name(node: fx.Node) -> str:
    """A node may be named after anything that the module needs for itself."""
    return f"{node.name}__" if _TAKEN.fullmatch(node.name) else node.name


def listed(names: Iterable[str]) -> str:
    listed = list(names)
    return f"({listed[0]},)" if len(listed) == 1 else f"({', '.join(listed)})"


class Writer:
    header = _HEADER

    def __init__(self, keep_constant: Callable[[str, torch.Tensor], str]) -> None:
        """`keep_constant` makes a tensor a global of the module, and gives its name."""
        self.keep_constant = keep_constant
        self.imports: set[str] = set()
        self.definitions: list[str] = []
        self.count = 0

    def prepare(self, graph: fx.Graph) -> None:
        """Changes each graph before it is written."""

    def preamble(self) -> list[str]:
        return []

    def define_runner(self, name: str, region: str) -> str:
        """Gives what to call."""
        self.definitions.append(f"{name} = {region}")
        return f"{name}.run"

    def callable_name(self, target: Any) -> str:
        if isinstance(target, Defined):
            return target.__name__
        if isinstance(target, OpOverload | OpOverloadPacket):
            return f"torch.ops.{target}"
        if isinstance(target, HigherOrderOperator):
            return f"torch.ops.{target.namespace}.{target.__name__}"
        module = target.__module__.removeprefix("_")
        if module == helpers.__name__:
            return f"helpers.{target.__name__}"
        self.imports.add(module)
        return f"{module}.{target.__name__}"

    def literal(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return _name(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self.literal, value))}]"
        if isinstance(value, tuple):
            return listed(map(self.literal, value))
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key!r}: {self.literal(v)}' for key, v in value.items())}}}"
        if isinstance(value, slice):
            return f"slice{self.literal((value.start, value.stop, value.step))}"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if isinstance(value, complex):
            return f"complex{self.literal((value.real, value.imag))}"
        if isinstance(value, torch.device):
            return f"torch.device('{value}')"
        return self.callable_name(value) if callable(value) else repr(value)

    def attribute(self, module: fx.GraphModule, node: fx.Node) -> str:
        value = operator.attrgetter(str(node.target))(module)
        if isinstance(value, torch.Tensor):
            return f"globals()[{self.keep_constant(str(node.target), value)!r}]"
        if not isinstance(value, fx.GraphModule):
            raise NotImplementedError(f"A graph on npu cannot hold a {type(value).__name__}")
        self.count += 1
        name = f"subgraph_{self.count}"
        self.define_graph(name, value, boxed=False)
        return name

    def call(self, node: fx.Node) -> str:
        given = [self.literal(value) for value in node.args]
        if node.target is operator.getitem:
            return f"{_name(node)} = {given[0]}[{given[1]}]"
        given += [f"{key}={self.literal(value)}" for key, value in node.kwargs.items()]
        return f"{_name(node)} = {self.callable_name(node.target)}({', '.join(given)})"

    def define(
        self, head: str, lines: list[tuple[str, list[fx.Node]]], results: Any, first: str = ""
    ) -> None:
        """Each line comes with the values that it names, so that each is dropped after its last."""
        kept: set[fx.Node] = set()
        fx.map_arg(results, kept.add)
        body = [f"return {self.literal(results)}"]
        for line, named in reversed(lines):
            dying = [_name(node) for node in dict.fromkeys(named) if node not in kept]
            kept.update(named)
            body.append(f"{line};  del {', '.join(dying)}" if dying else line)
        self.definitions.append("\n    ".join([head, *filter(None, [first]), *reversed(body)]))

    def define_region(self, region: _Region) -> tuple[str, list[fx.Node]]:
        reads = (given for node in region.nodes for given in node.all_input_nodes)
        inputs = [given for given in dict.fromkeys(reads) if given not in region.members]
        outputs = [node for node in region.nodes if not region.members.issuperset(node.users)]
        self.count += 1
        name = f"region_{self.count}"
        lines = [(self.call(node), [*node.all_input_nodes, node]) for node in region.nodes]
        self.define(f"def {name}_ops({', '.join(map(_name, inputs))}):", lines, tuple(outputs))
        offsets = any(node.target in STRIDE_READERS for node in region.nodes)
        tensors = (tensor for node in [*region.nodes, *inputs] for tensor in tensors_of(node))
        index = next((tensor.device.index for tensor in tensors if is_on_npu(tensor)), 0)
        run = self.define_runner(
            name, f"Region({name}_ops, reads_offsets={offsets}, device={index})"
        )
        # A number in a CPU tensor may change from call to call, so it cannot be part of a plan.
        given = [
            f"{_name(node)}.to('npu:{index}')"
            if any(t.is_cpu for t in tensors_of(node))
            else _name(node)
            for node in inputs
        ]
        line = f"{listed(map(_name, outputs))} = {run}({', '.join(given)})"
        return line, [*inputs, *outputs]

    def define_graph(self, name: str, module: fx.GraphModule, boxed: bool) -> None:
        graph: fx.Graph = module.meta.get(SET_ASIDE, module.graph)
        self.prepare(graph)
        lines = []
        for step in _divide(graph):
            if isinstance(step, _Region):
                lines.append(self.define_region(step))
            elif step.op == "get_attr":
                lines.append((f"{_name(step)} = {self.attribute(module, step)}", [step]))
            else:
                lines.append((self.call(step), [*step.all_input_nodes, step]))
        inputs = [_name(node) for node in graph.find_nodes(op="placeholder")]
        results = results_of(graph)
        if boxed:
            unpack = f"{listed(inputs)} = args;  args.clear()"
            self.define(f"def {name}(args):", lines, list(results), unpack)
        else:
            self.define(f"def {name}({', '.join(inputs)}):", lines, results)

    def write_module(self, module: fx.GraphModule) -> str:
        self.define_graph("call", module, boxed=True)
        imports = "".join(f"import {name}\n" for name in sorted(self.imports))
        parts = [(self.header + imports).rstrip(), *self.preamble(), *self.definitions]
        return "\n\n\n".join(parts) + "\n"
