"""torch_npu's attention for serving, against a plain loop over sequences in float64."""

from itertools import accumulate

import numpy as np
import pytest
import torch

import torch_cairn
import torch_npu
from support import captured, no_host_calls, on_npu

HEADS, GROUPS, WIDTH, BLOCK, SCALE = 4, 2, 16, 8, 0.3
TOKEN_MASK = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
score = torch_npu.npu_fused_infer_attention_score
score_v2 = torch_npu.npu_fused_infer_attention_score_v2
COMMON = {"num_heads": HEADS, "num_key_value_heads": GROUPS, "scale": SCALE}

# Each takes [batch, positions, heads, width].
ARRANGE = {
    "BSND": lambda x: x,
    "BSH": lambda x: x.flatten(2),
    "BNSD": lambda x: x.transpose(1, 2),
    "NBSD": lambda x: x.permute(2, 0, 1, 3),
    "TND": lambda x: x[0],
    "NTD": lambda x: x[0].transpose(0, 1),
}


@pytest.fixture(params=["cpu", "npu"])
def call(request):
    """Runs an op with its tensors on a device, and gives its results on the CPU."""

    def run(op, *arguments, **options):
        if request.param == "npu":
            arguments, options = on_npu((arguments, options))
        with no_host_calls(), torch.autocast("cpu"):
            results = op(*arguments, **options)
        if results is None:
            return options["out"].cpu()
        return (
            results.cpu() if isinstance(results, torch.Tensor) else [own.cpu() for own in results]
        )

    return run


def plain(query, key, value, hidden=None, bias=0, sinks=None):
    """One sequence, as [positions, heads, width]. Gives the output and its log-sum-exp."""
    key, value = (own.double().repeat_interleave(HEADS // GROUPS, 1) for own in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * SCALE + bias
    weights = scores.exp() if hidden is None else scores.exp() * ~hidden
    total = weights.sum(-1) + (0 if sinks is None else sinks.double().exp()[:, None])
    out = torch.einsum("hqk,khd->qhd", (weights / total[..., None]).nan_to_num(), value)
    return out, total.log().t()[..., None]


def outside(queries, keys, before=999, after=0, from_end=True):
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * from_end
    return (ahead < -before) | (ahead > after)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def paged(sequences):
    """A cache that holds them in shuffled blocks, with NaN in all other slots, and its table."""
    counts = [-(-len(own) // BLOCK) for own in sequences]
    order = torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(1))
    cache = torch.full((len(order), BLOCK, *sequences[0].shape[1:]), torch.nan)
    cache = cache.to(sequences[0].dtype)
    table = torch.full((len(sequences), max(counts) + 1), -1, dtype=torch.int32)
    for row, own, blocks in zip(table, sequences, order[:-1].split(counts), strict=True):
        row[: len(blocks)] = blocks
        positions = torch.arange(len(own))
        cache[blocks[positions // BLOCK], positions % BLOCK] = own
    return cache, table


def histories(lengths, width=WIDTH, dtype=torch.float32):
    return [randn(length, GROUPS, width, dtype=dtype) for length in lengths]


@pytest.mark.parametrize(
    "layout", ["BSH", "BSND", "BNSD", "BNSD_BSND", "BSH_BNSD", "BSND_NBSD", "BNSD_NBSD"]
)
def test_padded_batches_in_each_layout(call, layout):
    query, key, value = (
        randn(3, 5, HEADS, WIDTH),
        randn(3, 9, GROUPS, WIDTH),
        randn(3, 9, GROUPS, 8),
    )
    queries, keys = [5, 2, 3], [7, 9, 0]
    expected, logs = torch.zeros(3, 5, HEADS, 8), torch.full((3, 5, HEADS, 1), -torch.inf)
    for i, (m, n) in enumerate(zip(queries, keys, strict=True)):
        expected[i, :m], logs[i, :m] = plain(query[i, :m], key[i, :n], value[i, :n], outside(m, n))
    names = layout.split("_")
    options = {
        "actual_seq_lengths": queries,
        "actual_seq_lengths_kv": np.array([*keys, 4]),
        "sparse_mode": 3,
    }
    out, lse = call(
        score,
        *map(ARRANGE[names[0]], (query, key, value)),
        **COMMON | options,
        atten_mask=TOKEN_MASK,
        input_layout=layout,
        softmax_lse_flag=True,
    )
    assert out.is_contiguous()
    assert lse.dtype == torch.float32
    close(out, ARRANGE[names[-1]](expected))
    close(lse, logs.transpose(1, 2))


@pytest.mark.parametrize("queries", [1, 6])
def test_masks_windows_and_position_biases(call, queries):
    query, key, value = randn(2, queries, HEADS, WIDTH), *randn(2, 2, 9, GROUPS, WIDTH)
    given, bias = torch.rand(2, 8 if queries > 1 else 1, 16) < 0.3, randn(1, HEADS, queries, 12)
    own, is_step = given[:, :queries, :9], queries == 1
    window = {"pre_tokens": 2, "next_tokens": 1}
    for options, hidden in [
        (window, torch.tensor(False)),
        ({"atten_mask": given.to(torch.int8), "sparse_mode": 1, **window}, own),
        (
            {"atten_mask": given[:, None], **window},
            own | outside(queries, 9, 2, 1, False) & (not is_step),
        ),
        ({"atten_mask": given[:, 0] if is_step else given[0]}, own if is_step else own[0]),
        ({"atten_mask": TOKEN_MASK, "sparse_mode": 2}, outside(queries, 9, from_end=is_step)),
        ({"atten_mask": TOKEN_MASK[None], "sparse_mode": 4, **window}, outside(queries, 9, 2, 1)),
        ({"atten_mask": given, "pse_shift": bias}, own),
        ({"pse_shift": bias}, torch.tensor(False)),
    ]:
        added = bias[0, :, :, :9] if "pse_shift" in options else 0
        rows = zip(query, key, value, hidden.expand(2, queries, 9), strict=True)
        out, lse = call(score, query, key, value, input_layout="BSND", **COMMON, **options)
        close(out, torch.stack([plain(*row, added)[0] for row in rows]))
        assert lse.tolist() == [0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ["joined", "heads_first", "heads_inside", "nz", "no_table"])
def test_chunked_prefill_with_decoding_a_window_sinks_and_rope(call, form, dtype):
    queries, lengths = [1, 19, 1, 3], [300, 40, 0, 3]
    parts = [histories(lengths, width, dtype) for width in (WIDTH, 8, 4)]
    query, rope = randn(24, HEADS, WIDTH, dtype=dtype), randn(24, HEADS, 4, dtype=dtype)
    sinks, table = randn(HEADS, dtype=dtype), paged(parts[0])[1]
    key, value, key_rope = (
        {
            "joined": lambda cache: cache.flatten(2),
            "heads_first": lambda cache: cache.transpose(1, 2).contiguous(),
            "heads_inside": lambda cache: cache,
            "nz": lambda cache: cache.unflatten(3, (-1, 4)).permute(0, 2, 3, 1, 4).contiguous(),
            "no_table": lambda _, own=own: torch.cat(own),
        }[form](paged(own)[0])
        for own in parts
    )
    out, lse = call(
        score_v2,
        query,
        key,
        value,
        query_rope=rope,
        key_rope=key_rope,
        atten_mask=TOKEN_MASK,
        actual_seq_qlen=list(accumulate(queries)),
        actual_seq_kvlen=list(accumulate(lengths)) if form == "no_table" else torch.tensor(lengths),
        block_table=None if form == "no_table" else table,
        block_size=BLOCK,
        learnable_sink=sinks,
        num_query_heads=HEADS,
        num_key_value_heads=GROUPS,
        softmax_scale=SCALE,
        input_layout="TND_NTD",
        sparse_mode=4,
        pre_tokens=29,
        next_tokens=0,
        return_softmax_lse=True,
    )
    expected = [
        plain(q, torch.cat([k, r], -1), v, outside(len(q), len(k), 29), sinks=sinks)
        for q, k, v, r in zip(torch.cat([query, rope], -1).split(queries), *parts, strict=True)
    ]
    assert out.dtype == dtype
    close(
        out.transpose(0, 1),
        torch.cat([own[0] for own in expected]),
        4 * torch.finfo(dtype).eps + 1e-5,
    )
    close(lse, torch.cat([own[1] for own in expected]))


@pytest.mark.parametrize("mode", ["tensor", "joint", 0, 1, 2, 3, 4, 5])
def test_int8_caches(call, mode):
    query, table = randn(2, 1, HEADS, WIDTH), torch.tensor([[3, 0], [1, 2]], dtype=torch.int32)
    codes = torch.randint(-128, 128, (2, 4, BLOCK, GROUPS, WIDTH), dtype=torch.int8)

    def gathered(cache):
        return cache[:, table].flatten(2, 3)

    shape, by_sequence = {
        "tensor": ((1,), lambda x: x[..., None, None, None]),
        "joint": ((GROUPS * WIDTH,), lambda x: x.view(2, 1, 1, GROUPS, WIDTH)),
        0: ((1, GROUPS, 1, WIDTH), lambda x: x.transpose(2, 3)),
        1: ((1, 2, 2 * BLOCK), lambda x: x[:, 0, :, :, None, None]),
        2: ((GROUPS,), lambda x: x[:, None, None, :, None]),
        3: ((2, GROUPS, 2 * BLOCK), lambda x: x.mT[..., None]),
        4: ((4, BLOCK), lambda x: gathered(x)[..., None, None]),
        5: ((4, GROUPS, BLOCK), lambda x: gathered(x.mT)[..., None]),
    }[mode]
    scales, offsets = torch.rand(2, *shape) / 50, randn(2, *shape) * 9
    options = {"antiquant_scale": scales, "antiquant_offset": offsets}
    if mode != "joint":
        options = {
            f"{name}_antiquant_{part}": given
            for name, *own in zip(("key", "value"), scales, offsets, strict=True)
            for part, given in zip(
                ("scale", "offset", "mode"), (*own, 0 if mode == "tensor" else mode), strict=True
            )
        }
    options |= {"block_table": table, "actual_seq_lengths_kv": [13]}
    out, _ = call(score, query.flatten(2), *codes.flatten(3), **COMMON, **options)
    keys, values = ((gathered(codes) + by_sequence(offsets)) * by_sequence(scales))[:, :, :13]
    close(
        out,
        torch.stack([plain(*own)[0] for own in zip(query, keys, values, strict=True)]).flatten(2),
    )


def test_left_padding_a_shared_prefix_and_an_int8_output(call):
    query, key, value = randn(2, 4, HEADS, WIDTH), *randn(2, 2, 9, GROUPS, WIDTH)

    def attend(**options):
        return call(score, query, key, value, input_layout="BSND", **COMMON, **options)[0]

    lengths = {"actual_seq_lengths": [3, 1], "actual_seq_lengths_kv": [5, 7]}
    out = attend(query_padding_size=torch.tensor([1]), kv_padding_size=torch.tensor([2]), **lengths)
    expected = torch.zeros_like(query)
    expected[0, :3] = plain(query[0, :3], key[0, 2:7], value[0, 2:7])[0]
    expected[1, 2:3] = plain(query[1, 2:3], key[1, :7], value[1, :7])[0]
    close(out, expected)

    prefixes = randn(2, 1, 5, GROUPS, WIDTH)
    options = {"key_shared_prefix": prefixes[0], "value_shared_prefix": prefixes[1]}
    out = attend(**options, actual_shared_prefix_len=[3], actual_seq_lengths_kv=[6])
    whole = [
        torch.cat([own[0, :3], cache[1, :6]])
        for own, cache in zip(prefixes, (key, value), strict=True)
    ]
    close(out[1], plain(query[1], *whole)[0])

    scale, offset = 50 + 99 * torch.rand(HEADS, WIDTH), randn(HEADS, WIDTH)
    out = attend(quant_scale2=scale, quant_offset2=offset)
    exact = (plain(query[0], key[0], value[0])[0] * scale + offset).clamp(-128, 127)
    assert out.dtype == torch.int8
    assert (out[0] - exact).abs().max() < 0.501


def test_the_older_ops_for_prefill_and_decoding(call):
    query, key, value = randn(1, 5, HEADS, WIDTH), *randn(2, 1, 9, GROUPS, WIDTH)
    options = {"num_heads": HEADS, "num_key_value_heads": GROUPS, "scale_value": SCALE}
    tensors = [own.flatten(2) for own in (query, key, value)]
    mask = torch.rand(5, 9) < 0.2
    out = call(torch_npu.npu_prompt_flash_attention, *tensors, atten_mask=mask, **options)
    close(
        out[0],
        plain(query[0], key[0], value[0], mask | outside(5, 9, from_end=False))[0].flatten(1),
    )
    (keys, table), (values, _) = paged(list(key)), paged(list(value))
    options |= {"block_table": table, "block_size": BLOCK, "actual_seq_lengths": [9]}
    step = tensors[0][:, :1], keys.flatten(2), values.flatten(2)
    out = call(torch_npu.npu_incre_flash_attention, *step, **options)
    close(out[0], plain(query[0, :1], key[0], value[0])[0].flatten(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_atb_ops_write_into_out(call, dtype):
    lengths = [11, 0, 4]
    keys, values = histories(lengths, dtype=dtype), histories(lengths, dtype=dtype)
    query = randn(15, HEADS, WIDTH, dtype=dtype)
    options = {"num_heads": HEADS, "num_kv_heads": GROUPS, "scale_value": SCALE}
    causal = outside(12, 12)
    mask = causal.to(dtype) if dtype == torch.bfloat16 else (-1e4 * causal).to(dtype)
    for op, more in (("_npu_flash_attention", {"mask": mask}), ("_npu_flash_attention_unpad", {})):
        packed = query, torch.cat(keys), torch.cat(values)
        more |= {
            "seq_len": torch.tensor(lengths, dtype=torch.int32),
            "out": torch.empty_like(query),
        }
        rows = zip(query.split(lengths), keys, values, strict=True)
        expected = [plain(*own, outside(*[len(own[0])] * 2) & ("mask" in more))[0] for own in rows]
        close(
            call(getattr(torch.ops.atb, op), *packed, **options, **more), torch.cat(expected), 2e-2
        )
    (key_cache, table), (value_cache, _) = paged(keys), paged(values)
    options |= {"block_table": table, "context_lens": torch.tensor(lengths), "out": query[:4] + 1}
    out = call(torch_npu._npu_paged_attention, query[:4], key_cache, value_cache, **options)
    expected = [plain(*own)[0] for own in zip(query[:3, None], keys, values, strict=True)]
    close(out, torch.cat([*expected, torch.zeros(1, HEADS, WIDTH)]), 2e-2)


def test_partial_results_merge_into_the_whole(call):
    query, key, value = randn(3, HEADS, WIDTH), *randn(2, 9, GROUPS, WIDTH)
    parts = [plain(query, key[own], value[own]) for own in (slice(4), slice(0), slice(4, 9))]
    outs = [out.float().flatten(0, 1) for out, _ in parts] + [torch.full((12, WIDTH), torch.nan)]
    logs = [log.float().flatten() for _, log in parts] + [torch.full((12,), torch.inf)]
    out, lse = call(torch_npu.npu_attention_update, logs, outs, 1)
    close(out, plain(query, key, value)[0].flatten(0, 1))
    close(lse, plain(query, key, value)[1].flatten())
    out, lse = call(torch_npu.npu_attention_update, logs[1::2], outs[1::2], 0)
    assert (out.abs().max(), lse.numel()) == (0, 0)


def decoding(lengths):
    keys, values = histories(lengths), histories(lengths)
    (key_cache, table), (value_cache, _) = paged(keys), paged(values)

    def expected(query, used):
        rows = zip(query.cpu()[:, None], keys, values, used, strict=True)
        return torch.cat([plain(q, k[:n], v[:n])[0] for q, k, v, n in rows])

    return *on_npu((randn(len(lengths), HEADS, WIDTH), key_cache, value_cache, table)), expected


def test_a_graph_keeps_the_hosts_lengths_and_follows_the_devices():
    query, key_cache, value_cache, table, expected = decoding([20, 9])
    on_host, on_device = torch.tensor([17, 2]), torch.tensor([3, 3], device="npu")
    outs, unused = query.new_empty(3, *query.shape), query.new_empty(1)
    caches = key_cache.flatten(2), value_cache.flatten(2)
    options = COMMON | {"block_table": table, "input_layout": "TND", "actual_seq_lengths": [1, 2]}

    def step():
        for lengths, out in zip((on_host, on_device), outs, strict=False):
            given = query, key_cache, value_cache, GROUPS, HEADS, SCALE, table, lengths, out
            workspace = torch_npu._npu_paged_attention_get_workspace(*given)
            torch_npu._npu_paged_attention(*given, workspace=workspace)
        own = options | {"actual_seq_lengths_kv": [20, 1]}
        workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(
            query, *caches, **own
        )
        op = torch.ops.npu.npu_fused_infer_attention_score
        op.out(query, *caches, **own, workspace=workspace, out=[outs[2], unused])

    graph, _ = captured(step)
    query.normal_()
    on_host.fill_(1)
    on_device.copy_(torch.tensor([19, 8]))
    graph.replay()
    for out, used in zip(outs.cpu(), ([17, 2], [19, 8], [20, 1]), strict=True):
        close(out, expected(query, used))


def test_a_graph_is_updated_with_new_lengths():
    query, key_cache, value_cache, table, expected = decoding([20, 9])
    options = COMMON | {"block_table": table, "input_layout": "TND", "actual_seq_lengths": [1, 2]}
    out = [torch.empty_like(query), query.new_empty(1)]
    graph, _ = captured(
        lambda: score.out(
            query, key_cache, value_cache, actual_seq_lengths_kv=[1, 1], out=out, **options
        ),
        auto_dispatch_capture=True,
    )
    for used in ([5, 9], [20, 2]):
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": used}])
        graph.replay()
        close(out[0].cpu(), expected(query, used))


@pytest.mark.usefixtures("fresh_dynamo")
def test_compiled_calls_follow_their_lengths():
    query, key_cache, value_cache, table, expected = decoding([20, 9])
    options = COMMON | {"block_table": table, "input_layout": "BSND"}

    @torch.compile(fullgraph=True, dynamic=True)
    def step(numbers, lengths, out):
        given = query, key_cache, value_cache, GROUPS, HEADS, SCALE, table, lengths, out
        torch_npu._npu_paged_attention(*given)
        return score(
            query[:, None], key_cache, value_cache, actual_seq_lengths_kv=numbers, **options
        )[0]

    for used in ([5, 9], [20, 2]):
        out = torch.empty_like(query)
        with no_host_calls():
            result = step(used, torch.tensor(used), out)
        close(result[:, 0].cpu(), expected(query, used))
        close(out.cpu(), expected(query, used))


@pytest.mark.parametrize(("layout", "seen"), [("BSH", 5), ("BSND", 20)])
def test_a_paged_step_in_bsh_sees_its_last_pre_tokens_keys(call, layout, seen):
    lengths = [20, 5, 3]
    query, keys, values = randn(3, 1, HEADS, WIDTH), histories(lengths), histories(lengths)
    (key_cache, table), (value_cache, _) = paged(keys), paged(values)
    tensors = ARRANGE[layout](query), key_cache.flatten(2), value_cache.flatten(2)
    options = {"block_table": table, "actual_seq_lengths_kv": lengths, "pre_tokens": 5}
    out, _ = call(score, *tensors, input_layout=layout, **COMMON, **options)
    rows = zip(query, keys, values, strict=True)
    close(out.view_as(query), torch.stack([plain(q, k[-seen:], v[-seen:])[0] for q, k, v in rows]))


def test_a_steps_mask_is_read_when_the_batch_is_as_long_as_the_keys(call):
    query, key, value = randn(3, 1, HEADS, WIDTH), *randn(2, 3, 3, GROUPS, WIDTH)
    mask = torch.eye(3, dtype=torch.bool)[:, None]
    options = {"input_layout": "BSND", "atten_mask": mask, "sparse_mode": 3}
    rows = zip(query, key, value, mask, strict=True)
    expected = torch.stack([plain(*row)[0] for row in rows])
    close(call(score, query, key, value, **COMMON, **options)[0], expected)


def test_a_paged_batch_may_be_empty(call):
    query, cache = randn(0, 1, HEADS * WIDTH), randn(2, BLOCK, GROUPS * WIDTH)
    options = {"block_table": torch.zeros(0, 2, dtype=torch.int32), "actual_seq_lengths_kv": []}
    assert call(score, query, cache, cache, **COMMON, **options)[0].shape == query.shape


def test_export_refuses_it(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return score(x, x, x, actual_seq_lengths_kv=[2])[0]

    with pytest.raises(RuntimeError, match="cannot hold paged attention"):
        torch_cairn.export(Model(), torch.ones(1, 3, WIDTH), tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    "name",
    [
        "npu_fused_infer_attention_score",
        "npu_fused_infer_attention_score_v2",
        "npu_prompt_flash_attention",
        "npu_incre_flash_attention",
    ],
)
def test_every_keyword_is_taken_at_its_default(call, name):
    op, x = getattr(torch.ops.npu, name), torch.ones(1, 1, WIDTH)
    defaults = {own.name: own.default_value for own in op.default._schema.arguments[3:]}
    for function in (op, getattr(torch_npu, name)):
        close(call(function, x, x, 2 * x, **defaults)[0].flatten(), 2 * x.flatten())


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"actual_seq_lengths_kv": [17]}, RuntimeError, "from 0 to 17, but there is room for 16"),
        ({"actual_seq_lengths_kv": None}, RuntimeError, "block table needs"),
        (
            {"block_table": torch.tensor([[0, 2]], dtype=torch.int32)},
            (IndexError, RuntimeError),
            "cache of 2 blocks",
        ),
        ({"block_size": 4}, RuntimeError, "block_size of 4"),
        ({"num_heads": 3}, RuntimeError, "3 heads"),
        ({"input_layout": "SBH"}, RuntimeError, "input_layout"),
        ({"atten_mask": torch.zeros(1, 8, dtype=torch.bool)}, RuntimeError, "cannot cover"),
        ({"antiquant_scale": torch.ones(2)}, RuntimeError, "int8"),
        ({"out": [torch.ones(3), torch.ones(1)]}, RuntimeError, "the output should be"),
        ({"sparse_mode": 9}, NotImplementedError, "sparse_mode"),
        ({"dequant_scale1": torch.ones(1)}, NotImplementedError, "dequant_scale1"),
    ],
)
def test_bad_arguments_are_refused(call, changes, error, text):
    cache, table = randn(2, BLOCK, GROUPS * WIDTH), torch.tensor([[1, 0]], dtype=torch.int32)
    options = COMMON | {"block_table": table, "actual_seq_lengths_kv": [9]} | changes
    with pytest.raises(error, match=text):
        call(score, randn(1, 1, HEADS * WIDTH), cache, cache, **options)
