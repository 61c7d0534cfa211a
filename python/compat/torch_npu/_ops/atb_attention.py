"""The attention ops that a card takes from its ATB library. They write into `out`."""

from itertools import accumulate

import torch
from torch import Tensor

from torch_cairn.npu._task_groups import updatable
from torch_npu._ops.attention_layouts import heads_first
from torch_npu._ops.library import atb_operator
from torch_npu._ops.paged import Attention, Lengths, attend, ends, read_lengths, token_workspace

_PAGED_ARGUMENTS = (
    "Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, int num_heads,"
    " float scale_value, Tensor block_table, Tensor context_lens, Tensor(a!) out"
)


def _tokens(name: str, tensor: Tensor, heads: int) -> Tensor:
    """A view as [1, heads, tokens, width], of a tensor whose heads may be joined."""
    if tensor.dim() == 2:
        return heads_first(name, tensor[None], "BSH", heads)
    return heads_first(
        name, tensor.view(-1, *tensor.shape[2:]) if tensor.dim() == 4 else tensor, "TND", heads
    )


def _check_out(query: Tensor, out: Tensor) -> None:
    if out.dtype != query.dtype:
        raise RuntimeError(f"out should be {query.dtype}, not {out.dtype}")


@atb_operator(f"({_PAGED_ARGUMENTS}, *, Tensor? workspace=None) -> ()")
@updatable
def _npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
    *,
    workspace: Tensor | None = None,
) -> None:
    """One query for each sequence, against caches of [blocks, block size, heads, width]."""
    _check_out(query, out)
    groups = num_kv_heads or num_heads
    lengths = read_lengths("context_lens", context_lens, query)
    attention = Attention(
        _tokens("query", query, num_heads).transpose(0, 2),
        heads_first("key_cache", key_cache, "BSND", groups),
        heads_first("value_cache", value_cache, "BSND", groups),
        scale_value,
        block_table,
        None,
        None,
        False,
        *ends(lengths),
    )
    attend(_tokens("out", out, num_heads).transpose(0, 2), None, attention)


@atb_operator(f"({_PAGED_ARGUMENTS}) -> Tensor")
def _npu_paged_attention_get_workspace(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
) -> Tensor:
    return token_workspace(query)


def _bias(mask: Tensor, lengths: Lengths) -> Tensor:
    """Floats are added to the scores, except that in bfloat16 a card takes 1 to hide a key."""
    if not 2 <= mask.dim() <= 4:
        raise RuntimeError(f"mask needs two to four axes, not shape {tuple(mask.shape)}")
    mask = mask[None, None] if mask.dim() == 2 else mask[:, None] if mask.dim() == 3 else mask
    if mask.dtype != torch.bfloat16:
        return mask
    if not isinstance(lengths, Tensor):
        longest = max([2, *lengths])
        mask = mask[:, :, :longest, :longest]
    return mask.masked_fill(mask > 0, -torch.inf)


def _attend_packed(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor],
    mask: Tensor | None,
    seq_len: Tensor,
    scale: float,
    heads: int,
    groups: int,
) -> None:
    query, key, value, out = tensors
    _check_out(query, out)
    lengths = read_lengths("seq_len", seq_len, query)
    bounds = ends(lengths.cumsum(0) if isinstance(lengths, Tensor) else list(accumulate(lengths)))
    attention = Attention(
        _tokens("query", query, heads),
        _tokens("key", key, groups or heads),
        _tokens("value", value, groups or heads),
        scale,
        None,
        *bounds,
        True,
        *bounds,
        True,
        mask=None if mask is None else _bias(mask, lengths),
    )
    attend(_tokens("out", out, heads), None, attention)


@atb_operator(
    "(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor seq_len, float scale_value,"
    " int num_heads, int num_kv_heads, Tensor(a!) out) -> ()"
)
def _npu_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    """Self-attention of packed sequences, each with the top left corner of the mask."""
    _attend_packed((query, key, value, out), mask, seq_len, scale_value, num_heads, num_kv_heads)


@atb_operator(
    "(Tensor query, Tensor key, Tensor value, Tensor seq_len, float scale_value, int num_heads,"
    " int num_kv_heads, Tensor(a!) out) -> ()"
)
def _npu_flash_attention_unpad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    """The same with no mask."""
    _attend_packed((query, key, value, out), None, seq_len, scale_value, num_heads, num_kv_heads)
