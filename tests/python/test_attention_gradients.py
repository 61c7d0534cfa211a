"""`npu_fusion_attention` on both devices, its sinks and seeds, and `npu_fusion_attention_grad`."""

import pytest
import torch

import torch_npu
from support import no_host_calls, on_cpu

HEADS, GROUPS, WIDTH, SCALE = 4, 2, 8, 0.3
ARRANGE = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda x: x.transpose(1, 2).flatten(0, 1),
}
pytestmark = pytest.mark.parametrize("device", ["cpu", "npu"])


def inputs(queries=5, keys=7):
    """The query, key, value, sink and the output's gradient."""
    shapes = (HEADS, queries), (GROUPS, keys), (GROUPS, keys), (HEADS, queries)
    query, key, value, grad = (torch.randn(2, *shape, WIDTH) for shape in shapes)
    return query, key, value, torch.randn(HEADS), grad


def by_formula(query, key, value, sink, grad, hidden):
    leaves = [own.double().requires_grad_() for own in (query, key, value, sink)]
    keys, values = (own.repeat_interleave(HEADS // GROUPS, 1) for own in leaves[1:3])
    weights = (leaves[0] @ keys.mT * SCALE).exp() * ~hidden
    total = weights.sum(-1, keepdim=True) + leaves[3].exp()[:, None, None]
    out = weights / (total + 1e-300) @ values
    return [own.detach().float() for own in (out, *torch.autograd.grad(out, leaves, grad.double()))]


def backward(tensors, grad, layout, results, **options):
    out, peak, total, _, seed, offset, scores = results
    options |= {"softmax_max": peak, "softmax_sum": total, "attention_in": out, "numels": scores}
    return torch.ops.npu.npu_fusion_attention_grad(
        *tensors, grad, HEADS, layout, scale_value=SCALE, seed=seed, offset=offset, **options
    )


def close(actual, expected):
    torch.testing.assert_close(on_cpu(list(actual)), on_cpu(list(expected)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_sink", [False, True])
@pytest.mark.parametrize("layout", ARRANGE)
def test_both_ways_to_the_gradients_match_the_formula(device, layout, has_sink):
    *tensors, sink, grad = inputs(7, 5)
    hidden = torch.ones(7, 5, dtype=torch.bool).triu(-1)  # the first two queries see nothing
    *expected, of_sink = by_formula(*tensors, sink if has_sink else sink - torch.inf, grad, hidden)
    expected = [ARRANGE[layout](own) for own in expected] + [of_sink] * has_sink
    *leaves, grad = (ARRANGE[layout](own).to(device).requires_grad_() for own in (*tensors, grad))
    sinks = [sink.to(device).requires_grad_()] * has_sink
    options = {"atten_mask": torch.ones(9, 9, device=device).bool().triu(1), "sparse_mode": 3}
    options |= {"sink": sinks[0]} if has_sink else {}
    if layout == "TND":
        options |= {"actual_seq_qlen": [7, 7, 14, 0], "actual_seq_kvlen": [5, 5, 10, 0]}
    with no_host_calls():
        results = torch_npu.npu_fusion_attention(*leaves, HEADS, layout, scale=SCALE, **options)
        tracked = torch.autograd.grad(results[0], leaves + sinks, grad)
        given = backward(leaves, grad, layout, results, **options)
        again = torch_npu.npu_fusion_attention_grad(
            *leaves, grad, HEADS, layout, scale_value=SCALE, **options
        )
    close([results[0], *tracked], expected)
    for grads in (given, again):
        close([own for own in grads if own.numel()], expected[1:])


def test_merged_statistics_give_one_blocks_share(device):
    *tensors, sink, grad = inputs()
    _, *expected, _ = by_formula(*tensors, sink - torch.inf, grad, torch.tensor(False))
    query, key, value, grad = (own.to(device) for own in (*tensors, grad))
    whole = torch_npu.npu_fusion_attention(query, key, value, HEADS, "BNSD", scale=SCALE)
    blocks = zip(key.split(4, 2), value.split(4, 2), strict=True)
    first, second = (backward((query, *block), grad, "BNSD", whole) for block in blocks)
    joined = [torch.cat([first[i], second[i]], 2) for i in (1, 2)]
    close([first[0] + second[0], *joined], expected)


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_dropout_is_repeated_from_its_seed_and_offset(device, layout):
    *tensors, _, grad = inputs()
    *leaves, grad = (ARRANGE[layout](own).to(device).requires_grad_() for own in (*tensors, grad))
    options = {"keep_prob": 0.6}
    if layout == "TND":
        options |= {"actual_seq_qlen": [5, 5, 10], "actual_seq_kvlen": [7, 7, 14]}

    def forward(**draw):
        return torch_npu.npu_fusion_attention(
            *leaves, HEADS, layout, scale=SCALE, **options, **draw
        )

    torch.manual_seed(2**63 + 5)
    results = forward()
    given = backward(leaves, grad, layout, results, **options)
    close(given[:3], torch.autograd.grad(results[0], leaves, grad))
    assert not torch.equal(forward()[0], results[0])
    state = torch.npu.get_rng_state()
    assert torch.equal(forward(seed=results[4], offset=results[5])[0], results[0])
    assert torch.equal(torch.npu.get_rng_state(), state)


def test_autocast_rounds_only_the_inputs_and_the_output(device):
    tensors = [own.to(device) for own in inputs()[:3]]
    expected = torch_npu.npu_fusion_attention(*(own.bfloat16() for own in tensors), HEADS, "BNSD")
    with torch.autocast(device, torch.bfloat16):
        close(torch_npu.npu_fusion_attention(*tensors, HEADS, "BNSD")[:3], expected[:3])


@pytest.mark.usefixtures("fresh_dynamo")
def test_pytorchs_attention_trains_under_aot_eager(device):
    attend = torch.compile(torch.nn.functional.scaled_dot_product_attention, backend="aot_eager")
    *tensors, sink, grad = inputs()
    leaves = [own.to(device).requires_grad_() for own in tensors]
    out = attend(*leaves, scale=SCALE, enable_gqa=True)
    expected = by_formula(*tensors, sink - torch.inf, grad, torch.tensor(False))
    close([out, *torch.autograd.grad(out, leaves, grad.to(device))], expected[:4])
