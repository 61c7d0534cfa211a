"""The older ops for prefill and for decoding, and the merging of partial results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._missing import refuse_given
from torch_npu._ops.attention_layouts import UNBOUNDED
from torch_npu._ops.checks import check_floats, check_shape
from torch_npu._ops.infer_call import GivenLengths, InferCall, run, split_antiquant
from torch_npu._ops.library import operator
from torch_npu._ops.programs import widened


@operator(
    "(Tensor query, Tensor key, Tensor value, *, Tensor? padding_mask=None,"
    " Tensor? atten_mask=None, Tensor? pse_shift=None, SymInt[]? actual_seq_lengths=None,"
    " Tensor? deq_scale1=None, Tensor? quant_scale1=None, Tensor? deq_scale2=None,"
    " Tensor? quant_scale2=None, Tensor? quant_offset2=None, int num_heads=1,"
    " float scale_value=1.0, int pre_tokens=2147483647, int next_tokens=0, str input_layout='BSH',"
    " int num_key_value_heads=0, SymInt[]? actual_seq_lengths_kv=None,"
    " int sparse_mode=0) -> Tensor"
)
def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: GivenLengths = None,
    deq_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    deq_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: GivenLengths = None,
    sparse_mode: int = 0,
) -> Tensor:
    """Attention for prefill. With a mask, the default `next_tokens` also makes it causal."""
    refuse_given(
        "npu_prompt_flash_attention",
        padding_mask=padding_mask,
        deq_scale1=deq_scale1,
        quant_scale1=quant_scale1,
        deq_scale2=deq_scale2,
    )
    call = InferCall(
        query,
        key,
        value,
        input_layout,
        num_heads,
        num_key_value_heads,
        scale_value,
        query_lengths=actual_seq_lengths,
        key_lengths=actual_seq_lengths_kv,
        mask=atten_mask,
        bias=pse_shift,
        sparse_mode=sparse_mode,
        before=pre_tokens,
        after=next_tokens,
        out_scale=quant_scale2,
        out_offset=quant_offset2,
        may_be_step=False,
    )
    return run(call, False, None)[0]


@operator(
    "(Tensor query, Tensor key, Tensor value, *, Tensor? padding_mask=None,"
    " Tensor? atten_mask=None, Tensor? pse_shift=None, SymInt[]? actual_seq_lengths=None,"
    " Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? block_table=None,"
    " Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None,"
    " Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? kv_padding_size=None,"
    " int num_heads=1, float scale_value=1.0, str input_layout='BSH', int num_key_value_heads=0,"
    " int block_size=0, int inner_precise=1) -> Tensor"
)
def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: GivenLengths = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> Tensor:
    """Attention for decoding. Here `actual_seq_lengths` counts each sequence's keys."""
    refuse_given(
        "npu_incre_flash_attention",
        padding_mask=padding_mask,
        dequant_scale1=dequant_scale1,
        quant_scale1=quant_scale1,
        dequant_scale2=dequant_scale2,
    )
    # A card takes float32 scales to be one for each token.
    by_token = (
        antiquant_scale is not None
        and antiquant_scale.dim() == 3
        and antiquant_scale.dtype == torch.float32 != query.dtype
    )
    keys, values = split_antiquant(antiquant_scale, antiquant_offset, int(by_token))
    call = InferCall(
        query,
        key,
        value,
        input_layout,
        num_heads,
        num_key_value_heads,
        scale_value,
        key_lengths=actual_seq_lengths,
        mask=atten_mask,
        bias=pse_shift,
        table=block_table,
        block_size=block_size,
        key_antiquant=keys,
        value_antiquant=values,
        out_scale=quant_scale2,
        out_offset=quant_offset2,
        key_padding=kv_padding_size,
    )
    return run(call, False, None)[0]


@operator("(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)")
def npu_attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor]:
    """Merges attention over parts of the keys. `update_type` 1 also gives the merged log-sum-exp.

    A part whose log-sum-exp is infinite, of either sign, had no keys.
    """
    name = "npu_attention_update"
    if update_type not in (0, 1):
        raise RuntimeError(f"{name}: update_type should be 0 or 1, not {update_type}")
    if len(lse) != len(local_out) or len(lse) == 0:
        raise RuntimeError(
            f"{name} needs as many outputs as lse, not {len(local_out)} and {len(lse)}"
        )
    check_floats(name, *lse, *local_out)
    for own, out in zip(lse, local_out, strict=True):
        check_shape(name, "each local_out", out, local_out[0].shape)
        check_shape(name, "each lse", own, out.shape[:-1])
    logs = widened(torch.stack(list(lse)))
    is_empty = logs.isinf()
    logs = logs.masked_fill(is_empty, -torch.inf)
    peak = logs.amax(0).clamp(min=torch.finfo(logs.dtype).min)
    weights = (logs - peak).exp()
    total = weights.sum(0)
    parts = widened(torch.stack(list(local_out))) * (weights / total)[..., None]
    merged = parts.masked_fill(is_empty[..., None], 0).sum(0).to(local_out[0].dtype)
    return merged, peak + total.log() if update_type else peak.new_empty(0)
