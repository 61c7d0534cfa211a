"""torch_npu's ops for experts and sampling against plain loops, on npu and on the CPU."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional

import torch_npu
from support import assert_same_bits, captured, no_host_calls, on_cpu, on_npu
from torch_npu_calls import assert_rounds, int8, nibbles, on_both

SIZES = [3, 0, 5, 1]  # with two rows that are in no group
ROWS, ENDS = 11, [3, 3, 8, 9]
GROUP_LISTS = [
    {"group_list": torch.tensor(ENDS)},
    {"group_list": torch.tensor(SIZES), "group_list_type": 1},
    {"group_list": torch.tensor([[0, 3], [2, 5], [3, 1], [0, 0]]), "group_list_type": 2},
]


def assert_near(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance)


def by_groups(product, ends=ENDS):
    parts = [product(group, slice(*rows)) for group, rows in enumerate(pairwise([0, *ends]))]
    return functional.pad(torch.cat(parts), (0, 0, 0, ROWS - ends[-1]))


def grouped(x, weight, groups=GROUP_LISTS[0], **options):
    listed = {name: [own] if torch.is_tensor(own) else own for name, own in options.items()}
    weights = weight if isinstance(weight, list) else [weight]
    results = on_both("npu_grouped_matmul", [x], weights, split_item=2, **groups, **listed)
    return [y for (y,) in results]


@pytest.mark.parametrize("groups", GROUP_LISTS, ids=["ends", "sizes", "pairs"])
def test_grouped_int8_products_are_scaled_by_group_and_token(groups):
    x, weight, scale, tokens = (
        int8(ROWS, 40),
        int8(4, 40, 24),
        torch.rand(4, 24) / 99,
        torch.rand(ROWS),
    )
    whole, real = int8(4, 24).int() * 99, torch.randn(4, 24)
    tokens[-1] = torch.nan

    def sums(g, rows):
        return x[rows].double() @ weight[g].double()

    scaled = {"scale": scale, "per_token_scale": tokens, "output_dtype": torch.float32}
    for y in grouped(x, weight, groups, bias=whole, **scaled):
        assert_near(y, by_groups(lambda g, r: (sums(g, r) + whole[g]) * scale[g] * tokens[r, None]))
    expected = by_groups(lambda g, r: sums(g, r) * scale[g] * tokens[r, None] + real[g])
    lists = scaled | {"scale": list(scale), "bias": list(real), "output_dtype": torch.bfloat16}
    for y in grouped(x, list(weight), groups, act_type=5, **lists):
        assert y.dtype == torch.bfloat16
        assert_near(y, functional.silu(expected), 5e-3)
    for y in grouped(x, weight.mT.contiguous().mT, groups, output_dtype=torch.int32):
        assert_same_bits(y, by_groups(sums).int())
    for y in grouped(x, weight, groups, scale=scale.view(torch.int32).long()):
        assert_rounds(y, by_groups(lambda g, r: sums(g, r) * scale[g]))


def test_pairs_name_their_weights_in_any_order():
    x, weight, pairs = torch.randn(ROWS, 8), torch.randn(3, 8, 5), torch.tensor([[2, 3], [0, 6]])
    for y in grouped(x, weight, {"group_list": pairs, "group_list_type": 2}):
        assert_near(y, by_groups(lambda g, rows: x[rows] @ weight[[2, 0][g]], [3, 9]))


@pytest.mark.parametrize("form", ["stacked", "transposed", "listed"])
@pytest.mark.parametrize(("bits", "groups"), [(8, 1), (4, 1), (4, 2), (4, 4), (8, 2)])
def test_grouped_weight_only_products(bits, groups, form):
    x, values, bias = torch.randn(ROWS, 64).half(), int8(4, 64, 24) >> 8 - bits, torch.randn(4, 24)
    scale, offset = torch.rand(4, groups, 24).half() / 2**bits, torch.randn(4, groups, 24).half()
    dense = (values.double().unflatten(1, (groups, -1)) + offset[:, :, None]) * scale[:, :, None]
    expected = by_groups(lambda g, rows: x[rows].double() @ dense[g].flatten(0, 1) + bias[g])
    weight = values.mT.contiguous() if form == "transposed" else values
    weight = nibbles(weight) if bits == 4 else weight
    parts = [
        weight.mT if form == "transposed" else weight,
        scale.squeeze(1),
        offset.squeeze(1),
        bias,
    ]
    weight, scale, offset, bias = [list(own) if form == "listed" else own for own in parts]
    for y in grouped(x, weight, antiquant_scale=scale, antiquant_offset=offset, bias=bias):
        assert y.dtype == torch.float16
        assert (y - expected).norm() < expected.norm() * (
            1e-3 if (bits, groups) == (8, 1) else 1e-2
        )


def test_a_list_of_ends_gives_a_tensor_for_each_group():
    x, weight, scale = int8(9, 16) >> 4, int8(4, 16, 8) >> 4, torch.rand(4, 8)
    options = {"scale": list(scale), "group_list": ENDS, "output_dtype": torch.float32}
    arguments, options = on_npu((([nibbles(x)], list(nibbles(weight))), options))
    parts = torch.ops.npu.npu_grouped_matmul(*arguments, **options)
    for g, (part, rows) in enumerate(zip(parts, x.split(SIZES), strict=True)):
        assert_near(part.cpu(), rows.double() @ weight[g].double() * scale[g])


def chosen_experts(scores, k, groups=1, kept=1, best_of_group=1):
    size = len(scores) // groups
    merits = [
        sum(sorted(scores[g * size : (g + 1) * size])[-best_of_group:]) for g in range(groups)
    ]
    allowed = sorted(range(groups), key=lambda g: -merits[g])[:kept]
    return sorted(
        (e for e in range(len(scores)) if e // size in allowed), key=lambda e: -scores[e]
    )[:k]


@pytest.mark.parametrize(
    ("norm_type", "renorm", "mode"), [(0, 0, 0), (0, 1, 1), (1, 0, 1), (2, 0, 0)]
)
def test_gating_chooses_by_biased_scores_within_the_best_groups(norm_type, renorm, mode):
    x, bias = torch.randn(7, 24).bfloat16(), torch.randn(24) / 9
    scores = [x.double().softmax(1), x.double().sigmoid(), x.double().exp().log1p().sqrt()][
        norm_type
    ]
    experts = torch.tensor(
        [chosen_experts(row.tolist(), 3, 4, 2, 1 + mode) for row in scores + bias]
    )
    weights = scores.gather(1, experts)
    weights = 2.5 * (weights / weights.sum(1, keepdim=True) if norm_type or renorm else weights)
    options = {"bias": bias, "k_group": 2, "group_count": 4, "group_select_mode": mode}
    options |= {"renorm": renorm, "norm_type": norm_type, "routed_scaling_factor": 2.5}
    for y, chosen, every in on_both("npu_moe_gating_top_k", x, 3, **options):
        assert (y.dtype, every.dtype) == (torch.bfloat16, torch.float32)
        assert_same_bits(chosen, experts.int())
        assert_near(y, weights, 5e-3)
        assert_near(every, scores)


def test_gating_looks_experts_up_by_token():
    x, ids, table = torch.randn(3, 6), torch.tensor([4, 0, 4]), torch.randint(6, (5, 2)).int()
    for y, chosen, _ in on_both("npu_moe_gating_top_k", x, 2, input_ids=ids, tid2eid=table):
        assert_same_bits(chosen, table[ids])
        assert_near(y, x.softmax(1).gather(1, table[ids].long()))


def test_softmax_gating_takes_the_first_of_equals_and_marks_finished_rows():
    x, finished = torch.randint(3, (2, 3, 40)).half(), torch.rand(2, 3) < 0.4
    experts = torch.tensor([chosen_experts(row, 2) for row in x.view(6, -1).tolist()]).view(2, 3, 2)
    for y, chosen, rows in on_both("npu_moe_gating_top_k_softmax", x, finished, 2):
        assert_near(y, x.double().softmax(-1).gather(-1, experts), 1e-3)
        assert_same_bits(chosen, torch.where(finished[..., None], 40, experts).int())
        assert rows.view(6, 2).tolist() == [[row, 6 + row] for row in range(6)]


def routed(experts, first, end):
    """The pairs of those experts, in their order."""
    flat = experts.flatten().tolist()
    return [pair for expert in range(first, end) for pair, own in enumerate(flat) if own == expert]


@pytest.mark.parametrize("form", [0, 1, 2])
def test_routing_keeps_the_active_experts_pairs(form):
    x, experts, scale = torch.randn(9, 8), torch.randint(8, (9, 2)).int(), torch.rand(9)
    experts[experts == 3] = 0
    pairs = routed(experts, 2, 6)
    counts = [len(routed(experts, own, own + 1)) for own in range(2, 6)]
    busy = [[2 + own, count] for own, count in enumerate(counts) if count]
    reports = [torch.tensor(counts).cumsum(0).tolist(), counts, busy + [[0, 0]] * (8 - len(busy))]
    options = {"expert_num": 8, "active_expert_range": [2, 6], "expert_tokens_num_flag": True}
    options |= {"expert_tokens_num_type": form, "scale": scale, "row_idx_type": form % 2}
    for rows, places, report, scales in on_both("npu_moe_init_routing_v2", x, experts, **options):
        assert (rows.shape, places.dtype, report.dtype) == ((18, 8), torch.int32, torch.int64)
        sources = [pair // 2 for pair in pairs]
        assert_same_bits((rows[: len(pairs)], scales[: len(pairs)]), (x[sources], scale[sources]))
        if form % 2:
            assert places[: len(pairs)].tolist() == pairs
        else:
            assert places.tolist() == [pairs.index(p) if p in pairs else -1 for p in range(18)]
        assert report.tolist() == reports[form]


def test_routing_quantises():
    x, experts, smooth = torch.randn(9, 8), torch.randint(4, (9, 2)).int(), torch.rand(4, 8)
    pairs = torch.tensor(routed(experts, 0, 4))[:13]
    tokens, name = x[pairs // 2].double(), "npu_moe_init_routing_v2"
    for rows, *_ in on_both(name, x, experts, active_num=13):
        assert_near(rows, tokens)
    static = {"quant_mode": 0, "scale": torch.tensor([40.0]), "offset": torch.tensor([3.0])}
    for rows, *_ in on_both(name, x, experts, active_num=13, **static):
        assert_rounds(rows, tokens * 40 + 3)
    for scale, factors in [
        (None, 1),
        (smooth[:1], smooth[0]),
        (smooth, smooth[experts.flatten()[pairs]]),
    ]:
        options = {"active_num": 13, "expert_num": 4, "quant_mode": 1, "scale": scale}
        for rows, _, _, scales in on_both(name, x, experts, **options):
            assert_near(scales, (tokens * factors).abs().amax(1) / 127)
            assert_rounds(rows, tokens * factors / scales[:, None])


def test_routing_drops_and_pads_to_a_capacity():
    x, experts = torch.randn(4, 8), torch.tensor([[0, 2], [2, 3], [2, 0], [0, 2]]).int()
    options = {"drop_pad_mode": 1, "expert_capacity": 2, "expert_num": 4}
    for rows, places, counts, _ in on_both("npu_moe_init_routing_v2", x, experts, **options):
        padded = functional.pad(x, (0, 0, 0, 1))
        assert_same_bits(rows, padded[torch.tensor([[0, 2], [4, 4], [0, 1], [1, 4]])])
        assert (places.tolist(), counts.tolist()) == ([0, 4, 5, 6, -1, 1, -1, -1], [3, 0, 4, 1])


def test_the_first_routing_op_numbers_pairs_by_column():
    x, experts = torch.randn(3, 4), torch.tensor([[1, 2], [0, 1], [0, 2]]).int()
    numbers = torch.tensor([[0, 3], [1, 4], [2, 5]]).int()
    for rows, places, owners in on_both("npu_moe_init_routing", x, numbers, experts, 3):
        assert_same_bits(rows, x[[1, 2, 0, 1, 0, 2]])
        assert (places.tolist(), owners.tolist()) == ([2, 0, 1, 4, 3, 5], [0, 0, 1, 1, 2, 2])
    for ends in on_both("npu_moe_compute_expert_tokens", owners, 4):
        assert_same_bits(ends, torch.tensor([2, 4, 6, 6]).int())


@pytest.mark.parametrize("mode", range(4))
def test_finalize_routing_sums_each_tokens_rows(mode):
    rows, skips, bias = torch.randn(4, 3, 8), torch.randn(2, 6, 8), torch.randn(4, 8)
    places, experts, scales = (
        torch.randint(-1, 12, (12,)).int(),
        torch.randint(4, (6, 2)).int(),
        torch.rand(6, 2),
    )
    expected, plain = skips.double().sum(0), torch.zeros(6, 8)
    for token, k in torch.cartesian_prod(torch.arange(6), torch.arange(2)).tolist():
        place = places[2 * token + k if mode >= 2 else 6 * k + token]
        row = rows.view(12, 8)[place] * (place >= 0)
        expected[token] += scales[token, k] * (row + bias[experts[token, k]])
        plain[token] += row
    rows, name = rows if mode % 2 else rows.view(12, 8), "npu_moe_finalize_routing"
    for y in on_both(name, rows, *skips, bias, scales, places, experts, mode):
        assert_near(y, expected)
    for y in on_both(name, rows, None, None, None, None, places, None, mode, 2):
        assert_near(y, plain)


def clipped(gate, value):
    gate, value = gate.double().clamp(max=7), value.double().clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (value + 1)


def test_clipped_swiglu():
    x, name = 6 * torch.randn(5, 4, 6), "npu_clipped_swiglu"
    for y in on_both(name, x.bfloat16()):
        assert y.dtype == torch.bfloat16
        assert_near(y, clipped(x.bfloat16()[..., 0::2], x.bfloat16()[..., 1::2]), 5e-3)
    for y in on_both(name, x, dim=1, interleaved=False, group_index=torch.tensor([1, 2])):
        assert_near(y, clipped(*x.chunk(2, 1)) * (torch.arange(5) < 3)[:, None, None])


def test_dequant_swiglu_quant():
    x, scale, tokens, smooth = (
        int8(ROWS, 16).int(),
        torch.rand(4, 16) / 9,
        torch.rand(ROWS),
        torch.rand(4, 8),
    )
    name, wide = "npu_dequant_swiglu_quant", x.double() * tokens[:, None]
    options = {"weight_scale": scale, "activation_scale": tokens, "quant_scale": smooth}
    options |= {"group_index": torch.tensor(SIZES), "quant_mode": 1}
    for more, gated in [
        ({"activate_left": True}, lambda y: functional.silu(y[:, :8]) * y[:, 8:]),
        ({}, lambda y: functional.silu(y[:, 8:]) * y[:, :8]),
        ({"swiglu_mode": 1}, lambda y: clipped(y[:, 0::2], y[:, 1::2])),
    ]:
        expected = by_groups(lambda g, r, gated=gated: gated(wide[r] * scale[g]) * smooth[g])
        for y, scales in on_both(name, x, **options, **more):
            assert_near(scales, expected.abs().amax(1) / 127)
            assert_rounds(y, (expected / scales[:, None]).nan_to_num())
    static = {"quant_scale": torch.tensor([0.5]), "quant_offset": torch.tensor([3.0])}
    for y, _ in on_both(name, (wide / 9).float(), **static):
        assert_rounds(y, functional.silu(wide[:, 8:] / 9) * wide[:, :8] / 9 * 2 + 3)


def test_transpose_batchmatmul():
    x, weight, name = torch.randn(5, 4, 16), torch.randn(4, 16, 3), "npu_transpose_batchmatmul"
    expected = torch.einsum("mbk,bkn->mbn", x.double(), weight.double())
    for y in on_both(name, x.transpose(0, 1), weight):
        assert y.is_contiguous()
        assert_near(y, expected)
    for y in on_both(name, x, weight, perm_x1=(1, 0, 2), batch_split_factor=2):
        assert_near(y, torch.stack(expected.flatten(1).chunk(2, 1)))
    scale = torch.rand(12) * 30
    for y in on_both(name, x, weight, perm_x1=(1, 0, 2), scale=scale.view(torch.int32).long()):
        assert_rounds(y, expected.reshape(5, 1, 12) * scale)


@pytest.mark.parametrize("given", ["", "k", "p", "kp"])
def test_top_k_top_p_keeps_the_nucleus_of_the_best(given):
    logits = (3 * torch.randn(5, 50)).half()
    limits = {
        "k": torch.tensor([1, 5, 50, 99, 20]).int(),
        "p": torch.tensor([0.9, 1, 0.5, 0.8, 0]).half(),
    }
    expected = logits.clone()
    for row, k, p in zip(expected, *(own.tolist() for own in limits.values()), strict=True):
        if "k" in given:
            row[row < sorted(row.tolist())[-min(k, 50)]] = -torch.inf
        mass, chances = 0, row.double().softmax(0)
        for token in sorted(range(50), key=row.tolist().__getitem__)[:-1]:
            mass += chances[token]
            if "p" in given and mass <= 1 - p:
                row[token] = -torch.inf
    for y in on_both("npu_top_k_top_p", logits, **{name: limits[name] for name in given}):
        assert_same_bits(y, expected)


def mixture(x, logits, up, down, up_scale=None, down_scale=None):
    """A layer with four of six experts, as one rank of a server has it."""
    weights, experts, _ = torch_npu.npu_moe_gating_top_k(logits, 2, renorm=1)
    rows, places, counts, scales = torch_npu.npu_moe_init_routing_v2(
        x,
        experts,
        expert_num=6,
        active_expert_range=[1, 5],
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        quant_mode=-1 if up_scale is None else 1,
    )
    groups = {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
    if up_scale is None:
        rows = torch_npu.npu_swiglu(torch_npu.npu_grouped_matmul([rows], [up], **groups)[0])
        rows = torch_npu.npu_grouped_matmul([rows], [down], **groups)[0]
        return torch_npu.npu_moe_token_unpermute(rows, places, weights)
    rows, scales, _ = torch_npu.npu_grouped_matmul_swiglu_quant(
        rows, up, counts.cumsum(0), up_scale, scales
    )
    rows = torch_npu.npu_grouped_matmul(
        [rows], [down], scale=[down_scale], per_token_scale=[scales], output_dtype=x.dtype, **groups
    )[0]
    return torch_npu.npu_moe_finalize_routing(rows, None, None, None, weights, places, None, 2)


def plain_mixture(x, logits, up, down, up_scale=None, down_scale=None):
    if up_scale is not None:
        up, down = up * up_scale[:, None], down * down_scale[:, None]
    best, experts = logits.double().topk(2)
    shares = torch.zeros(logits.shape).double().scatter(1, experts, best.softmax(1))[:, 1:5]
    gate, value = (x.double() @ up.double()).chunk(2, -1)
    return torch.einsum("te,etw->tw", shares, functional.silu(gate) * value @ down.double())


def mixture_inputs(is_int8):
    inputs = [torch.randn(7, 32), torch.randn(7, 6)]
    if is_int8:
        return [
            *inputs,
            int8(4, 32, 48),
            int8(4, 24, 32),
            torch.rand(4, 48) / 300,
            torch.rand(4, 32) / 300,
        ]
    return [*inputs, torch.randn(4, 32, 48) / 6, torch.randn(4, 24, 32) / 5]


@pytest.mark.parametrize("is_int8", [False, True])
def test_a_captured_mixture_follows_new_routing(is_int8):
    inputs = on_npu(mixture_inputs(is_int8))
    with no_host_calls():
        graph, result = captured(mixture, *inputs)
    for _ in range(3):
        inputs[1].normal_()
        graph.replay()
        assert_same_bits(result, mixture(*inputs))
        expected = plain_mixture(*on_cpu(inputs))
        for y in (result.cpu(), mixture(*on_cpu(inputs))):
            assert (y - expected).norm() < expected.norm() * (0.03 if is_int8 else 1e-5)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_mixture_has_gradients(device):
    inputs = [own.requires_grad_() for own in mixture_inputs(False)]
    actual = torch.autograd.grad(
        mixture(*(own.to(device) for own in inputs)).square().sum(), inputs
    )
    expected = torch.autograd.grad(plain_mixture(*inputs).square().sum(), inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("fresh_dynamo")
def test_an_int8_mixture_and_its_sampling_compile():
    def step(p, k, head, scale, *inputs):
        x, tokens = torch_npu.npu_dynamic_quant(mixture(*inputs))
        options = {"pertoken_scale": tokens, "output_dtype": torch.float32}
        logits = torch_npu.npu_quant_matmul(x, head, scale, **options)
        return torch_npu.npu_top_k_top_p(logits, p, k)

    limits = [torch.rand(7), torch.randint(1, 20, (7,))]
    arguments = on_npu([*limits, int8(32, 20), torch.rand(20) / 99, *mixture_inputs(True)])
    with no_host_calls():
        actual = torch.compile(step, fullgraph=True)(*arguments)
    torch.testing.assert_close(actual, step(*arguments))


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_bad_arguments_are_named(device):
    x = torch.ones(4, 8, device=device)
    experts, ends, stack = x[:, :2].int(), x[0, :2].long(), x.new_ones(2, 8, 3).char()

    def product(rows, **options):
        return lambda: torch_npu.npu_grouped_matmul(
            [rows], [stack], group_list=ends, split_item=2, **options
        )

    def routing(**options):
        return lambda: torch_npu.npu_moe_init_routing_v2(x, experts, **options)

    for call, error, words in [
        (product(x), RuntimeError, "need an antiquant_scale"),
        (product(x, antiquant_scale=[x[:2]]), RuntimeError, r"should be \[3\]"),
        (product(x.char()), RuntimeError, "needs a scale"),
        (product(x.char(), scale=[x]), RuntimeError, "2 weights, but scale is for 4 groups"),
        (product(x.char(), scale=[x[:2]]), RuntimeError, "8 values for a group of 3 columns"),
        (product(x.char(), offset=[x]), NotImplementedError, "take offset"),
        (product(x.char(), weight_dtype=296), NotImplementedError, "weight_dtype"),
        (routing(expert_tokens_num_flag=True), RuntimeError, "expert_num"),
        (routing(expert_num=4, active_expert_range=[2, 5]), RuntimeError, "active_expert_range"),
        (routing(expert_num=4, drop_pad_mode=1), RuntimeError, "expert_capacity"),
        (routing(quant_mode=0), RuntimeError, "one scale"),
        (routing(quant_mode=3), NotImplementedError, "quant_mode=3"),
        (
            lambda: torch_npu.npu_moe_gating_top_k(x, 3, group_count=4),
            RuntimeError,
            "cannot choose",
        ),
        (lambda: torch_npu.npu_moe_gating_top_k_softmax(x, k=9), RuntimeError, "cannot choose"),
        (lambda: torch_npu.npu_top_k_top_p(x, x[0]), RuntimeError, r"p should have shape \[4\]"),
        (lambda: torch_npu.npu_moe_token_unpermute(x, 9 * experts).cpu(), IndexError, "out of"),
    ]:
        with pytest.raises(error, match=words):
            call()
