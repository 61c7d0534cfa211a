"""The fused ops under their other names, in `torch.ops.npu`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

_SCHEMAS = [
    "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)",
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-6)"
    " -> (Tensor, Tensor, Tensor)",
    "npu_swiglu(Tensor input, int dim=-1) -> Tensor",
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor",
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,"
    " Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1.,"
    " float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,"
    " int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None,"
    " int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    " bool sync=False, str softmax_layout='')"
    " -> (Tensor, Tensor, Tensor, Tensor, int, int, SymInt)",
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None,"
    " Tensor? group_list=None, int split_item=0, int? group_type=None, int group_list_type=0)"
    " -> Tensor[]",
    "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None,"
    " bool padded_mode=False) -> (Tensor, Tensor)",
    "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None,"
    " bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
]

_library = torch.library.Library("npu", "FRAGMENT")


def define(functions: Mapping[str, Callable[..., Any]]) -> None:
    for schema in _SCHEMAS:
        name = _library.define(schema)
        _library.impl(name, functions[name], "CompositeImplicitAutograd")
