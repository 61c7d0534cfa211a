"""Writes each group's part of the output code: its kernels, and the function that launches them."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.utils import Placeholder, convert_shape_to_inductor
from torch._logging._internal import getArtifactLogger

from torch_cairn import _C
from torch_cairn._compile.nodes import results_of, value_of
from torch_cairn._compile.source import Defined, Writer, listed
from torch_cairn._compile.triton_codegen import groups, lowering

_log = getArtifactLogger("torch._inductor.compile_fx", "perf_hints")

_HEADER = """\
# Each region is traced once for each layout of its arguments. A call is then one task on the
# current stream, which runs its Triton kernels and its native ops.
import math
import torch
from torch._C._dynamo.guards import _reinterpret_tensor as reinterpret_tensor
from torch_cairn._compile import accuracy, helpers
from torch_cairn._compile.region import Region
from torch_cairn._compile.triton_codegen.kernels import AsyncCompile
"""


def _layout(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.shape, value.stride()
    return value


def _strides(value: torch.Tensor) -> str:
    return listed(map(pexpr, convert_shape_to_inductor(value.stride())))


def _between(known: dict[fx.Node, str], wanted: list[fx.Node]) -> list[fx.Node]:
    """The nodes that give the wanted values from the known ones, with those of these they read."""
    found, waiting = set(), list(wanted)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if node in known else node.all_input_nodes
    return sorted(found)


class TritonWriter(Writer):
    header = _HEADER

    def __init__(self, keep_constant: Callable[[str, torch.Tensor], str]) -> None:
        super().__init__(keep_constant)
        self.is_checked = _C.accuracy_tolerances() is not None
        self.kernels: dict[str, str] = {}  # each source's name
        # A model's layers have equal groups, which are lowered once.
        self.functions: dict[str, tuple[Defined, list[str]] | None] = {}

    def prepare(self, graph: fx.Graph) -> None:
        groups.replace_all(graph, self.function_for)

    def define_runner(self, name: str, region: str) -> str:
        """As in stock Inductor's code, only a kernel is launched by `.run`."""
        self.definitions.append(f"{name} = {region}.run")
        return name

    def preamble(self) -> list[str]:
        kernels = [
            f"{name} = async_compile.triton({name!r}, r'''\n"
            f"{source.replace(str(Placeholder.KERNEL_NAME), name)}''')"
            for source, name in self.kernels.items()
        ]
        return ["async_compile = AsyncCompile()", *kernels, "async_compile.wait()"]

    def name_kernel(self, stem: str, source: str) -> str:
        return self.kernels.setdefault(source, f"{stem}_{len(self.kernels)}")

    def function_for(self, group: groups.Group) -> tuple[Defined, list[str]] | None:
        graph = lowering.extract(group)
        key = f"{graph} {[_layout(value_of(node)) for node in graph.nodes]}"
        if key not in self.functions:
            lowered = lowering.lower(graph, self.name_kernel)
            if lowered is None:
                _log.info("Inductor has no Triton code for these ops, which stay native: %s", graph)
            self.functions[key] = self._define_function(graph, lowered) if lowered else None
        return self.functions[key]

    def _define_reference(self, name: str, nodes: list[fx.Node], given: Any, results: Any) -> None:
        lines = [(self.call(node), []) for node in nodes if node not in given]  # type: ignore[var-annotated]
        self.define(f"def {name}({', '.join(map(self.literal, given))}):", lines, tuple(results))

    def _checked(self, name: str, inputs: list[fx.Node], lines: list[Any]) -> Iterator[str]:
        """A kernel that only leaves partial results is checked with the one that finishes them."""
        known, kernels = {node: node.name for node in inputs}, []
        for number, line in enumerate(lines):
            yield getattr(line, "line", line)
            if not isinstance(line, lowering.Launch):
                continue
            kernels.append(line.kernel)
            values = {node: buffer for node, buffer in line.values.items() if node not in known}
            if values:
                nodes, reference = _between(known, list(values)), f"{name}_graph_{number}"
                given = [node for node in nodes if node in known]
                self._define_reference(reference, nodes, given, values)
                buffers = f"{listed(map(known.__getitem__, given))}, {listed(values.values())}"
                yield f"accuracy.check_kernel({' and '.join(kernels)!r}, {reference}, {buffers})"
                known, kernels = known | values, []

    def _define_function(
        self, graph: fx.Graph, lowered: lowering.Lowered
    ) -> tuple[Defined, list[str]]:
        name, inputs = f"fused_{len(self.functions)}", graph.find_nodes(op="placeholder")
        body = [
            f"{node.name} = helpers.strided({node.name}, {_strides(value)}, '{value.device}')"
            for node in inputs
            if isinstance(value := value_of(node), torch.Tensor)
        ]
        if self.is_checked:
            body += self._checked(name, inputs, lowered.lines)
            nodes = [node for node in graph.nodes if node.op == "call_function"]
            self._define_reference(f"{name}_graph", nodes, inputs, results_of(graph))
        else:
            body += [getattr(line, "line", line) for line in lowered.lines]
        body.append(f"return {listed(lowered.results)}")
        symbols = sorted(set(re.findall(r"\bs\d+\b", "\n".join(body))))
        head = f"def {name}({', '.join([*(node.name for node in inputs), *symbols])}):"
        if self.is_checked:
            head = f"@accuracy.checked_against({name}_graph)\n{head}"
        self.definitions.append("\n    ".join([head, *body]))
        return Defined(name), symbols
