"""Ascend's dialect of Triton, against PyTorch's slicing."""

import pytest
import torch

from support import import_triton

triton, tl = import_triton()

import triton.language.extra.cann.extension as al  # noqa: E402
from triton.language.extra.ascend.libdevice import pow as ascend_pow  # noqa: E402
from triton.language.extra.cann import extract_slice, get_element, insert_slice  # noqa: E402
from triton.language.math import tanh  # noqa: E402


@triton.jit
def positions(SHAPE: tl.constexpr):
    return tl.reshape(tl.arange(0, tl.zeros(SHAPE, tl.int8).numel), SHAPE)


@triton.jit
def cut(x, part, whole, offsets, SHAPE: tl.constexpr, SIZES: tl.constexpr, STEPS: tl.constexpr):
    block = tl.load(x + positions(SHAPE))
    taken = extract_slice(block, offsets, SIZES, STEPS)
    tl.store(part + positions(SIZES), taken)
    tl.store(whole + positions(SHAPE), insert_slice(block, -taken, offsets, SIZES, STEPS))


@pytest.mark.parametrize(
    ("shape", "offsets", "sizes", "steps"),
    [
        ((32,), (5,), (8,), (3,)),
        ((8, 16), (6, 0), (1, 16), (16, 1)),
        ((4, 8, 16), (1, 3, 8), (2, 2, 8), (2, 3, 1)),
    ],
)
def test_slices_are_taken_and_put_back(shape, offsets, sizes, steps):
    x = torch.randn(shape)
    part, whole = torch.zeros(sizes, device="npu"), torch.zeros(shape, device="npu")
    cut[(1,)](x.npu(), part, whole, offsets, shape, sizes, steps)
    axes = zip(offsets, sizes, steps, strict=True)
    index = tuple(slice(start, start + size * step, step) for start, size, step in axes)
    assert torch.equal(part.cpu(), x[index])
    x[index] *= -1
    assert torch.equal(whole.cpu(), x)


def test_a_constant_slice_must_fit():
    @triton.jit
    def overrun(x):
        tl.store(x + tl.arange(0, 4), extract_slice(tl.arange(0, 8), [3], [4], [2]))

    with pytest.raises(triton.CompilationError) as raised:
        overrun.warmup(torch.int32, grid=(1,))
    assert "a slice of 4 from 3 by steps of 2 does not fit an axis of 8" in str(
        raised.value.__cause__
    )


def test_a_parallel_loop_moves_rows_by_indices_from_a_block():
    @triton.jit
    def scatter_rows(x, indices, out, rows):
        block = tl.load(x + positions((8, 4)), care_padding=False)
        targets = tl.load(indices + tl.arange(0, 8))
        al.compile_hint(block, "dot_pad_only_k")
        for row in al.parallel(1, rows, step=2, bind_sub_block=True):
            taken = al.extract_slice(block, [row, 0], [1, 4], [1, 1])
            tl.store(out + get_element(targets, (row,)) * 4 + positions((1, 4)), taken)

    x, indices, out = torch.randn(8, 4), torch.randperm(8), torch.zeros(8, 4, device="npu")
    scatter_rows[(1,)](x.npu(), indices.npu(), out, 7)
    assert torch.equal(out.cpu(), torch.zeros(8, 4).index_copy(0, indices[1:7:2], x[1:7:2]))


def test_earlier_releases_spellings_and_the_maths_functions():
    @triton.jit
    def spelled(x, out):
        at = tl.arange(0, 8)
        block = tl.load(x + at)
        for start in tl.parallel(0, 8, 4):
            half = tl.extract_slice(block, [start], [4], [1])
            block = tl.insert_slice(block, half + tl.get_element(half, [0]), [start], [4], [1])
        tl.store(out + at, block)
        tl.store(out + 8 + at, tl.math.tanh(block) + tl.tanh(block) + tanh(block))
        tl.store(out + 16 + at, ascend_pow(tl.extra.cann.libdevice.relu(block), 2))

    x, out = torch.randn(2, 4), torch.zeros(3, 8, device="npu")
    spelled[(1,)](x.npu(), out)
    block = (x + x[:, :1]).flatten()
    torch.testing.assert_close(out.cpu(), torch.stack([block, 3 * block.tanh(), block.relu() ** 2]))


def test_the_languages_maths_functions_take_16_bit_floats():
    @triton.jit
    def maths(x, out):
        at = tl.arange(0, 8)
        block = tl.load(x + at)
        tl.store(out + at, tl.exp(block))
        tl.store(out + 8 + at, tl.math.sqrt(block))
        tl.store(out + 16 + at, tl.sigmoid(block))

    x, out = torch.rand(8).bfloat16(), torch.zeros(3, 8, device="npu")
    maths[(1,)](x.npu(), out)
    assert torch.equal(out[:2].cpu(), torch.stack([x.exp(), x.sqrt()]).float())
    torch.testing.assert_close(out[2].cpu().bfloat16(), x.sigmoid())
