"""`npu_fused_infer_attention_score` and its `_v2`, each with an `out` form and a workspace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_cairn._quantization.foreign.encodings import Dtype, check_stored_as, dtype_in
from torch_cairn.npu._task_groups import updatable
from torch_npu._missing import refuse_given
from torch_npu._ops.attention_layouts import UNBOUNDED
from torch_npu._ops.infer_call import Antiquant, GivenLengths, InferCall, run, split_antiquant
from torch_npu._ops.library import Function, operator
from torch_npu._ops.paged import token_workspace

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None,"
    " SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None,"
    " Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None,"
    " Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? antiquant_scale=None,"
    " Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None,"
    " Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None,"
    " Tensor? value_antiquant_offset=None, Tensor? block_table=None,"
    " Tensor? query_padding_size=None, Tensor? kv_padding_size=None,"
    " Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None,"
    " SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None,"
    " Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0,"
    " int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout='BSH',"
    " int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0,"
    " int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0,"
    " bool softmax_lse_flag=False"
)
_ARGUMENTS_V2 = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, Tensor? key_rope=None,"
    " Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None,"
    " SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None, Tensor? dequant_scale_query=None,"
    " Tensor? dequant_scale_key=None, Tensor? dequant_offset_key=None,"
    " Tensor? dequant_scale_value=None, Tensor? dequant_offset_value=None,"
    " Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None,"
    " Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? learnable_sink=None,"
    " int num_query_heads=1, int num_key_value_heads=0, float softmax_scale=1.0,"
    " int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout='BSH',"
    " int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0,"
    " int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False,"
    " int? query_dtype=None, int? key_dtype=None, int? value_dtype=None,"
    " int? query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None,"
    " int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None,"
    " int? dequant_scale_key_dtype=None, int? dequant_scale_value_dtype=None,"
    " int? dequant_scale_key_rope_dtype=None, int? out_dtype=None"
)


def _with_out_form(arguments: str) -> Callable[[Function], Function]:
    """The function takes `workspace` and `out`, so it serves as its own `out` form."""

    def define(function: Function) -> Function:
        results = "-> (Tensor, Tensor)"
        operator(f"({arguments}) {results}")(function)
        operator(f".out({arguments}, Tensor? workspace=None, Tensor(a!)[] out) {results}")(function)
        vars(function).update(default=function, out=function)
        return function

    return define


def _results(
    call: InferCall, wants_lse: bool, out: Sequence[Tensor] | None
) -> tuple[Tensor, Tensor]:
    results = run(call, wants_lse, out)
    if len(results) == 1:
        return results[0], results[0].new_zeros(1, dtype=torch.float32)
    return results[0], results[1]


@_with_out_form(_ARGUMENTS)
@updatable
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: GivenLengths = None,
    actual_seq_lengths_kv: GivenLengths = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: GivenLengths = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
    workspace: Tensor | None = None,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention for prefill and decoding. True in `atten_mask` means masked.

    Returns the output and softmax_lse. `inner_precise` and `workspace` change nothing here.
    """
    refuse_given(
        "npu_fused_infer_attention_score",
        dequant_scale1=dequant_scale1,
        quant_scale1=quant_scale1,
        dequant_scale2=dequant_scale2,
        key_rope_antiquant_scale=key_rope_antiquant_scale,
    )
    keys = Antiquant(key_antiquant_scale, key_antiquant_offset, key_antiquant_mode)
    values = Antiquant(value_antiquant_scale, value_antiquant_offset, value_antiquant_mode)
    if keys.scale is None and (antiquant_scale is not None or antiquant_offset is not None):
        keys, values = split_antiquant(antiquant_scale, antiquant_offset, antiquant_mode)
    call = InferCall(
        query,
        key,
        value,
        input_layout,
        num_heads,
        num_key_value_heads,
        scale,
        query_lengths=actual_seq_lengths,
        key_lengths=actual_seq_lengths_kv,
        mask=atten_mask,
        bias=pse_shift,
        sparse_mode=sparse_mode,
        before=pre_tokens,
        after=next_tokens,
        table=block_table,
        block_size=block_size,
        query_rope=query_rope,
        key_rope=key_rope,
        key_antiquant=keys,
        value_antiquant=values,
        out_scale=quant_scale2,
        out_offset=quant_offset2,
        query_padding=query_padding_size,
        key_padding=kv_padding_size,
        key_prefix=key_shared_prefix,
        value_prefix=value_shared_prefix,
        prefix_length=actual_shared_prefix_len,
    )
    return _results(call, softmax_lse_flag, out)


@_with_out_form(_ARGUMENTS_V2)
@updatable
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: GivenLengths = None,
    actual_seq_kvlen: GivenLengths = None,
    block_table: Tensor | None = None,
    dequant_scale_query: Tensor | None = None,
    dequant_scale_key: Tensor | None = None,
    dequant_offset_key: Tensor | None = None,
    dequant_scale_value: Tensor | None = None,
    dequant_offset_value: Tensor | None = None,
    dequant_scale_key_rope: Tensor | None = None,
    quant_scale_out: Tensor | None = None,
    quant_offset_out: Tensor | None = None,
    quant_scale_p: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    query_dtype: Dtype | None = None,
    key_dtype: Dtype | None = None,
    value_dtype: Dtype | None = None,
    query_rope_dtype: Dtype | None = None,
    key_rope_dtype: Dtype | None = None,
    key_shared_prefix_dtype: Dtype | None = None,
    value_shared_prefix_dtype: Dtype | None = None,
    dequant_scale_query_dtype: Dtype | None = None,
    dequant_scale_key_dtype: Dtype | None = None,
    dequant_scale_value_dtype: Dtype | None = None,
    dequant_scale_key_rope_dtype: Dtype | None = None,
    out_dtype: Dtype | None = None,
    workspace: Tensor | None = None,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The same under other names, with `learnable_sink`: a score for each head's extra key."""
    name = "npu_fused_infer_attention_score_v2"
    refuse_given(
        name,
        dequant_scale_query=dequant_scale_query,
        dequant_scale_key_rope=dequant_scale_key_rope,
        quant_scale_p=quant_scale_p,
    )
    for argument, given, tensor in (
        ("query_dtype", query_dtype, query),
        ("key_dtype", key_dtype, key),
        ("value_dtype", value_dtype, value),
        ("query_rope_dtype", query_rope_dtype, query_rope),
        ("key_rope_dtype", key_rope_dtype, key_rope),
        ("dequant_scale_key_dtype", dequant_scale_key_dtype, dequant_scale_key),
        ("dequant_scale_value_dtype", dequant_scale_value_dtype, dequant_scale_value),
    ):
        if tensor is not None:
            check_stored_as(name, argument, given, tensor)
    dtype_in(name, "out_dtype", out_dtype, query.dtype if quant_scale_out is None else torch.int8)
    call = InferCall(
        query,
        key,
        value,
        input_layout,
        num_query_heads,
        num_key_value_heads,
        softmax_scale,
        query_lengths=actual_seq_qlen,
        key_lengths=actual_seq_kvlen,
        mask=atten_mask,
        bias=pse_shift,
        sparse_mode=sparse_mode,
        before=pre_tokens,
        after=next_tokens,
        table=block_table,
        block_size=block_size,
        query_rope=query_rope,
        key_rope=key_rope,
        sinks=learnable_sink,
        key_antiquant=Antiquant(dequant_scale_key, dequant_offset_key, key_quant_mode),
        value_antiquant=Antiquant(dequant_scale_value, dequant_offset_value, value_quant_mode),
        out_scale=quant_scale_out,
        out_offset=quant_offset_out,
    )
    return _results(call, return_softmax_lse, out)


@operator(f"({_ARGUMENTS}) -> Tensor")
def _npu_fused_infer_attention_score_get_max_workspace(
    query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Tensor:
    return token_workspace(query)


@operator(f"({_ARGUMENTS_V2}) -> Tensor")
def _npu_fused_infer_attention_score_v2_get_max_workspace(
    query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Tensor:
    return token_workspace(query)
