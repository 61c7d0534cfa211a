"""The torch_npu distribution."""

import unittest
from contextlib import nullcontext

import pytest
import torch

import torch_npu
from support import no_host_calls, on_cpu, output_of, sample, with_gradients
from torch_npu.testing import common_utils, testcase

HEADS, WIDTH = 4, 8
FROM_BNSD = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


def formula(query, key, value, hidden):
    key, value = (x.repeat_interleave(HEADS // x.shape[-3], -3) for x in (key, value))
    return (query @ key.mT * 0.3).masked_fill(hidden, -torch.inf).softmax(-1) @ value


def token_mask():
    return torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)


@pytest.mark.parametrize("layout", FROM_BNSD)
@pytest.mark.parametrize("pattern", ["none", "given", "top_left", "bottom_right", "band"])
def test_fusion_attention_matches_its_formula(layout, pattern):
    everywhere = torch.ones(5, 9, dtype=torch.bool)
    given = (torch.rand(5, 9) < 0.4).triu(1)
    hidden, options = {
        "none": (~everywhere, {}),
        "given": (given, {"atten_mask": given.npu()}),
        "top_left": (everywhere.triu(1), {"atten_mask": token_mask(), "sparse_mode": 2}),
        "bottom_right": (everywhere.triu(5), {"atten_mask": token_mask(), "sparse_mode": 3}),
        "band": (
            everywhere.triu(6) | everywhere.tril(1),
            {"atten_mask": token_mask(), "sparse_mode": 4, "pre_tockens": 2, "next_tockens": 1},
        ),
    }[pattern]
    arrange = FROM_BNSD[layout]

    def fused(*tensors):
        laid_out = map(arrange, tensors)
        return torch_npu.npu_fusion_attention(*laid_out, HEADS, layout, scale=0.3, **options)[0]

    tensors = sample((2, HEADS, 5, WIDTH)), sample((2, 2, 9, WIDTH)), sample((2, 2, 9, WIDTH))
    with no_host_calls():
        actual = with_gradients(fused)(*(tensor.npu() for tensor in tensors))
    expected = with_gradients(lambda *tensors: arrange(formula(*tensors, hidden)))(*tensors)
    torch.testing.assert_close(on_cpu(actual), expected, atol=1e-4, rtol=1e-4)


def test_packed_sequences_see_only_themselves():
    x = sample((10, HEADS, WIDTH))
    ends = {"actual_seq_qlen": (3, 3, 10), "actual_seq_kvlen": (3, 3, 10), "softmax_layout": "TND"}
    out, peak, total, _, *numbers = torch_npu.npu_fusion_attention(
        *[x.npu()] * 3, HEADS, "TND", atten_mask=token_mask(), sparse_mode=3, scale=0.3, **ends
    )
    hidden = torch.ones(10, 10, dtype=torch.bool).triu(1)
    hidden[3:, :3] = True
    heads = x.transpose(0, 1)
    scores = (heads @ heads.mT * 0.3).masked_fill(hidden, -torch.inf)
    torch.testing.assert_close(out.cpu(), formula(heads, heads, heads, hidden).transpose(0, 1))
    torch.testing.assert_close((peak + total.log())[..., 0].cpu(), scores.logsumexp(-1).t())
    assert numbers == [0, 0, HEADS * (9 + 49)]


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"input_layout": "NSD"}, "input_layout"),
        ({"head_num": 3}, "3 heads"),
        ({"keep_prob": 0}, "keep_prob"),
        ({"sparse_mode": 6}, "sparse_mode"),
        ({"softmax_layout": "TND"}, "softmax_layout"),
        ({"pse": torch.ones(1, requires_grad=True)}, "pse"),
        ({"key": torch.ones(1, HEADS, 2, WIDTH)}, "on cpu"),
    ],
)
def test_what_it_lacks_is_refused(changes, text):
    x = torch.ones(1, HEADS, 2, WIDTH, device="npu")
    arguments = {"query": x, "key": x, "value": x, "head_num": HEADS, "input_layout": "BNSD"}
    with pytest.raises(RuntimeError, match=text):
        torch_npu.npu_fusion_attention(**arguments | changes)


def test_transformers_finds_the_device_and_trains_on_it():
    printed = output_of(
        """
        import torch, transformers
        from transformers.integrations.npu_flash_attention import npu_flash_attn_func
        x = torch.randn(2, 6, 4, 8)
        heads = x.transpose(1, 2)
        attend = torch.nn.functional.scaled_dot_product_attention
        expected = attend(heads, heads, heads, is_causal=True)
        actual = npu_flash_attn_func(x.npu(), x.npu(), x.npu(), causal=True)
        torch.testing.assert_close(actual.cpu().transpose(1, 2), expected)
        config = transformers.LlamaConfig(
            vocab_size=50, hidden_size=32, intermediate_size=32, num_hidden_layers=1,
            num_attention_heads=4,
        )
        tokens = torch.arange(8, device="npu")[None]
        model = transformers.LlamaForCausalLM(config).npu()
        model(tokens, attention_mask=tokens < 6, labels=tokens).loss.backward()
        print(transformers.is_torch_npu_available(), torch.npu.host_call_stats())
        """
    )
    assert printed == "True {}\n"


@pytest.mark.parametrize(
    ("x", "y", "options", "equal"),
    [
        ([1.0, float("nan"), float("inf")], [1.000001, float("nan"), float("inf")], {}, True),
        ([1.0], [1.000001], {"prec": 0.0}, False),
        ([1.0], [1.0001], {}, False),
        ([float("nan")], [1.0], {"prec": 9.0}, False),
        ([2**60], [2**60 + 1], {}, False),
        ([1.0], [1.0, 1.0], {}, False),
    ],
)
def test_the_test_case_bounds_the_absolute_error(x, y, options, equal):
    pair = {"a": [torch.tensor(x).npu()]}, {"a": (torch.tensor(y).numpy(),)}
    with nullcontext() if equal else pytest.raises(AssertionError):
        testcase.TestCase().assertEqual(*pair, **options)


def test_the_test_case_bounds_the_relative_error():
    big = torch.tensor([1e6]).npu()
    testcase.TestCase().assertRtolEqual(big, big + 50)
    with pytest.raises(AssertionError):
        testcase.TestCase().assertRtolEqual(big, big + 500)


def test_tests_for_other_chips_are_skipped():
    assert common_utils.SupportedDevices(["Ascend910B"])(len) is len
    with pytest.raises(unittest.SkipTest):
        common_utils.SupportedDevices(["Ascend310P"])(lambda: None)()
