"""Turns Inductor's post-grad graph into one whose every node can simply be called."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._inductor import inductor_prims
from torch._prims import rng_prims
from torch.utils._pytree import tree_leaves

from torch_cairn._compile import copies, helpers, inplace, layouts, rng
from torch_cairn._compile.nodes import is_on_npu, value_of

aten = torch.ops.aten

# Inductor's own prims, which it only ever lowers.
_PRIMS: dict[Any, Callable[..., Any]] = {
    inductor_prims.seed: helpers.seed,
    inductor_prims.seeds: helpers.seeds,
    inductor_prims.lookup_seed: operator.getitem,
    inductor_prims.random: helpers.random,
    inductor_prims.randint: helpers.randint,
    inductor_prims.fma: helpers.fma,
    inductor_prims._low_memory_max_pool_with_offsets: helpers.max_pool,
    inductor_prims._low_memory_max_pool_offsets_to_indices: helpers.max_pool_indices,
}

_CHECKPOINTING: dict[Any, Callable[..., Any]] = {
    rng_prims.run_and_save_rng_state: rng.run_and_save_rng_state,
    rng_prims.run_with_rng_state: rng.run_with_rng_state,
}

# What Inductor's lowering patterns leave in the graph, by name.
_PATTERNS: dict[str, Callable[..., Any]] = {
    "mm_plus_mm": helpers.mm_plus_mm,
    "cat_slice_cat": helpers.cat_slice_cat,
}

# transformers compiles these in the place of `_grouped_mm` unless the weights are bfloat16. They
# read the groups' ends on the host, which would split the region and stop a capture.
_CUSTOM_OPS: dict[str, Callable[..., Any]] = {
    "transformers.grouped_mm_fallback.default": helpers.grouped_mm,
    "transformers.grouped_mm_fallback_backward.default": helpers.grouped_mm_backward,
}


def _replace_custom_op(node: fx.Node) -> None:
    if str(node.target) in _CUSTOM_OPS:
        x = value_of(node.args[0])
        if is_on_npu(x) and x.dtype in (torch.float32, torch.bfloat16, torch.float16):
            node.target = _CUSTOM_OPS[str(node.target)]


def _replace_inductor_only(node: fx.Node) -> None:
    if hasattr(node.target, "_inductor_lowering_function"):
        name = getattr(node.target, "__name__", "")
        if name not in _PATTERNS:
            raise NotImplementedError(f"Inductor's {name} cannot share a graph with npu tensors")
        node.target = _PATTERNS[name]
    if node.target in _CHECKPOINTING and any(map(is_on_npu, tree_leaves(value_of(node)))):
        node.target = _CHECKPOINTING[node.target]
    node.target = _PRIMS.get(node.target, node.target)


def _multiply_by_exact_reciprocal(node: fx.Node) -> None:
    if node.target not in (aten.div.Tensor, aten.div.Scalar) or not is_on_npu(value_of(node)):
        return
    dividend, divisor = node.args
    if not isinstance(divisor, int | float) or not value_of(node).is_floating_point():
        return
    fraction, exponent = math.frexp(divisor)
    if abs(fraction) == 0.5 and abs(exponent - 1) <= 126:
        node.target, node.args = aten.mul.Tensor, (dividend, 1 / divisor)


def _keep_uniform_below_one(node: fx.Node) -> None:
    """Inductor draws in float32 and then rounds, which can give 1."""
    if node.target is torch.ops.prims.convert_element_type.default:
        drawn, dtype = node.args
        is_draw = isinstance(drawn, fx.Node) and drawn.target is helpers.random
        if is_draw and drawn.args[2] == "rand" and dtype in (torch.float16, torch.bfloat16):  # type: ignore[union-attr]
            node.target = helpers.narrow_uniform


def _name_device(node: fx.Node) -> None:
    """A bare "npu" means the device that was current when the op was traced."""
    if node.kwargs.get("device") == torch.device("npu") and is_on_npu(value_of(node)):
        node.update_kwarg("device", value_of(node).device)


def _unpack(node: fx.Node, maker: fx.Node, index: int) -> None:
    """Several results are unpacked at once, so that only tensors and numbers cross regions."""
    maker.append(node)
    name = getattr(maker.target, "_opname", "")
    if name.startswith("_foreach_") and name.endswith("_"):
        # Once it is in place, it returns nothing.
        node.target, node.args = helpers.unchanged, (maker.args[0][index],)  # type: ignore[index]


def prepare(module: fx.GraphModule) -> None:
    graph = module.graph
    inplace.reinplace(module)
    copies.drop_needless(graph)
    for node in list(graph.nodes):
        if node.op == "call_function":
            _replace_inductor_only(node)
            _replace_custom_op(node)
            _multiply_by_exact_reciprocal(node)
            _keep_uniform_below_one(node)
            _name_device(node)
        if node.target is operator.getitem and isinstance(value_of(node.args[0]), tuple | list):
            _unpack(node, *node.args)
    layouts.keep_layouts(graph)
