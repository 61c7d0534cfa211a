"""Mixtures of experts, and the ops that route and multiply for them."""

import copy
import itertools

import pytest
import torch

from support import (
    INTEGERS,
    assert_replay_is_eager,
    assert_same_bits,
    captured,
    no_host_calls,
    on_cpu,
    on_npu,
    with_gradients,
)

ENDS = [3, 3, 10, 12]  # an empty group, and a row after the last
ROWS, DEPTH, COLUMNS, GROUPS, JAGGED = 5, 37, 7, len(ENDS), 13
# The shapes of both factors, and of a bias.
FORMS = {
    "2d-3d": ((JAGGED, DEPTH), (GROUPS, DEPTH, COLUMNS), (GROUPS, COLUMNS)),
    "3d-2d": ((GROUPS, ROWS, DEPTH), (DEPTH, JAGGED), (GROUPS, ROWS, 1)),
    "2d-2d": ((ROWS, JAGGED), (JAGGED, COLUMNS), (COLUMNS,)),
    "3d-3d": ((GROUPS, ROWS, DEPTH), (GROUPS, DEPTH, COLUMNS), (GROUPS, 1, COLUMNS)),
}


def group_by_group(a, b, bias=None):
    groups = [slice(*pair) for pair in itertools.pairwise([0, *ENDS])]
    if a.dim() == b.dim():
        product = a @ b if a.dim() == 3 else torch.stack([a[:, g] @ b[g] for g in groups])
        return product if bias is None else product + bias
    terms = [0] * GROUPS if bias is None else bias
    if a.dim() == 2:
        parts = [a[g] @ b[i] + terms[i] for i, g in enumerate(groups)]
        return torch.cat([*parts, a.new_zeros(JAGGED - ENDS[-1], COLUMNS)])
    parts = [a[i] @ b[:, g] + terms[i] for i, g in enumerate(groups)]
    return torch.cat([*parts, a.new_zeros(ROWS, JAGGED - ENDS[-1])], 1)


def grouped(form, out_dtype=None):
    ends = None if form == "3d-3d" else torch.tensor(ENDS, dtype=torch.int32, device="npu")
    return lambda a, b, bias=None: torch._grouped_mm(a, b, ends, bias, out_dtype)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [(torch.float32, None), (torch.bfloat16, None), (torch.float16, torch.float32)],
)
def test_grouped_mm_is_native_and_differentiable(form, has_bias, dtype, out_dtype):
    a, b, *bias = (torch.randn(shape).to(dtype) for shape in FORMS[form][: 2 + has_bias])
    inputs = (a, b.mT.contiguous().mT, *bias)
    function, placed = grouped(form, out_dtype), on_npu(inputs)
    with no_host_calls():
        plain = function(*placed)
        out, grads = with_gradients(function)(*placed)
    expected, expected_grads = with_gradients(group_by_group)(*(x.double() for x in inputs))
    for result in (plain, out):
        torch.testing.assert_close(result.cpu(), expected.to(out_dtype or dtype))
    for grad, wanted in zip(on_cpu(grads), expected_grads, strict=True):
        tolerance = 8 * torch.finfo(dtype).eps * wanted.abs().max().item()
        torch.testing.assert_close(grad, wanted.to(dtype), rtol=0, atol=tolerance)
    assert_replay_is_eager(function, *placed)


@pytest.mark.usefixtures("fresh_dynamo")
def test_grouped_mm_compiles_in_every_form():
    functions = [grouped(form, torch.float32) for form in FORMS]
    inputs = [torch.randn(shape).half().npu() for shapes in FORMS.values() for shape in shapes]

    def all_forms(*x):
        products = [f(*x[3 * i : 3 * i + 2 + i % 2]) for i, f in enumerate(functions)]
        return torch.cat([t.flatten().float() for t in (*products, *x)])

    compiled = torch.compile(all_forms, fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), all_forms(*inputs))
    torch.testing.assert_close(
        with_gradients(compiled)(*inputs), with_gradients(all_forms)(*inputs), atol=2e-2, rtol=2e-3
    )


def test_grouped_mm_refuses_what_does_not_fit():
    a, b = (torch.ones(shape, device="npu") for shape in FORMS["2d-3d"][:2])
    ends = torch.tensor(ENDS, dtype=torch.int32, device="npu")
    for arguments, words in [
        ((a, b), "needs offs"),
        ((a, b.half(), ends), "same dtype"),
        ((a, b, ends.long()), "int32"),
        ((a, b, ends, None, torch.bfloat16), "out_dtype"),
        ((a, b, ends.cpu()), "same device"),
        ((a, b, ends[1:]), None),
        ((a[:, 1:], b, ends), "contraction"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            torch._grouped_mm(*arguments)
    with pytest.raises(IndexError, match="out of bounds"):
        torch._grouped_mm(a, b, ends + 5).cpu()
    assert torch._grouped_mm(a[:0], b, ends * 0).shape == (0, COLUMNS)
    assert not torch._grouped_mm(a[:, :0], b[:, :0], ends).any()


def counted(values, bins, low, high):
    """In Python's exact integers."""
    if low == high and values:
        low, high = min(values), max(values)
    if low == high:
        low, high = low - 1, high + 1
    places = [min((v - low) * bins // (high - low), bins - 1) for v in values if low <= v <= high]
    return [places.count(place) for place in range(bins)]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_histc_counts_integers_natively(dtype):
    x = torch.randint(0 if dtype == torch.uint8 else -60, 100, (9, 11), dtype=dtype)
    for values in (x.t(), x[:0], x[0, 0], x[0, 0].expand(4)):
        for settings in [(8, 0, 7), (7, 0, 0), (1, 3, 3), (100, -50, 50), (3, -1000, 1000)]:
            with no_host_calls():
                counts = torch.histc(values.npu(), *settings)
            assert counts.dtype == dtype
            assert counts.tolist() == counted(values.flatten().tolist(), *settings)
    out = torch.empty(0, dtype=dtype, device="npu")
    assert torch.histc(x.npu(), 5, out=out) is out
    assert out.tolist() == counted(x.flatten().tolist(), 5, 0, 0)
    assert_replay_is_eager(lambda x: x.histc(6), x.npu())
    for settings, words in [((0,), "bins must be > 0"), ((4, 3, 2), "larger than min")]:
        with pytest.raises(RuntimeError, match=words):
            x.npu().histc(*settings)


def test_histc_is_exact_where_float64_is_not():
    edges = [k * 3**37 + step for k in range(8) for step in (-1, 0, 1)]
    for values, settings in [(edges, (7, 0, 7 * 3**37)), ([-(2**63), 2**61, 2**63 - 1], (4, 0, 0))]:
        counts = torch.tensor(values, device="npu").histc(*settings)
        assert counts.tolist() == counted(values, *settings)


SIZES = {"vocab_size": 90, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
SIZES |= {"pad_token_id": 0, "eos_token_id": None}
QWEN = {"num_experts": 4, "moe_intermediate_size": 16, "head_dim": 8}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": QWEN,
    "qwen3_next": QWEN
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "shared_expert_intermediate_size": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


@pytest.fixture(params=MODELS)
def model(request, transformers):
    config = transformers.AutoConfig.for_model(request.param, **SIZES | MODELS[request.param])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def gradients(model, tokens):
    model.zero_grad()
    loss = model(tokens, labels=tokens, output_router_logits=True, use_cache=False).loss
    loss.backward()
    return loss.detach(), [parameter.grad for parameter in model.parameters()]


def test_model_generates_and_trains_as_on_the_cpu(model):
    placed, tokens = copy.deepcopy(model).npu(), torch.randint(1, 90, (2, 12))
    settings = {"do_sample": False, "max_new_tokens": 5}
    generated = placed.generate(tokens.npu(), **settings)
    assert generated.tolist() == model.generate(tokens, **settings).tolist()
    before = torch.npu.host_call_stats()
    actual = gradients(placed.train(), tokens.npu())
    called = dict(torch.npu.host_call_stats().items() - before.items())
    assert not called.keys() & {"aten::histc", "aten::_grouped_mm"}
    torch.testing.assert_close(on_cpu(actual), gradients(model.train(), tokens))


def test_models_step_replays_with_new_routing(model):
    model.npu().bfloat16().train()
    tokens = torch.randint(1, 90, (2, 12), device="npu")
    graph, result = captured(gradients, model, tokens)
    tokens.random_(1, 90)
    graph.replay()
    assert_same_bits(result, gradients(model, tokens))


# Qwen3-Next has the router and the experts of Qwen3's other mixture.
@pytest.mark.parametrize("model", ["mixtral", "qwen3_next"], indirect=True)
@pytest.mark.usefixtures("fresh_dynamo")
def test_model_compiles_and_is_then_captured(model):
    compiled = torch.compile(model.npu().train(), fullgraph=True)
    tokens = torch.randint(1, 90, (2, 12), device="npu")
    expected = gradients(model, tokens)  # first, since Dynamo cannot install transformers' hooks
    torch.testing.assert_close(gradients(compiled, tokens), expected)
    graph, result = captured(gradients, compiled, tokens)
    tokens.random_(1, 90)
    graph.replay()
    torch.testing.assert_close(result, gradients(model, tokens))
