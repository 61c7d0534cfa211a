"""At deterministic level 3, a row has the same bits whatever batch it is in."""

import pytest
import torch
from torch.nn import functional

from support import FLOATS, assert_same_bits, captured, no_host_calls, small_transformer

WIDTH = 530  # more than one block of a product's depth, and no multiple of a vector


@pytest.fixture(autouse=True)
def level_3():
    torch.npu.set_deterministic_level(3)
    yield
    torch.npu.set_deterministic_level(0)


def attention(x, weight, bias):
    heads = x[..., :512].unflatten(-1, (4, 128)).transpose(1, 2)
    return functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


OPS = {
    "linear": functional.linear,
    "linear_on_the_last_position": lambda x, weight, bias: functional.linear(
        x[:, -1:], weight, bias
    ),
    "linear_on_a_transposed_batch": lambda x, weight, bias: functional.linear(
        x.transpose(0, 1), weight, bias
    ).transpose(0, 1),
    "matmul": lambda x, weight, bias: x[:, 0] @ weight.mT.contiguous(),
    "by_a_vector": lambda x, weight, bias: x[:, 0] @ weight[0],
    "bmm": lambda x, weight, bias: x @ x.mT,
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, [WIDTH], weight[0], weight[1]),
    "rms_norm": lambda x, weight, bias: functional.rms_norm(x, [WIDTH], weight[0]),
    "softmax": lambda x, weight, bias: x.softmax(-1),
    "softmax_down_columns": lambda x, weight, bias: x.view(len(x), -1, 2).log_softmax(1),
    "attention": attention,
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", OPS)
def test_a_row_does_not_depend_on_its_batch(name, dtype):
    shapes = [(70, 3, WIDTH), (45, WIDTH), (45,)]
    x, weight, bias = (torch.randn(shape, device="npu").to(dtype) for shape in shapes)
    with no_host_calls():
        whole = OPS[name](x, weight, bias)
    for rows in (slice(5, 6), slice(0, 2), slice(3, 10), slice(37, 70)):
        assert_same_bits(OPS[name](x[rows], weight, bias), whole[rows])
    graph, replayed = captured(OPS[name], x[5:6], weight, bias)
    graph.replay()
    assert_same_bits(replayed, whole[5:6])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.1)])
def test_products_are_still_right(dtype, tolerance):
    bias, a, b = (torch.randn(shape).to(dtype) for shape in [(5,), (3, 4, 20), (3, 20, 5)])
    actual = torch.baddbmm(bias.npu(), a.npu(), b.npu(), beta=0.5, alpha=2)
    expected = 0.5 * bias.double() + 2 * a.double() @ b.double()
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=tolerance, atol=tolerance)


def test_one_query_gets_what_it_gets_in_a_whole_prompt():
    query, key, value = torch.randn(3, 1, 2, 700, 40, device="npu")
    whole = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    for at in (0, 100, 511, 640):
        seen = (own[:, :, : at + 1] for own in (key, value))
        alone = functional.scaled_dot_product_attention(query[:, :, at : at + 1], *seen)
        assert_same_bits(alone, whole[:, :, at : at + 1])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_models_logits_do_not_depend_on_the_batch(transformers, kind):
    model = small_transformer(transformers, kind).to("npu", torch.bfloat16).eval()
    tokens = torch.randint(90, (20, 3), device="npu")
    with torch.no_grad():
        assert_same_bits(model(tokens[7:8]).logits, model(tokens).logits[7:8])
