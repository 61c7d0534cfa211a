"""Reading and writing through boolean masks, `nonzero` and `equal`."""

import math

import pytest
import torch

from support import (
    DTYPES,
    assert_native_agrees,
    assert_same_bits,
    captured,
    no_host_calls,
    on_npu,
    sample,
    with_gradients,
)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nonzero_lists_coordinates_as_the_cpu_does(dtype):
    def draw(*shape):
        return sample(shape, dtype, special=True) * (torch.rand(shape) < 0.6)

    one = torch.ones((), dtype=dtype)
    for x in (one, one * 0, draw(0, 3), draw(77), draw(7, 1, 5, 3), draw(9, 8).t()[1::2]):
        placed, expected = on_npu(x), x.nonzero()
        with no_host_calls():
            actual, count = placed.nonzero(), placed.count_nonzero()
        assert torch.equal(actual.cpu(), expected)
        assert (actual.stride(), count.item()) == (expected.stride(), len(expected))


@pytest.mark.parametrize("share", [0, 1e-5, 0.5, 1])
def test_nonzero_of_a_large_mask(share):
    assert_native_agrees(torch.nonzero, torch.rand(3, 49, 4099) < share)


def test_a_mask_larger_than_the_budget_is_read(placement):
    x = sample((5, 1 << 20))
    placement.configure("16M")
    assert_native_agrees(lambda x: x[x > 2], x)


def written(x, where, values, **options):
    x = x.clone()
    if options:
        return x.index_put_(where, values, **options)
    x[where] = values
    return x


USES = {
    "whole": lambda x, m: x[m],
    "rows": lambda x, m: x[m[:, 0, 0]],
    "inner": lambda x, m: x[:, m[0]],
    "with indices": lambda x, m: x[m[:, 0, 0], :, m[0, 0, :1].long()],
    "none": lambda x, m: x[m & ~m],
    "select": lambda x, m: (x.masked_select(m), x[0].masked_select(m[:, :1]))[1],
    "number": lambda x, m: written(x, m, 3),
    "number in the middle": lambda x, m: written(x, (slice(None), m[0, :, 0]), 3),
    "element": lambda x, m: written(x, m, x[1, 2, 3]),
    "row": lambda x, m: written(x, m[..., 0], x[0, 0]),
    "values": lambda x, m: written(x, m, x[m].flip(0)),
    "sum": lambda x, m: written(x, (m,), x[0, 0, 0], accumulate=True),
    "scatter": lambda x, m: x.masked_scatter(m, x.flip(0)),
    "strided scatter": lambda x, m: x.clone().masked_scatter_(m[..., :1], x.flip(1)),
}


@pytest.mark.parametrize("name", USES)
def test_a_mask_reads_and_writes_as_on_the_cpu(name):
    mask = torch.rand(5, 6, 7) < 0.5
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool):
        for x in (sample((5, 6, 7), dtype, True), sample((7, 6, 5), dtype).permute(2, 1, 0)):
            assert_native_agrees(USES[name], x, mask, rtol=0, atol=0)
    assert_native_agrees(
        lambda x, m: with_gradients(lambda x: USES[name](x, m))(x), sample((5, 6, 7)), mask
    )


def test_a_mask_may_stay_on_the_cpu():
    x, mask = sample((4, 5)), torch.rand(4, 5) < 0.5
    assert_native_agrees(lambda x: (x[mask], written(x, mask, 2)), x)


def test_writes_that_need_no_count_are_captured_and_follow_the_mask():
    def run(x, mask):
        return [USES[name](x, mask) for name in ("number", "element", "row", "scatter")]

    x, masks = sample((5, 6, 7)), torch.rand(2, 5, 6, 7) < 0.5
    placed, mask = x.npu(), masks[0].npu()
    with no_host_calls():
        graph, results = captured(run, placed, mask)
        mask.copy_(masks[1])
        graph.replay()
        assert_same_bits(results, run(x, masks[1]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, m: x[m[:2]], "shape of the mask"),
        (lambda x, m: x.index_put_((m[:2],), x.sum()), "shape of the mask"),
        (lambda x, m: x.index_put_((m,), x.new_ones(2)), "shape mismatch"),
        (lambda x, m: x.masked_select(m[:2]), "must match the size"),
        (lambda x, m: x.masked_select(m.long()), "BoolTensor"),
        (lambda x, m: x.masked_scatter(m, x.new_ones(2)), "Number of elements of source"),
        (lambda x, m: torch.nonzero(m, out=x.new_empty(0)), "Long"),
    ],
)
def test_a_bad_mask_gets_pytorchs_own_error(function, message):
    for device in ("cpu", "npu"):
        x = torch.ones(3, device=device)
        with pytest.raises((RuntimeError, IndexError), match=message):
            function(x, x.bool())
        assert x.tolist() == [1, 1, 1]


def test_equal_compares_shapes_and_values():
    large = sample((3, 300, 200))
    late = large.clone()
    late[-1, -1, -1] += 1
    nan, zero = torch.tensor([math.nan]), torch.zeros(1)
    pairs = [(large, large.clone()), (large, late), (large, -large), (large, large[:1])]
    pairs += [(nan, nan), (zero, -zero), (zero, zero.long()), (zero, zero[0]), (zero[:0], nan[:0])]
    for pair in pairs:
        placed = on_npu(pair)
        with no_host_calls():
            assert torch.equal(*placed) is torch.equal(*pair)
