"""Launches of users' own Triton kernels inside a compiled graph.

The output code calls the user's kernel object itself, so it means nothing to another process, and
such a graph stays out of Inductor's caches.
"""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops import triton_kernel_wrap as stock
from torch._subclasses.fake_tensor import is_fake

from torch_cairn._compile import accuracy, helpers

FUNCTIONAL = stock.triton_kernel_wrapper_functional
_MUTATING = stock.triton_kernel_wrapper_mutation


@dataclass(frozen=True)
class _Launch:
    configs: list[Any]  # an autotuner's
    options: dict[str, Any]  # what finds the kernel and its constants in PyTorch's table
    written: list[str]


_launches: dict[str, _Launch] = {}


@fx.has_side_effect
def launch(key: str, grids: list[Any], arguments: dict[str, Any]) -> None:
    """There is one grid, or one for each of an autotuner's configurations."""
    if any(map(is_fake, arguments.values())):
        return
    if key not in _launches:
        raise RuntimeError(f"Code that launches a Triton kernel ({key}) must be compiled again")
    found = _launches[key]

    def grid_of_config(given: dict[str, Any]) -> Any:
        pairs = zip(found.configs, grids, strict=True)
        fitting = [pair for pair in pairs if pair[0].kwargs.items() <= given.items()]
        return max(fitting, key=lambda pair: len(pair[0].kwargs))[1]

    def run(given: dict[str, Any]) -> None:
        grid = grids[0] if len(grids) == 1 else grid_of_config
        stock.triton_kernel_wrapper_mutation_dense(grid=[grid], kwargs=given, **found.options)

    accuracy.run_on_device(run, arguments)


def _launch_of(node: Any) -> _Launch:
    return _launches[node.args[0]]


def written_by(node: Any) -> list[fx.Node]:
    return [node.args[2][name] for name in _launch_of(node).written]


def is_tuned(node: fx.Node) -> bool:
    """An autotuner times its configurations, which it cannot do while a region is traced."""
    return len(_launch_of(node).configs) > 1


def are_in(module: fx.GraphModule) -> bool:
    parts = (part for part in module.modules() if isinstance(part, fx.GraphModule))
    return any(n.target in (FUNCTIONAL, _MUTATING) for part in parts for n in part.graph.nodes)


def count_writes(node: Any) -> None:
    """Dynamo's example of a tensor counts every write to it, except a kernel's."""
    if node.target is not _MUTATING:
        return
    given = node.kwargs
    examples: Any = fx.map_arg(given["kwargs"], lambda argument: argument.meta["example_value"])
    where = given["kernel_idx"], given["constant_args_idx"]
    for name in stock.get_mutated_tensors(*where, examples, given["tma_descriptor_metadata"]):
        torch.autograd.graph.increment_version(examples[name])


def _copy_before(node: fx.Node, source: fx.Node) -> fx.Node:
    with node.graph.inserting_before(node):
        copy = node.graph.call_function(helpers.copy_with_strides, (source,))
    value: Tensor = source.meta["val"]
    with value.fake_mode:  # type: ignore[attr-defined]
        copy.meta["val"] = value.new_empty_strided(value.shape, value.stride())
    return copy


def copy_inputs(node: Any, is_overwritten: Callable[[fx.Node], bool]) -> None:
    """Inductor drops a copy that keeps a kernel's input apart from its output."""
    arguments = dict(node.args[2])
    for name, given in arguments.items():
        is_input = isinstance(given, fx.Node) and name not in _launch_of(node).written
        if is_input and is_overwritten(given):
            arguments[name] = _copy_before(node, given)
    node.update_arg(2, arguments)


def make_launch(node: Any, written: list[str]) -> None:
    """Turns a functional launch into one that writes, to copies where it may not be in place."""
    options = dict(node.kwargs)
    grids, arguments = options.pop("grid"), dict(options.pop("kwargs"))
    for name in options.pop("tensors_to_clone"):
        arguments[name] = _copy_before(node, arguments[name])
    for result in list(node.users):
        result.replace_all_uses_with(arguments[result.args[1]])
        node.graph.erase_node(result)
    kernel: Any = stock.get_kernel(options["kernel_idx"])
    key = f"{vars(kernel).get('base_fn', kernel).__name__} {uuid.uuid4().hex}"
    _launches[key] = _Launch(getattr(kernel, "configs", []), options, written)
    node.target, node.args, node.kwargs = launch, (key, grids, arguments), {}
    node.meta["val"] = None
