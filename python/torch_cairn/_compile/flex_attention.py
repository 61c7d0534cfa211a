"""Writes `flex_attention` in plain ops, which are then differentiated and fused like any others."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo._trace_wrapped_higher_order_op import mod_index
from torch._higher_order_ops.flex_attention import flex_attention
from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE

from torch_cairn._compile.nodes import is_on_npu
from torch_cairn._compile.uncompiled import nodes_in
from torch_cairn._extensions.flex_attention import autocast


def _over_scores(
    function: Callable[..., Tensor], scores: Tensor, takes_score: bool, buffers: tuple[Any, ...]
) -> Tensor:
    """Calls a function of one score's batch, head, query and key for all of them."""

    def mapped(*point: Tensor) -> Any:
        return function(*point, *buffers)

    own: Callable[..., Tensor] = mapped
    for axis in reversed(range(4)):
        indices = tuple(0 if other == axis else None for other in range(4))
        own = torch.vmap(own, in_dims=(0,) * takes_score + indices)
    positions = (torch.arange(size, device=scores.device) for size in scores.shape)
    return own(*[scores] * takes_score, *positions)


def _in_listed_blocks(
    counts: Tensor, columns: Tensor, block_size: tuple[int, int], scores: Tensor
) -> Tensor:
    """Each row of blocks lists its columns, of which the first `counts` are in use."""
    queries, keys, places = (
        torch.arange(size, device=scores.device) for size in (*scores.shape[2:], columns.shape[-1])
    )
    used = torch.where(places < counts[..., None], columns, -1)
    by_row = (used[..., None] == keys // block_size[1]).any(-2)
    return by_row.index_select(-2, queries // block_size[0])


def _kept(scores: Tensor, block_mask: tuple[Any, ...], buffers: tuple[Any, ...]) -> Tensor:
    """As in a GPU's kernel, the mask's function decides only within the partial blocks."""
    kept = _over_scores(block_mask[-1], scores, False, buffers)
    counts, columns, full_counts, full_columns = block_mask[2:6]
    block_size = block_mask[-3], block_mask[-2]
    if block_size == (_LARGE_SPARSE_BLOCK_SIZE,) * 2:
        return kept
    kept = kept & _in_listed_blocks(counts, columns, block_size, scores)
    if full_counts is None:
        return kept
    return kept | _in_listed_blocks(full_counts, full_columns, block_size, scores)


def _grouped_product(x: Tensor, shared: Tensor) -> Tensor:
    """Several of `x`'s heads may share one of the other's."""
    batch, heads, rows, depth = x.shape
    groups = shared.shape[1]
    product = x.reshape(batch, groups, heads // groups * rows, depth) @ shared
    return product.view(batch, heads, rows, shared.shape[-1])


def _formula(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_buffers: tuple[Any, ...] = (),
    mask_buffers: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the output, and each row's log of its sum and largest score."""
    query, key, value = map(autocast, (query, key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast("npu", enabled=False):
        scores = _grouped_product(query.to(wide), key.to(wide).mT) * scale
        kept = _kept(scores, block_mask, mask_buffers)
        # The first `where` keeps a masked score's gradient finite, whatever the function does.
        scores = _over_scores(score_mod, torch.where(kept, scores, 0), True, score_buffers)
        scores = torch.where(kept, scores.to(wide), -math.inf)
        largest = scores.detach().amax(-1, keepdim=True)
        is_empty = largest == -math.inf
        weights = (scores - torch.where(is_empty, 0, largest)).exp()
        total = torch.where(is_empty, 1, weights.sum(-1, keepdim=True))
        output = (_grouped_product(weights, value.to(wide)) / total).to(query.dtype)
    # The caller expects base 2 of every backend but this one.
    unit = 1 if kernel_options.get("BACKEND") == "FLASH" else math.log2(math.e)
    return _laid_like(output, query), (total.log() + largest)[..., 0] * unit, largest[..., 0] * unit


def _laid_like(output: Tensor, query: Tensor) -> Tensor:
    """Dynamo has traced what follows with the first three axes in the query's order."""
    order = [*sorted(range(3), key=lambda axis: -query.stride()[axis]), 3]
    return output.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def _index_plainly(body: fx.GraphModule) -> None:
    """Dynamo's own indexing has a gradient that only the higher-order op can use."""
    for node in body.graph.nodes:
        if node.target == mod_index:
            node.target = _index
    body.recompile()


def _index(x: Tensor, indices: list[Tensor]) -> Any:
    return torch.ops.aten.index(x, indices) if indices else x


def expand(module: fx.GraphModule) -> None:
    """Changes a graph of Dynamo's."""
    for node in nodes_in(module):
        if node.target is flex_attention and is_on_npu(node.meta["example_value"][0]):
            owner: Any = node.graph.owning_module
            for given in node.all_input_nodes:
                if given.op == "get_attr" and isinstance(
                    body := getattr(owner, str(given.target)), fx.GraphModule
                ):
                    _index_plainly(body)
            node.target = _formula
            owner.recompile()
