"""What a card's schemas promise for all of its ops: keywords, dtype arguments and dense results."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_npu

both_names = pytest.mark.parametrize("names", [torch_npu, torch.ops.npu], ids=["module", "ops"])


@both_names
@pytest.mark.parametrize("keyword", ["self", "input"])
def test_the_first_argument_is_self_or_input(names, keyword):
    x = torch.randn(2, 4)
    first, ones = {keyword: x.npu()}, torch.ones(4, device="npu")
    results = [
        names.npu_rms_norm(**first, gamma=ones, epsilon=0.0)[0],
        names.npu_swiglu(**first),
        names.npu_rotary_mul(**first, r1=2 * ones, r2=0 * ones),
        names.npu_quantize(**first, scales=ones / 8, zero_points=None, dtype=torch.qint8),
    ]
    expected = [
        x / x.square().mean(1, keepdim=True).sqrt(),
        x[:, :2] * x[:, :2].sigmoid() * x[:, 2:],
        2 * x,
        (8 * x).round().to(torch.int8),
    ]
    torch.testing.assert_close(results, expected, check_device=False)


@both_names
def test_grouped_matmul_takes_none_for_its_modes(names):
    x, weight, ends = torch.randn(3, 4), torch.randn(2, 4, 5), torch.tensor([1, 3])
    parts = names.npu_grouped_matmul(
        [x.npu()], [weight.npu()], group_list=ends.npu(), split_item=None, group_list_type=None
    )
    torch.testing.assert_close(parts, [x[:1] @ weight[0], x[1:] @ weight[1]], check_device=False)


@both_names
def test_attention_takes_the_dtypes_that_its_tensors_have(names):
    attend, x = names.npu_fused_infer_attention_score_v2, torch.randn(1, 1, 8).bfloat16().npu()
    dtypes = {"query_dtype": x.dtype, "key_dtype": torch_npu.bfloat16, "out_dtype": x.dtype}
    assert torch.equal(attend(x, x, x, **dtypes)[0], x)
    with pytest.raises(NotImplementedError, match="value_dtype"):
        attend(x, x, x, value_dtype=torch_npu.hifloat8)


@pytest.mark.parametrize(
    "call",
    [
        torch_npu.npu_geglu,
        torch_npu.npu_gelu_mul,
        torch_npu.npu_gelu,
        torch_npu.npu_fast_gelu,
        torch_npu.npu_silu,
        torch_npu.npu_clipped_swiglu,
        lambda x: torch_npu.npu_moe_gating_top_k(x, 2, norm_type=1),
        lambda x: torch_npu.npu_add_rms_norm_dynamic_quant(x, x, x[0]),
    ],
)
def test_a_transposed_input_gives_dense_results(call):
    x = torch.randn(8, 3, device="npu").t()
    results = call(x)
    assert all(own.is_contiguous() for own in tree_leaves(results))
    torch.testing.assert_close(results, call(x.contiguous()))
