"""Collectives whose ranks have unequal shares of the first axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed

from torch_cairn._hccl import is_hccl_available

__all__ = ["all_gather_into_tensor_uneven", "is_hccl_available", "reduce_scatter_tensor_uneven"]


def _shares(
    whole: torch.Tensor, own: torch.Tensor, sizes: Sequence[int] | None, group: Any
) -> tuple[torch.Tensor, ...]:
    ranks = distributed.get_world_size(group)
    sizes = list(sizes or [len(whole) // ranks] * ranks)
    if len(sizes) != ranks:
        raise RuntimeError(f"Number of tensor splits not equal to group size: {sizes} for {ranks}")
    if sum(sizes) != len(whole):
        raise RuntimeError(f"Split sizes doesn't match total dim 0 size: {sizes} for {len(whole)}")
    shares: tuple[torch.Tensor, ...] = whole.detach().split(sizes)
    wanted = shares[distributed.get_rank(group)]
    if (own.numel(), own.dtype) != (wanted.numel(), wanted.dtype):
        raise RuntimeError(
            f"This rank's share is {list(wanted.shape)} in {wanted.dtype}, "
            f"but its tensor is {list(own.shape)} in {own.dtype}"
        )
    return shares


def _finished(works: list[Any], async_op: bool) -> Any:
    """A group's collectives run in order, so waiting for the last waits for them all."""
    if async_op:
        return works[-1]
    for work in works:
        work.wait()
    return None


def all_gather_into_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    if distributed.get_rank(group) < 0:
        return None
    shares = _shares(output, input, output_split_sizes, group)
    own = shares[distributed.get_rank(group)]
    own.copy_(input.detach().reshape(own.shape))
    works = [
        distributed.broadcast(share, group=group, async_op=True, group_src=rank)
        for rank, share in enumerate(shares)
    ]
    return _finished(works, async_op)


def reduce_scatter_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = distributed.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    own = distributed.get_rank(group)
    if own < 0:
        return None
    # Reducing may overwrite the tensor of any rank.
    parts = [
        output.detach().copy_(share.reshape(output.shape))
        if rank == own
        else share.clone(memory_format=torch.contiguous_format)
        for rank, share in enumerate(_shares(input, output, input_split_sizes, group))
    ]
    works = [
        distributed.reduce(part, op=op, group=group, async_op=True, group_dst=rank)
        for rank, part in enumerate(parts)
    ]
    return _finished(works, async_op)
