"""torch_npu's norms, activations, losses and rotations against formulas in float64."""

import math

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu
from support import assert_replay_is_eager, captured, no_host_calls, on_cpu, on_npu

TARGET, POSITIONS = [2, 0, -100, 6, 2], [[3, 0, 6], [1, 1, 5], [2, 6, 4]]


def gelu(x, is_tanh=False):
    if is_tanh:
        return x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2
    return x * (1 + (x / math.sqrt(2)).erf()) / 2


def geglu(gate, value, is_tanh):
    return gelu(gate, is_tanh) * value, gelu(gate, is_tanh).detach()


def swiglu(x):
    gate, value = x.chunk(2, -1)
    return gate * gate.sigmoid() * value


def rms_norm(x, gamma):
    rstd = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return x * rstd * gamma, rstd.detach()


def layer_norm(x, gamma=1, beta=0):
    mean, rstd = x.mean(-1, keepdim=True), (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
    return (x - mean) * rstd * gamma + beta, mean.detach(), rstd.detach()


def group_norm_silu(x, weight, bias):
    y, mean, rstd = layer_norm(x.reshape(2, 3, -1))
    y = y.view(x.shape) * weight[:, None] + bias[:, None]
    return y * y.sigmoid(), mean[..., 0], rstd[..., 0]


def cross_entropy(x, weight, reduction, smoothing):
    log_prob, target = x - x.logsumexp(1, keepdim=True), torch.tensor(TARGET)
    chosen = (target[:, None] == torch.arange(7)).double()
    shares = (chosen * (1 - smoothing) + smoothing / 7) * (target[:, None] >= 0)
    losses = -(shares * weight * log_prob).sum(1)
    total = losses.sum(0, keepdim=True)
    loss = {"none": losses, "sum": total, "mean": total / (chosen * weight).sum()}[reduction]
    return loss, log_prob.detach(), x.new_empty(0), x.new_empty(0)


def rotary(x, cos, sin, is_interleaved=False):
    width = x.size(-1)
    matrix = torch.zeros(width, width, dtype=x.dtype)
    for pair in range(width // 2):
        first, second = (2 * pair, 2 * pair + 1) if is_interleaved else (pair, pair + width // 2)
        matrix[second, first], matrix[first, second] = -1, 1
    return x * cos + x @ matrix * sin


def by_position(x, cache, rows, is_interleaved=False):
    """Pair `i` of each head of 12 takes its angle from row `rows[i]` of the positions."""
    heads, pairs = x.view(3, -1, 12), len(rows)
    out = heads.clone()
    for token in range(3):
        for pair, row in enumerate(rows):
            cos, sin = cache[POSITIONS[row][token], pair::pairs]
            a, b = (2 * pair, 2 * pair + 1) if is_interleaved else (pair, pair + pairs)
            out[token, :, a] = heads[token, :, a] * cos - heads[token, :, b] * sin
            out[token, :, b] = heads[token, :, b] * cos + heads[token, :, a] * sin
    return out.view(x.shape)


def gradients(function, grad, *arguments):
    return torch.func.vjp(function, *arguments)[1](grad)


def rotary_embedding(names, positions, qkv, cache, is_neox_style):
    """On columns of one projection, whose values it must leave alone."""
    qkv = qkv.clone()
    names._npu_rotary_embedding(positions[0], qkv[:, :24], qkv[:, 24:36], 12, cache, is_neox_style)
    return qkv


def applied_in_place(names, query, key, cos, sin):
    query, key = query.clone(), key.clone()
    results = names.npu_apply_rotary_pos_emb(
        query, key, cos, sin, layout="BSND", rotary_mode="half"
    )
    return *results, query, key


def loss_case(reduction, smoothing):
    return (
        lambda names, x, target, weight: names.npu_cross_entropy_loss(
            x, target, weight.detach().float().abs(), reduction, label_smoothing=smoothing
        ),
        lambda x, _, weight: cross_entropy(x, weight.detach().abs(), reduction, smoothing),
        [(5, 7), TARGET, (7,)],
    )


def mrope_case(rows, is_interleaved=False, **options):
    return (
        lambda names, positions, *given: names.npu_mrope(
            positions if any(rows) else positions[0], *given, 12, **options
        ),
        lambda _, q, k, cache: [by_position(x, cache, rows, is_interleaved) for x in (q, k)],
        [POSITIONS, (3, 24), (3, 12), (7, 2 * len(rows))],
    )


ROTARY = [(2, 3, 2, 8), (1, 3, 1, 8), (1, 3, 1, 8)]

# A call by either name, its formula, and each argument's shape or its list of integers.
CASES = {
    "rms_norm": (
        lambda names, *given: names.npu_rms_norm(*given, epsilon=1e-6),
        rms_norm,
        [(3, 8), (8,)],
    ),
    "add_rms_norm": (
        lambda names, *given: names.npu_add_rms_norm(*given, epsilon=1e-6),
        lambda a, b, gamma: (*rms_norm(a + b, gamma), a + b),
        [(3, 8), (3, 8), (8,)],
    ),
    "gemma_rms_norm": (
        lambda names, *given: names.npu_gemma_rms_norm(*given, epsilon=1e-6),
        lambda x, gamma: rms_norm(x, 1 + gamma),
        [(3, 8), (8,)],
    ),
    "rms_norm_backward": (
        lambda names, dy, x, gamma: names.npu_rms_norm_backward(
            dy, x, gamma, names.npu_rms_norm(x, gamma)[1]
        ),
        lambda *given: gradients(lambda x, gamma: rms_norm(x, gamma)[0], *given),
        [(2, 3, 8), (2, 3, 8), (8,)],
    ),
    "layer_norm_eval": (
        lambda names, x, gamma, beta: names.npu_layer_norm_eval(x, [8], gamma.float(), beta),
        lambda *given: layer_norm(*given)[0],
        [(3, 8), (8,), (8,)],
    ),
    "layer_norm_eval_plain": (
        lambda names, x: names.npu_layer_norm_eval(x, (8,), weight=None, bias=None, eps=1e-5),
        lambda x: layer_norm(x)[0],
        [(3, 8)],
    ),
    "add_layer_norm": (
        lambda names, *given: names.npu_add_layer_norm(
            *given, epsilon=1e-5, additional_output=False
        ),
        lambda a, b, gamma, beta: (*layer_norm(a + b, gamma, beta), a + b),
        [(2, 3, 8), (2, 3, 8), (8,), (8,)],
    ),
    "group_norm_silu": (
        lambda names, *given: names.npu_group_norm_silu(*given, 3, eps=1e-5),
        group_norm_silu,
        [(2, 6, 5), (6,), (6,)],
    ),
    "swiglu": (lambda names, x: names.npu_swiglu(x, dim=-1), swiglu, [(3, 8)]),
    "swiglu_backward": (
        lambda names, *given: names.npu_swiglu_backward(*given, dim=-1),
        lambda *given: gradients(swiglu, *given),
        [(3, 4), (3, 8)],
    ),
    "geglu": (
        lambda names, x: names.npu_geglu(x, dim=-1, approximate=1, activate_left=False),
        lambda x: geglu(x[:, 4:], x[:, :4], True),
        [(3, 8)],
    ),
    "geglu_left": (
        lambda names, x: names.npu_geglu(x, 0, 0, True),
        lambda x: geglu(x[:2], x[2:], False),
        [(4, 5)],
    ),
    "gelu_mul": (
        lambda names, x: names.npu_gelu_mul(x, approximate="none"),
        lambda x: gelu(x[:, :4]) * x[:, 4:],
        [(3, 8)],
    ),
    "pointwise": (
        lambda names, x: [
            names.npu_fast_gelu(x),
            names.npu_gelu(x, approximate="none"),
            names.npu_silu(x),
        ],
        lambda x: [x / (1 + (-1.702 * x).exp()), gelu(x), x / (1 + (-x).exp())],
        [(3, 8)],
    ),
    "cross_entropy": (
        lambda names, x, target: names.npu_cross_entropy_loss(
            x,
            target,
            weight=None,
            reduction="mean",
            ignore_index=-100,
            label_smoothing=0.0,
            lse_square_scale_for_zloss=0.0,
            return_zloss=False,
        ),
        lambda x, _: cross_entropy(x, 1, "mean", 0),
        [(5, 7), TARGET],
    ),
    "cross_entropy_none": loss_case("none", 0),
    "cross_entropy_sum": loss_case("sum", 0.2),
    "cross_entropy_mean": loss_case("mean", 0.2),
    "rotary_mul": (
        lambda names, *given: names.npu_rotary_mul(*given, rotary_mode="half", rotate=None),
        rotary,
        ROTARY,
    ),
    "rotary_mul_by_matrix": (
        lambda names, x, cos, sin, matrix: names.npu_rotary_mul(x, cos, sin, rotate=matrix),
        lambda x, cos, sin, matrix: x * cos + x @ matrix * sin,
        [*ROTARY, (8, 8)],
    ),
    "rotary_mul_backward": (
        lambda names, *given: names.npu_rotary_mul_backward(*given, "interleave"),
        lambda *given: gradients(lambda *inner: rotary(*inner, True), *given),
        [ROTARY[0], *ROTARY],
    ),
    "interleave_rope": (
        lambda names, *given: names.npu_interleave_rope(*given),
        lambda x, cos, sin: rotary(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin),
        ROTARY,
    ),
    "apply_rotary_pos_emb": (
        applied_in_place,
        lambda q, k, cos, sin: [rotary(q, cos, sin), rotary(k, cos, sin)] * 2,
        [(2, 3, 4, 8), *ROTARY],
    ),
    "rotary_embedding": (
        lambda *given: rotary_embedding(*given, True),
        lambda _, x, cache: torch.cat([by_position(x[:, :36], cache, [0] * 6), x[:, 36:]], 1),
        [POSITIONS, (3, 48), (7, 12)],
    ),
    "rotary_embedding_partial": (
        lambda *given: rotary_embedding(*given, False),
        lambda _, x, cache: torch.cat([by_position(x[:, :36], cache, [0] * 4, True), x[:, 36:]], 1),
        [POSITIONS, (3, 48), (7, 8)],
    ),
    "mrope_plain": mrope_case(
        [0] * 6, mrope_section=None, rotary_mode="half", cache_mode="default"
    ),
    "mrope_sections": mrope_case(
        [0, 1, 1, 2], True, mrope_section=[1, 2, 1], rotary_mode="interleaved"
    ),
    "mrope_interleaved": mrope_case(
        [0, 1, 2, 0, 1, 0], mrope_section=[3, 2, 1], cache_mode="interleave"
    ),
}
INFERENCE = ("backward", "apply_", "rotary_embedding", "mrope")


def arguments_of(name, dtype=torch.float32):
    return [
        torch.randn(own).to(dtype) if isinstance(own, tuple) else torch.tensor(own)
        for own in CASES[name][2]
    ]


def results_and_gradients(name, function, arguments):
    is_trained = not any(word in name for word in INFERENCE)
    leaves = [
        own.detach().requires_grad_(is_trained and own.is_floating_point()) for own in arguments
    ]
    results = tree_leaves(function(*leaves))
    pulled = [own for own in results if own.requires_grad]
    pulls = [(torch.arange(own.numel(), device=own.device) % 3 - 1).view_as(own) for own in pulled]
    if is_trained:
        torch.autograd.backward(
            pulled, [pull.to(own.dtype) + 0.5 for pull, own in zip(pulls, pulled, strict=True)]
        )
    return results, [own.grad for own in leaves]


def doubled(tree):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, tree)


@pytest.mark.parametrize(
    ("names", "dtype", "tolerance"),
    [(torch.ops.npu, torch.float32, 2e-5), (torch_npu, torch.bfloat16, 4e-2)],
    ids=["float32", "bfloat16"],
)
@pytest.mark.parametrize("name", CASES)
def test_each_device_gives_the_formula(name, names, dtype, tolerance):
    (call, formula, _), arguments = CASES[name], arguments_of(name, dtype)
    expected = on_cpu(results_and_gradients(name, formula, doubled(arguments)))
    dtypes = []
    for placed in arguments, on_npu(arguments):
        with no_host_calls():
            actual = on_cpu(results_and_gradients(name, lambda *own: call(names, *own), placed))
        torch.testing.assert_close(doubled(actual), expected, rtol=tolerance, atol=tolerance)
        dtypes.append([own.dtype for own in actual[0]])
    assert dtypes[0] == dtypes[1]
    assert dtypes[0][0] == dtype


def every(names, cases, arguments):
    return [CASES[name][0](names, *own) for name, own in zip(cases, arguments, strict=True)]


def test_a_replay_gives_eager_bits():
    arguments = on_npu([arguments_of(name) for name in CASES])
    assert_replay_is_eager(every, torch_npu, CASES, arguments)


def test_a_replay_follows_new_positions():
    (call, formula, _), arguments = CASES["rotary_embedding"], arguments_of("rotary_embedding")
    positions, *rest = on_npu([arguments[0] * 0, *arguments[1:]])
    graph, result = captured(call, torch_npu, positions, *rest)
    positions.copy_(arguments[0])
    graph.replay()
    torch.testing.assert_close(result.cpu(), formula(*arguments))


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize(
    ("names", "cases"),
    [(torch_npu, list(CASES)), (torch.ops.npu, ["apply_rotary_pos_emb", "rotary_embedding"])],
    ids=["module", "ops_in_place"],
)
def test_all_trace_into_one_graph(names, cases):
    arguments = on_npu([arguments_of(name) for name in cases])
    compiled = torch.compile(every, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(names, cases, arguments), every(names, cases, arguments))


@pytest.mark.parametrize("device", ["npu", "cpu"])
def test_statistics_and_the_weights_gradient_are_float32(device):
    x, gamma = (own.to(device) for own in arguments_of("rms_norm", torch.float16))
    rstd = torch_npu.npu_rms_norm(x, gamma)[1]
    assert (
        rstd.dtype == torch_npu.npu_rms_norm_backward(x, x, gamma, rstd)[1].dtype == torch.float32
    )


@pytest.mark.parametrize("device", ["npu", "cpu"])
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, _: torch_npu.npu_geglu(x[:, :3]), RuntimeError, "should be even"),
        (lambda x, _: torch_npu.npu_geglu(x, approximate=2), RuntimeError, "approximate"),
        (lambda x, _: torch_npu.npu_fast_gelu(x.long()), RuntimeError, "floating"),
        (
            lambda x, _: torch_npu.npu_rms_norm(x, x[0, :1]),
            RuntimeError,
            r"should have shape \[4\]",
        ),
        (lambda x, _: torch_npu.npu_rotary_mul(x, x[:, :1], x), RuntimeError, "should broadcast"),
        (
            lambda x, at: torch_npu.npu_cross_entropy_loss(x, at, return_zloss=True),
            NotImplementedError,
            "zloss",
        ),
        (lambda x, at: torch_npu.npu_mrope(at, x, x, x, 2), RuntimeError, "cannot rotate 4"),
        (lambda x, at: torch_npu.npu_mrope(at[:2], x, x, x, 4), RuntimeError, "not 2 tokens"),
        (lambda x, at: torch_npu.npu_mrope(at - 1, x, x, x, 4)[0].cpu(), IndexError, "out of"),
        (
            lambda x, at: torch_npu.npu_mrope(at.expand(3, 4), x, x, x, 4, mrope_section=[1, 1, 1]),
            RuntimeError,
            "add up to 2",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, words, device):
    with pytest.raises(error, match=words):
        call(torch.ones(4, 4, device=device), torch.arange(4, device=device))
