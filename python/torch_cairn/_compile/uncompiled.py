"""Runs a graph of Dynamo's op by op, where compiling it would change its meaning."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch._logging._internal import getArtifactLogger
from torch._ops import OpOverload, OpOverloadPacket

from torch_cairn import npu
from torch_cairn._compile import user_kernels

_log = getArtifactLogger("torch._inductor.compile_fx", "perf_hints")

_storage_id: Callable[[Tensor], int] = vars(torch._C)["_storage_id"]

_OVERLAP = "it writes an input that shares memory with another"


class CannotCompile(Exception):
    """The message says why."""


def nodes_in(module: fx.GraphModule) -> list[fx.Node]:
    """Those of higher-order ops' bodies too."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def _stream_of(node: fx.Node) -> int | None:
    index: int | None = node.meta.get("custom", {}).get("stream")
    return index


def _is_written(node: object) -> bool:
    """Whether the graph writes to the node's storage, at any point."""
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return isinstance(value, Tensor) and not value.is_inference() and value._version > 0


def _are_apart(tensors: list[Tensor]) -> bool:
    if not all(tensor.is_contiguous() and tensor.dtype == tensors[0].dtype for tensor in tensors):
        return False
    spans = sorted((tensor.storage_offset(), tensor.numel()) for tensor in tensors)
    return all(start + size <= later for (start, size), (later, _) in itertools.pairwise(spans))


class _Inputs:
    """Which of a graph's inputs are tensors, and which of those it writes."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        nodes = module.graph.find_nodes(op="placeholder")
        self.tensors = [
            place
            for place, example in enumerate(examples)
            if type(example) in (Tensor, torch.nn.Parameter) and example.layout == torch.strided
        ]
        self.written = {place for place in self.tensors if _is_written(nodes[place])}

    def overlap(self, arguments: Sequence[Any]) -> bool:
        """Whether a written one may share memory with another."""
        storages = [_storage_id(arguments[place]) for place in self.tensors]
        if len(set(storages)) == len(storages):
            return False
        groups = defaultdict(list)
        for place, storage in zip(self.tensors, storages, strict=True):
            groups[storage].append(place)
        return not all(
            len(group) == 1
            or self.written.isdisjoint(group)
            or _are_apart([arguments[place] for place in group])
            for group in groups.values()
        )


def _addresses_storage(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    return node.op.startswith("call") and name.startswith(("as_strided", "fill_diagonal_"))


def check(module: fx.GraphModule, examples: Sequence[Any]) -> None:
    for node in nodes_in(module):
        user_kernels.count_writes(node)
    if _Inputs(module, examples).overlap(examples):
        raise CannotCompile(_OVERLAP)
    for node in nodes_in(module):
        is_op = isinstance(node.target, OpOverload | OpOverloadPacket)
        if (is_op and str(node.target).startswith("streams.")) or _stream_of(node) is not None:
            raise CannotCompile("it uses streams or events")
        # A write is compiled as making a new tensor, which need not have the old one's layout.
        if _addresses_storage(node) and any(map(_is_written, node.all_input_nodes)):
            raise CannotCompile("as_strided reads a storage that is written")


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        # A tensor that another stream still reads must not be freed sooner than in eager mode.
        uses_streams = any(_stream_of(node) is not None for node in module.graph.nodes)
        super().__init__(module, garbage_collect_values=not uses_streams)
        self.extra_traceback = False

    def run_node(self, n: fx.Node) -> Any:
        index = _stream_of(n)
        with npu.stream(None if index is None else get_external_object_by_index(index)):
            return super().run_node(n)


def op_by_op(module: fx.GraphModule, reason: object) -> Callable[..., Any]:
    _log.info("A graph on npu is not compiled, because %s", reason)
    return lambda *arguments: _Interpreter(module).run(*arguments)


def unless_inputs_overlap(
    compiled: Callable[..., Any], module: fx.GraphModule, examples: Sequence[Any]
) -> Callable[..., Any]:
    """Neither Dynamo's guards nor Inductor's caches tell inputs that overlap from others."""
    inputs = _Inputs(module, examples)
    if not inputs.written:
        return compiled

    @functools.wraps(compiled)
    def run(*arguments: Any) -> Any:
        chosen = op_by_op(module, _OVERLAP) if inputs.overlap(arguments) else compiled
        return chosen(*arguments)

    return run
