"""Attention's statistics, as ring attention reads them to merge blocks of keys."""

from itertools import accumulate

import pytest
import torch

import torch_npu
from support import assert_replay_is_eager, no_host_calls, on_cpu, on_npu

HEADS, WIDTH, SCALE = 3, 8, 0.4
LAYOUTS = ["BNSD", "BSND", "BSH", "SBH", "TND", "TND by token"]


def lay_out(sequences, layout):
    """From a list of [heads, positions, width]."""
    if layout.startswith("TND"):
        return torch.cat([own.transpose(0, 1) for own in sequences])
    x = torch.stack(sequences)
    orders = {"BNSD": (0, 1, 2, 3), "SBH": (2, 0, 1, 3)}
    x = x.permute(orders.get(layout, (0, 2, 1, 3)))
    return x.flatten(2) if layout.endswith("H") else x


def hidden_by(mode, mask, queries, keys):
    distance = torch.arange(keys) - torch.arange(queries)[:, None]
    from_end = distance - (keys - queries)
    given = mask[:queries, :keys]
    return [given, given, distance > 0, from_end > 0, (from_end > 0) | (from_end < -1)][mode]


def attend_block(layout, mode, mask, queries, keys, values):
    """The output, and each sequence's statistics as [heads, positions, 1]."""
    lengths = [own.shape[1] for own in queries]
    options = {"pre_tockens": 1, "next_tockens": 0} if mode == 4 else {}
    if layout.startswith("TND"):
        options["actual_seq_qlen"] = list(accumulate(lengths))
        options["actual_seq_kvlen"] = list(accumulate(own.shape[1] for own in keys))
        options["softmax_layout"] = "TND" if layout != "TND" else ""
    tensors = [lay_out(own, layout).npu() for own in (queries, keys, values)]
    options |= {"atten_mask": mask.npu(), "scale": SCALE, "sparse_mode": mode}
    with no_host_calls():
        out, *pair = torch_npu.npu_fusion_attention(*tensors, HEADS, layout[:4].strip(), **options)[
            :3
        ]

    def split(whole):
        assert whole.is_contiguous()
        assert torch.equal(whole, whole[..., :1].expand(*whole.shape[:-1], 8))
        parts = whole.cpu()[..., :1]
        if layout == "TND":
            return [own.reshape(HEADS, len(own), 1) for own in parts.split(lengths)]
        return [own.transpose(0, 1) for own in parts.split(lengths)] if "T" in layout else parts

    return out.cpu(), *map(split, pair)


def merge(layout, blocks):
    def spread(statistics):
        return lay_out([own.expand(-1, -1, WIDTH) for own in statistics], layout)

    (out, peak, total), *others = [(out, spread(a), spread(b)) for out, a, b in blocks]
    for new_out, new_peak, new_total in others:
        both = torch.maximum(peak, new_peak)
        old, new = total * (peak - both).exp(), new_total * (new_peak - both).exp()
        out, peak, total = (out * old + new_out * new) / (old + new), both, old + new
    return out


@pytest.mark.parametrize("mode", range(5))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_merged_blocks_are_attention_over_all_their_keys(layout, mode):
    """Some rows see no key of one block, and some see none of any. A packed block may be empty."""
    packed = layout.startswith("TND")
    queries = [torch.randn(HEADS, n, WIDTH) * 3 for n in ((7, 0, 4) if packed else (7, 7))]
    blocks, scores, values = [], [[] for _ in queries], [[] for _ in queries]
    for count in (3, 2, 5):
        counts = (count, 1, count % 3) if packed else (count, count)
        keys, held = ([torch.randn(HEADS, n, WIDTH) for n in counts] for _ in range(2))
        mask = torch.rand(7, count) < 0.5
        mask[1] = mask[count] = True
        blocks.append(attend_block(layout, mode, mask, queries, keys, held))
        for i, (query, key) in enumerate(zip(queries, keys, strict=True)):
            hidden = hidden_by(mode, mask, query.shape[1], key.shape[1])
            own = (query @ key.mT * SCALE).masked_fill(hidden, -torch.inf)
            scores[i].append(own)
            values[i].append(held[i])
            peak, total = (statistics[i][..., 0] for statistics in blocks[-1][1:])
            largest = torch.nn.functional.pad(own, (0, 1), value=torch.finfo().min).amax(-1)
            torch.testing.assert_close(peak, largest)
            sums = (own - largest[..., None]).exp().sum(-1)
            torch.testing.assert_close(total, sums.clamp(min=1))
    expected = [
        torch.cat(own, -1).softmax(-1).nan_to_num() @ torch.cat(held, 1)
        for own, held in zip(scores, values, strict=True)
    ]
    torch.testing.assert_close(merge(layout, blocks), lay_out(expected, layout))


def packed(x, ends=(3, 9), **options):
    lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
    return torch.ops.npu.npu_fusion_attention(x, x, x, HEADS, "TND", **lengths, **options)[:3]


def test_sequences_whose_lengths_are_zeros_take_no_part():
    x = torch.randn(12, HEADS, WIDTH, device="npu", requires_grad=True)
    out, peak, total = packed(x, (3, 9, 0, 0))
    torch.testing.assert_close([out[:9], peak[:9], total[:9]], packed(x[:9]))
    assert not out[9:].any()
    assert not (total * peak.exp())[9:].any()
    assert not torch.autograd.grad(out.sum(), x)[0][9:].any()


@pytest.mark.usefixtures("fresh_dynamo")
def test_statistics_are_the_same_replayed_compiled_and_transformed():
    x, mask = on_npu([torch.randn(9, HEADS, WIDTH), torch.ones(6, 6).triu().bool()])

    def attend(x):
        return packed(x, atten_mask=mask)

    assert_replay_is_eager(attend, x)
    expected = on_cpu(attend(x))
    torch.testing.assert_close(on_cpu(torch.compile(attend, fullgraph=True)(x)), expected)

    def loss_and_statistics(x):
        lengths = {"actual_seq_qlen": (3, 9), "actual_seq_kvlen": (3, 9)}
        results = torch_npu.npu_fusion_attention(x, x, x, HEADS, "TND", atten_mask=mask, **lengths)
        return results[0].square().sum(), results[1:3]

    grad, statistics = torch.func.grad(loss_and_statistics, has_aux=True)(x)
    torch.testing.assert_close(on_cpu(statistics), expected[1:])
    leaf = x.requires_grad_()
    torch.testing.assert_close(grad, torch.autograd.grad(loss_and_statistics(leaf)[0], leaf)[0])


def test_the_gradient_sees_the_dropout_of_its_forward():
    """The output is linear in the values, so this holds only if both drop the same weights."""
    query, key, value = torch.randn(3, 1, HEADS, 9, WIDTH, device="npu")
    value.requires_grad_()
    out = torch_npu.npu_fusion_attention(query, key, value, HEADS, "BNSD", keep_prob=0.5)[0]
    (grad,) = torch.autograd.grad(out.sum(), value)
    torch.testing.assert_close((grad * value).sum(), out.sum(), rtol=1e-4, atol=1e-4)
