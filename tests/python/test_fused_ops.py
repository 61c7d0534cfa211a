"""torch_npu's fused ops against their plain formulas, in float64 on the CPU."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu
from support import (
    assert_replay_is_eager,
    assert_same_bits,
    captured,
    counting,
    no_host_calls,
    on_cpu,
    on_npu,
)

ENDS = [3, 3, 30, 31, 37]  # with an empty group, and three rows that are in none


def rms_norm(x, gamma):
    rstd = (x.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + 1e-6).rsqrt()
    return x * rstd * gamma, rstd.detach()


def swiglu(x, dim):
    gate, value = x.chunk(2, dim)
    return functional.silu(gate) * value


def rotate_halves(x, r1, r2):
    first, second = x.chunk(2, -1)
    return x * r1 + torch.cat([-second, first], -1) * r2


def rotate_neighbours(x, r1, r2):
    return x * r1 + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * r2


def by_rows(x, weights, biases, ends):
    bounds = [0, *ends.tolist()]
    parts = [x[a:b] @ weights[g] + biases[g] for g, (a, b) in enumerate(pairwise(bounds))]
    return functional.pad(torch.cat(parts), (0, 0, 0, len(x) - bounds[-1]))


def by_depth(x, weight, ends):
    return torch.stack([x[:, a:b] @ weight[a:b] for a, b in pairwise([0, *ends.tolist()])])


def grouped(x, weights, biases, group_list, **options):
    listed = [list(own) if isinstance(own, list) else [own] for own in (weights, biases)]
    return torch_npu.npu_grouped_matmul(
        [x], listed[0], bias=listed[1], group_list=group_list, split_item=2, group_type=0, **options
    )[0]


def permute(tokens, experts):
    pairs = sorted(range(experts.numel()), key=experts.flatten().tolist().__getitem__)
    places = torch.tensor([pairs.index(pair) for pair in range(len(pairs))], dtype=torch.int32)
    return torch.stack([tokens[pair // experts.shape[1]] for pair in pairs]), places


def unpermute(rows, places, probs):
    return (rows[places.long()].view(*probs.shape, -1) * probs[..., None]).sum(1)


def attend(query, key, value, pse, mask):
    scores = 0.3 * (query @ key.mT + pse)
    return scores.masked_fill(mask, -torch.inf).softmax(-1) @ value


def ends():
    return torch.tensor(ENDS)


# The op, its formula, and its arguments: shapes of random tensors, or makers of fixed ones.
CASES = {
    "rms_norm": (torch_npu.npu_rms_norm, rms_norm, [(3, 5, 40), (40,)]),
    "rms_norm_two_axes": (torch.ops.npu.npu_rms_norm, rms_norm, [(3, 5, 40), (5, 40)]),
    "add_rms_norm": (
        torch_npu.npu_add_rms_norm,
        lambda a, b, gamma: (*rms_norm(a + b, gamma), a + b),
        [(7, 33), (7, 33), (33,)],
    ),
    "swiglu": (torch_npu.npu_swiglu, lambda x: swiglu(x, -1), [(4, 3, 38)]),
    "swiglu_first_axis": (
        lambda x: torch_npu.npu_swiglu(x.mT, 0),
        lambda x: swiglu(x.mT, 0),
        [(5, 6)],
    ),
    "rotary_half": (
        torch_npu.npu_rotary_mul,
        rotate_halves,
        [(2, 5, 3, 20), (1, 5, 1, 20), (1, 5, 1, 20)],
    ),
    "rotary_interleave": (
        lambda *given: torch_npu.npu_rotary_mul(*given, rotary_mode="interleave"),
        rotate_neighbours,
        [(2, 3, 5, 20), (5, 20), (5, 20)],
    ),
    "grouped_stacked": (grouped, by_rows, [(40, 24), (5, 24, 19), (5, 19), ends]),
    "grouped_listed_sizes": (
        lambda x, w, b, ends: grouped(
            x,
            list(w.mT.unbind()),
            list(b.unbind()),
            ends.diff(prepend=ends[:1] * 0),
            group_list_type=1,
        ),
        lambda x, w, b, ends: by_rows(x, w.mT, b, ends),
        [(40, 24), (5, 19, 24), (5, 19), ends],
    ),
    "grouped_on_the_host": (
        lambda x, w, b: grouped(x, w, b, ENDS),
        lambda x, w, b: by_rows(x, w, b, ends()),
        [(40, 24), (5, 24, 19), (5, 19)],
    ),
    "grouped_by_depth": (
        lambda x, w, ends: torch_npu.npu_grouped_matmul(
            [x], [w], group_list=ends, split_item=3, group_type=2
        )[0],
        by_depth,
        [(11, 40), (40, 19), ends],
    ),
    "ungrouped": (
        lambda a, b, v, w: torch_npu.npu_grouped_matmul([a, b], [v, w], group_type=-1),
        lambda a, b, v, w: [a @ v, b @ w],
        [(2, 3, 8), (5, 4), (8, 6), (4, 7)],
    ),
    "permute": (
        torch_npu.npu_moe_token_permute,
        permute,
        [(9, 16), lambda: torch.randint(4, (9, 2))],
    ),
    "unpermute": (
        torch_npu.npu_moe_token_unpermute,
        unpermute,
        [(18, 16), lambda: torch.randperm(18).int(), (9, 2)],
    ),
    "attention": (
        lambda q, k, v, pse, mask: torch_npu.npu_fusion_attention(
            q, k, v, 3, "BNSD", pse.detach(), atten_mask=mask, scale=0.3
        )[0],
        lambda q, k, v, pse, mask: attend(q, k, v, pse.detach(), mask),
        [
            (2, 3, 6, 8),
            (2, 3, 7, 8),
            (2, 3, 7, 8),
            (1, 3, 6, 7),
            lambda: torch.ones(6, 7).triu(2).bool(),
        ],
    ),
}


def arguments_of(name, dtype=torch.float32):
    return [made() if callable(made) else torch.randn(made).to(dtype) for made in CASES[name][2]]


def trained(function):
    def run(*arguments):
        leaves = [own.detach().requires_grad_(own.is_floating_point()) for own in arguments]
        results = tree_leaves(function(*leaves))
        pulled = [own for own in results if own.requires_grad]
        pulls = [
            torch.arange(own.numel(), device=own.device)
            .remainder(5)
            .sub(2)
            .view(own.shape)
            .to(own.dtype)
            for own in pulled
        ]
        wanted = [own for own in leaves if own.requires_grad]
        grads = torch.autograd.grad(pulled, wanted, pulls, materialize_grads=True)
        return [own.detach() for own in results], grads

    return run


def widened(tree):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, tree)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 6e-2), (torch.float16, 1e-2)]
)
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match_the_formula(name, dtype, tolerance):
    fused, formula, _ = CASES[name]
    arguments = arguments_of(name, dtype)
    with no_host_calls():
        actual = on_cpu(trained(fused)(*on_npu(arguments)))
    assert actual[0][0].dtype == dtype
    expected = trained(formula)(*widened(arguments))
    torch.testing.assert_close(widened(actual), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_replay_gives_eager_bits(name):
    assert_replay_is_eager(trained(CASES[name][0]), *on_npu(arguments_of(name)))


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("dynamic", [False, True])
def test_all_compile_into_one_graph(dynamic):
    names = (
        list(CASES)
        if not dynamic
        else ["add_rms_norm", "swiglu", "rotary_half", "grouped_stacked", "permute", "unpermute"]
    )
    counts = [len(CASES[name][2]) for name in names]

    def every(*given):
        starts = [sum(counts[:i]) for i in range(len(names))]
        return [
            CASES[name][0](*given[start : start + count])
            for name, start, count in zip(names, starts, counts, strict=True)
        ]

    arguments = on_npu([own for name in names for own in arguments_of(name)])
    with no_host_calls():
        actual = trained(torch.compile(every, fullgraph=True, dynamic=dynamic))(*arguments)
    torch.testing.assert_close(actual, trained(every)(*arguments))


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "swiglu", "rotary_half"])
def test_a_layers_op_is_one_launch(name):
    arguments = on_npu(arguments_of(name))
    with counting() as moved:
        CASES[name][0](*arguments)
    assert moved["launches"] == 1


@pytest.mark.parametrize("name", [name for name in CASES if name != "attention"])
def test_function_transforms_see_through(name):
    fused, formula, _ = CASES[name]

    def derivatives(function, first, *rest):
        def result(x):
            return tree_leaves(function(x, *rest))[0]

        along = torch.func.jvp(result, (first,), (first.square(),))[1]
        return along, torch.func.grad(lambda x: result(x).square().mean())(first)

    arguments = arguments_of(name)
    actual = on_cpu(derivatives(fused, *on_npu(arguments)))
    torch.testing.assert_close(actual, derivatives(formula, *arguments), rtol=1e-4, atol=1e-4)


def test_products_follow_autocast():
    x, *rest = on_npu(arguments_of("grouped_stacked"))
    with torch.autocast("npu", torch.bfloat16):
        mixed = grouped(x.bfloat16(), *rest)
    assert_same_bits(mixed, grouped(x.bfloat16(), rest[0].bfloat16(), *rest[1:]))


def attend_to_itself(x, **options):
    return torch_npu.npu_fusion_attention(*[x[None, None]] * 3, 1, "BNSD", **options)


def test_a_graph_follows_new_groups():
    x, weights, biases, bounds = on_npu(arguments_of("grouped_stacked"))
    graph, result = captured(grouped, x, weights, biases, bounds)
    bounds.copy_(torch.tensor([0, 20, 21, 40, 40]))
    graph.replay()
    assert_same_bits(result, grouped(x, weights, biases, bounds))
    torch.testing.assert_close(result.cpu(), by_rows(*on_cpu([x, weights, biases, bounds])))


@pytest.mark.parametrize("bad", [[3, 2, 30, 31, 37], [3, 3, 30, 31, 41], [-1, 3, 30, 31, 37]])
def test_groups_outside_the_rows_raise(bad):
    x, weights, biases, _ = on_npu(arguments_of("grouped_stacked"))
    for group_list in (torch.tensor(bad).npu(), bad):
        with pytest.raises(IndexError, match="out of bounds"):
            grouped(x, weights, biases, group_list).cpu()


def test_dropped_tokens_come_back_as_zeros():
    tokens, experts = torch.randn(4, 3), torch.tensor([[2], [0], [3], [1]])
    rows, places = torch_npu.npu_moe_token_permute(tokens.npu(), experts.npu(), num_out_tokens=3)
    assert torch.equal(rows.cpu(), tokens[[1, 3, 0]])
    back = torch_npu.npu_moe_token_unpermute(rows, places)
    assert torch.equal(back.cpu(), tokens * (experts < 3))


def test_attention_with_dropout_is_captured():
    query = torch.randn(1, 2, 9, 8, device="npu")
    assert_replay_is_eager(
        lambda: torch_npu.npu_fusion_attention(query, query, query, 2, "BNSD", keep_prob=0.5)[0]
    )


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: torch_npu.npu_swiglu(x[:, :3]), RuntimeError, "should be even"),
        (lambda x: torch_npu.npu_swiglu(x.long()), RuntimeError, "floating"),
        (lambda x: torch_npu.npu_rms_norm(x, x[0, :3]), RuntimeError, r"should have shape \[4\]"),
        (lambda x: torch_npu.npu_rms_norm(x, x[0].cpu()), RuntimeError, "same device"),
        (lambda x: torch_npu.npu_rotary_mul(x, x[:, :2], x), RuntimeError, "should broadcast"),
        (lambda x: torch_npu.npu_rotary_mul(x, x, x, "quarter"), NotImplementedError, "quarter"),
        (lambda x: grouped(x, [x], [], [4], scale=[x]), NotImplementedError, "take scale"),
        (lambda x: grouped(x, [x], [], [4], act_type=3), NotImplementedError, "take act_type"),
        (lambda x: grouped(x, [x], [], x[0].long()), RuntimeError, "4 groups, but there are 1"),
        (
            lambda x: torch_npu.npu_moe_token_permute(x, x[0].int(), 0, True),
            NotImplementedError,
            "padded_mode",
        ),
        (lambda x: attend_to_itself(x, atten_mask=x), RuntimeError, "bool or uint8"),
        (lambda x: attend_to_itself(x, actual_seq_qlen=[2]), RuntimeError, "for TND"),
        (
            lambda x: attend_to_itself(x, atten_mask=x[None, None] > 0, sparse_mode=2),
            RuntimeError,
            "use sparse_mode 0",
        ),
        (lambda x: torch_npu.npu_dynamic_mx_quant(x), AttributeError, "Cairn does not provide"),
    ],
)
def test_what_cannot_be_done_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.ones(4, 4, device="npu"))
