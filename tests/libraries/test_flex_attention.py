"""flex_attention, against its formula in float64."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

from support import captured, no_host_calls

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(params=["eager", "cairn", "default"])
def attend(request):
    torch.compiler.reset()
    if request.param == "eager":
        return flex_attention
    return torch.compile(flex_attention, fullgraph=True, options={"npu_backend": request.param})


def factors(queries=20, keys=27, key_batch=2):
    """Two query heads share each key head, and lie between the positions, as in a transformer."""
    shapes = (2, queries, 4, 8), (key_batch, keys, 2, 8), (key_batch, keys, 2, 16)
    return [torch.randn(shape).transpose(1, 2) for shape in shapes]


def formula(query, key, value, change=lambda scores: scores, kept=True):
    key, value = (x.double().repeat_interleave(2, 1) for x in (key, value))
    scores = change(query.double() @ key.mT / math.sqrt(8))
    weights = scores.exp() * kept
    total = weights.sum(-1, keepdim=True)
    return weights / total.clamp(min=1e-300) @ value, total[..., 0]


def leaves(tensors, device):
    return [x.detach().to(device).requires_grad_() for x in tensors]


def assert_near(actual, expected, tolerance=2e-5):
    for own, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            own.detach().cpu().double(), exact.detach().double(), atol=tolerance, rtol=tolerance
        )


def test_mods_masks_and_every_gradient(attend):
    given = [*factors(), torch.randn(4, 47), torch.tensor(0.7)]
    starts = torch.tensor([0, 5])  # the second sequence's first five rows see nothing
    *placed, table, gain = on_device = leaves(given, "npu")
    first = starts.npu()

    def score_mod(score, batch, head, row, column):
        return torch.tanh(score * gain) + table[head, row - column + 26]

    def mask_mod(batch, head, row, column):
        return (column <= row) & (column >= first[batch])

    mask = create_block_mask(mask_mod, 2, None, 20, 27, device="npu", BLOCK_SIZE=8)
    out, aux = attend(*placed, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(True, True))

    *plain, exact_table, exact_gain = on_host = leaves(given, "cpu")
    rows, columns = torch.arange(20)[:, None], torch.arange(27)
    kept = (columns <= rows) & (columns >= starts.view(2, 1, 1, 1))

    def change(scores):
        return (scores * exact_gain).tanh() + exact_table[:, rows - columns + 26]

    expected, total = formula(*plain, change, kept)
    scores = change(plain[0] @ plain[1].repeat_interleave(2, 1).mT / math.sqrt(8))
    largest = scores.masked_fill(~kept, -math.inf).amax(-1)
    assert_near([out, aux.lse, aux.max_scores], [expected, total.log(), largest])
    assert out.transpose(1, 2).is_contiguous()
    pull = torch.randn(out.shape)
    loss = (out * pull.npu()).sum() + aux.lse[..., 5:].sum()
    exact_loss = (expected * pull).sum() + total[..., 5:].log().sum()
    assert_near(
        torch.autograd.grad(loss, on_device), torch.autograd.grad(exact_loss, on_host), 2e-4
    )


def test_autocast_and_new_lengths_without_gradients(attend):
    for queries, keys in ((20, 27), (9, 13), (11, 40)):
        given = factors(queries, keys)
        mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, queries, keys, "npu", 8)
        with torch.inference_mode(), torch.autocast("npu", torch.bfloat16):
            out = attend(*(x.npu() for x in given), block_mask=mask, enable_gqa=True)
        kept = torch.ones(queries, keys).tril()
        assert out.dtype == torch.bfloat16
        assert_near([out], formula(*(x.bfloat16() for x in given), kept=kept)[:1], 2e-2)


def test_compiled_it_reads_only_the_listed_blocks_and_can_be_captured():
    given = factors(16, 24, key_batch=1)
    counts, columns = torch.tensor([[[1, 2]]] * 2), torch.tensor([[[[1, 0, 2], [2, 0, 1]]]] * 2)
    mask = BlockMask.from_kv_blocks(counts.int().npu(), columns.int().npu(), BLOCK_SIZE=8)
    kept = torch.tensor([[0, 1, 0], [1, 0, 1]]).repeat_interleave(8, 0).repeat_interleave(8, 1)
    placed = [torch.zeros_like(x).npu() for x in given]
    attend = torch.compile(flex_attention, dynamic=False, options={"npu_backend": "cairn"})
    with no_host_calls():
        attend(*placed, block_mask=mask, enable_gqa=True)
        graph, out = captured(lambda: attend(*placed, block_mask=mask, enable_gqa=True))
    for target, x in zip(placed, given, strict=True):
        target.copy_(x)
    graph.replay()
    assert_near([out], formula(*given, kept=kept)[:1])
