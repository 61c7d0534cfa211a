"""Triton's control flow, reductions, scans, changes of shape and `tl.dot`, against the CPU."""

import pytest
import torch

from support import assert_same_bits, sample
from triton_support import after, assert_puts, places, put, tl, triton

pytestmark = pytest.mark.usefixtures("no_stray_reads")


@triton.jit
def number_programs(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    at = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
    tl.store(out + at, tl.load(out + at) + x + 1000 * y + 1000_000 * z + tl.num_programs(2))


@pytest.mark.parametrize(
    "grid", [(1, 1, 1), (700, 1, 1), (1, 5, 1), (3, 7, 11), (4, 0, 2)], ids=str
)
def test_each_program_of_the_grid_runs_once(grid):
    z, y, x = torch.meshgrid(*map(torch.arange, reversed(grid)), indexing="ij")
    (out,) = after(number_programs, grid, torch.zeros_like(x))
    assert_same_bits(out, x + 1000 * y + 1000_000 * z + grid[2])


@triton.jit(do_not_specialize=["start", "end", "step"])
def loops(out, x, start, end, step):
    i = tl.arange(0, 16)
    small, large, count = tl.load(x + i), tl.load(x + 16 + i), 0
    square, window, offsets, wanted = tl.load(x + places((4, 4))), x + i, i, i < 3
    total = tl.zeros((16,), tl.int64)
    for k in range(start, end, step):
        small, large = large, small + large
        square = square.T + tl.sum(square, 0)[None, :] % 5
        total += tl.load(window, wanted, other=k) * tl.load(x + offsets)
        window += i % 2 + 1
        offsets = (offsets * 3 + 1) % 64
        wanted = ~wanted
        count += 1
    out = put(put(put(put(out, small), large), square), total)
    out = put(put(out, tl.load(window)), count)

    first, second, third = i, i * 2, i * i
    for k in range(5, -2, -3):
        for _ in range(k):
            first, second, third = second, third, first
        first += k
    out = put(put(put(out, first), second), third)

    halved, rounds = i * end * end, 0
    while tl.max(halved) > 0:
        halved //= 2
        rounds += 1
    out = put(out, rounds)


@pytest.mark.parametrize(
    "bounds", [(0, 0, 1), (5, 2, 1), (0, 1, 1), (-3, 9, 2), (1, 30, 4)], ids=str
)
def test_loops_carry_blocks_pointers_and_masks(bounds):
    x, i = torch.randint(100, (64,)), torch.arange(16)
    small, large, square, window, offsets, wanted = x[:16], x[16:32], x[:16].view(4, 4), i, i, i < 3
    total = 0 * i
    for k in range(*bounds):
        small, large = large, small + large
        square = square.T + square.sum(0) % 5
        total = total + x[window].where(wanted, k) * x[offsets]
        window, offsets, wanted = window + i % 2 + 1, (offsets * 3 + 1) % 64, ~wanted
    rotated = [i, i * 2, i * i]
    for k in range(5, -2, -3):
        for _ in range(k):
            rotated = [*rotated[1:], rotated[0]]
        rotated[0] = rotated[0] + k
    rounds = (15 * bounds[1] ** 2).bit_length()
    expected = [small, large, square, total, x[window], len(range(*bounds)), *rotated, rounds]
    assert_puts(expected, loops, x, *bounds)


@triton.jit
def clipped(value, limit):
    if value > limit:
        return limit
    return value


@triton.jit(noinline=True)
def note(at, value):
    tl.store(at, tl.load(at) + value)
    return value * 2, value + 1


@triton.jit
def branches(x, out, notes):
    program, i = tl.program_id(0), tl.arange(0, 8)
    if program == 3:
        return
    value = tl.load(x + program * 8 + i)
    if program % 2 == 0:
        value = -value
    elif program > 6 and tl.sum(value) > 0:
        value = value * value
    else:
        tl.store(x + program * 8 + i, 0)
    double, following = note(notes + program, clipped(program, tl.num_programs(0) - 4))
    if program > 4:
        if program == 9:
            return
        note(notes + program, following)
    tl.store(out + program * 8 + i, value + double)


def test_branches_early_returns_and_calls():
    x, out, notes = sample((14, 8), torch.int32), *(torch.zeros(14, n).int() for n in (8, 1))
    actual = after(branches, (14,), x, out, notes)
    for program in set(range(14)) - {3}:
        value, noted = x[program].clone(), min(program, 10)
        if program % 2 == 0:
            value = -value
        elif program > 6 and value.sum() > 0:
            value = value * value
        else:
            x[program] = 0
        notes[program] = noted
        if program != 9:
            notes[program] += noted + 1 if program > 4 else 0
            out[program] = value + 2 * noted
    assert_same_bits(actual, (x, out, notes))


@triton.jit
def reductions(out, x, shape: tl.constexpr):
    block = tl.load(x + places(shape))
    for axis in tl.static_range(len(shape)):
        out = put(out, tl.sum(block, axis))
        out = put(out, block - tl.max(block, axis, keep_dims=True))
        smallest, place = tl.min(block, axis, return_indices=True)
        out = put(put(put(out, smallest), place), tl.argmax(block, axis))
        out = put(out, tl.cumsum(block, axis))
        out = put(out, tl.cumsum(block, axis, reverse=True))
    out = put(put(out, tl.sum(block)), tl.sum(block > 0))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1,), torch.int64),
        ((512,), torch.float32),
        ((32, 64), torch.float32),
        ((64, 2), torch.float64),
        ((4, 8, 16), torch.int32),
    ],
    ids=str,
)
def test_reductions_and_scans_along_each_axis_break_ties_to_the_left(shape, dtype):
    x, expected = sample(shape, torch.int32).to(dtype), []
    for axis in range(x.dim()):
        expected += [x.sum(axis), x - x.amax(axis, True), *x.min(axis), x.argmax(axis)]
        expected += [x.cumsum(axis), x.flip(axis).cumsum(axis).flip(axis)]
    assert_puts([*expected, x.sum(), (x > 0).sum()], reductions, x, shape)


@triton.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def pool_moments(count, mean, spread, other_count, other_mean, other_spread):
    total, gap = count + other_count, other_mean - mean
    share = other_count / total
    return total, mean + gap * share, spread + other_spread + gap * gap * count * share


@triton.jit
def larger_magnitude(left, right):
    if tl.abs(left) > tl.abs(right):
        right = left
    return right


@triton.jit
def own_combiners(out, scales, shifts):
    scale, shift = tl.load(scales + places((16, 32))), tl.load(shifts + places((16, 32)))
    for axis in tl.static_range(2):
        out = put(out, tl.associative_scan((scale, shift), axis, compose)[1])
        out = put(out, tl.associative_scan((scale, shift), axis, compose, reverse=True)[1])
        out = put(out, tl.reduce((scale, shift), axis, compose)[1])
        ones = tl.full(shift.shape, 1, shift.dtype)
        _, mean, spread = tl.reduce((ones, shift, ones - 1), axis, pool_moments)
        out = put(put(out, mean), spread)
        out = put(out, tl.reduce(shift, axis, larger_magnitude))
        out = put(out, tl.cumprod(scale, axis))


def recurrence(scales, shifts, axis):
    states = [0]
    for scale, shift in zip(scales.unbind(axis), shifts.unbind(axis), strict=True):
        states.append(states[-1] * scale + shift)
    return torch.stack(states[1:], axis)


def test_own_combiners_may_take_tuples_branch_and_depend_on_order():
    scales, shifts = torch.rand(16, 32).double() + 0.5, torch.randn(16, 32).double()
    expected = []
    for axis in range(2):
        states = recurrence(scales, shifts, axis)
        expected += [
            states,
            recurrence(scales.flip(axis), shifts.flip(axis), axis).flip(axis),
            states.select(axis, -1),
            shifts.mean(axis),
            shifts.var(axis, correction=0) * shifts.shape[axis],
            shifts.gather(axis, shifts.abs().argmax(axis, True)),
            scales.cumprod(axis),
        ]
    assert_puts(expected, own_combiners, scales, shifts, tolerance=1e-12)


@triton.jit
def maximum_or_nan(left, right):
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def reduce_specials(out, x):
    block = tl.load(x + places((32, 32)))
    for axis in tl.static_range(2):
        out = put(put(out, tl.max(block, axis)), tl.min(block, axis))
        out = put(put(out, tl.reduce(block, axis, maximum_or_nan)), tl.sum(block, axis))


def test_max_and_min_skip_nans_unless_asked_not_to():
    x = sample((32, 32), torch.int32).float()
    x[3, 5], x[31, 31], x[0, 0], x[7], x[9, 2] = (
        torch.nan,
        torch.nan,
        torch.nan,
        -torch.inf,
        torch.inf,
    )
    expected = []
    for axis in range(2):
        expected += [x.where(x == x, -torch.inf).amax(axis), x.where(x == x, torch.inf).amin(axis)]
        expected += [x.amax(axis), x.sum(axis)]
    assert_puts(expected, reduce_specials, x)


@triton.jit
def shapes(out, x):
    block = tl.load(x + places((4, 8, 2)))
    flat, matrix = tl.ravel(block), tl.reshape(block, (4, 16))
    left, right = tl.split(block)
    out = put(put(put(out, left), right), tl.join(right, left + 1))
    out = put(out, tl.permute(block, (2, 0, 1)))
    out = put(out, tl.reshape(tl.permute(block, (1, 2, 0)), (2, 32)))
    out = put(out, tl.reshape(matrix.T, (8, 8)).T)
    out = put(out, tl.interleave(left, right * 2))
    out = put(out, tl.cat(flat, -flat))
    out = put(out, tl.sum(tl.cat(flat, flat * flat, can_reorder=True)))
    out = put(out, tl.reshape(tl.broadcast_to(left[:, None, :], (4, 2, 8)), (16, 4)))
    out = put(out, tl.load(tl.reshape(x + places((4, 16)).T, (64,))))


def test_blocks_change_shape():
    x = torch.randint(1000, (4, 8, 2), dtype=torch.int32)
    (left, right), flat = x.unbind(2), x.flatten()
    expected = [
        *(left, right, torch.stack([right, left + 1], 2)),
        x.permute(2, 0, 1),
        x.permute(1, 2, 0),
        x.view(4, 16).T.reshape(8, 8).T,
        torch.stack([left, right * 2], 2),
        torch.cat([flat, -flat]),
        (flat + flat * flat).sum(),
        left[:, None].expand(4, 2, 8),
        x.view(4, 16).T,
    ]
    assert_puts(expected, shapes, x)


@triton.jit
def rearrangements(out, x, picks):
    block, pick = tl.load(x + places((4, 8))), tl.load(picks + places((4, 8)))
    out = put(put(out, tl.sort(block)), tl.topk(block, 2))
    out = put(put(out, tl.flip(block, 0)), tl.flip(block, 1))
    out = put(put(out, tl.gather(block, pick % 4, 0)), tl.gather(block, pick, 1))
    out = put(out, tl.gather(tl.ravel(block), tl.arange(0, 64) // 2, 0))
    out = put(out, tl.histogram(tl.ravel(pick), 8))
    out = put(out, tl.histogram(tl.ravel(pick), 4, mask=tl.ravel(block) > 0))
    out = put(out, tl.xor_sum(pick, 1))


def test_sort_flip_gather_and_histogram():
    x, picks = torch.randn(4, 8), torch.randint(8, (4, 8))
    bits = torch.tensor([1, 2, 4])
    expected = [
        *(x.sort().values, x.topk(2).values, x.flip(0), x.flip(1)),
        *(x.gather(0, picks % 4), x.gather(1, picks), x.flatten().repeat_interleave(2)),
        picks.flatten().bincount(minlength=8),
        picks[x > 0].bincount(minlength=8)[:4],
        ((picks[..., None] & bits).sum(1) & bits).sum(1),
    ]
    assert_puts(expected, rearrangements, x, picks.int())


@triton.jit
def look_up_bytes(out, table, picks):
    pick = tl.load(picks + tl.arange(0, 64))
    out = put(out, tl.gather(tl.load(table + tl.arange(0, 256)), pick, 0))
    out = put(out, tl.histogram(pick, 256))


def test_gather_and_histogram_take_unsigned_bytes():
    table, picks = torch.randn(256), torch.arange(3, 256, 4)
    assert_puts([table[picks], picks.bincount()], look_up_bytes, table, picks.byte())


@triton.jit
def products(out, a, b, M: tl.constexpr, K: tl.constexpr, N: tl.constexpr, SUM: tl.constexpr):
    left, right = tl.load(a + places((M, K))), tl.load(b + places((K, N)))
    product = tl.dot(left, right, out_dtype=SUM)
    out = put(out, tl.dot(left, right, product, out_dtype=SUM))
    out = put(out, product)
    out = put(out, tl.dot(right.T, left.T, out_dtype=SUM))
    out = put(out, tl.dot(left, tl.load(b + places((N, K))).T, out_dtype=SUM))


@pytest.mark.parametrize(
    ("dtype", "total", "m", "k", "n"),
    [
        (torch.float32, tl.float32, 64, 32, 128),
        (torch.float32, tl.float32, 2, 16, 4),
        (torch.float64, tl.float64, 16, 16, 32),
        (torch.float16, tl.float32, 32, 64, 16),
        (torch.float16, tl.float16, 16, 16, 16),
        (torch.bfloat16, tl.float32, 16, 32, 64),
        (torch.float8_e4m3fn, tl.float32, 16, 32, 16),
        (torch.int8, tl.int32, 32, 64, 32),
    ],
    ids=str,
)
def test_dot_in_each_dtype(dtype, total, m, k, n):
    limit = 128 if dtype == torch.int8 else 6
    a, b = (torch.randint(-limit, limit, shape).double() for shape in ((m, k), (k, n)))
    expected = [2 * a @ b, a @ b, (a @ b).T, a @ b.view(n, k).T]
    assert_puts(expected, products, a.to(dtype), b.to(dtype), m, k, n, total)


@triton.jit
def chained_products(out, a, b, steps):
    left, right = tl.load(a + places((2, 16, 32))), tl.load(b + places((2, 32, 16)))
    out = put(out, tl.dot(left, right))
    state = tl.load(a + places((16, 16)))
    for _ in range(steps):
        state = tl.dot(state, state * 0.02, state)
    out = put(out, state)


def test_dot_takes_batches_and_its_own_result():
    a, b = torch.randn(2, 16, 32), torch.randn(2, 32, 16)
    state = a.flatten()[:256].view(16, 16).double()
    for _ in range(3):
        state = state @ (state * 0.02) + state
    assert_puts([a.double() @ b.double(), state], chained_products, a, b, 3, tolerance=1e-5)


@triton.jit(do_not_specialize=["m", "n", "k", "a_row", "a_column", "b_row", "b_column"])
def blocked_matmul(a, b, out, m, n, k, a_row, a_column, b_row, b_column):
    rows = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    steps = tl.arange(0, 16)
    a += rows % m * a_row + steps[None, :] * a_column
    b += steps[:, None] * b_row + columns % n * b_column
    total = tl.zeros((32, 64), tl.float32)
    for remaining in range(k, 0, -16):
        left = tl.load(a, steps[None, :] < remaining, other=0.0)
        total += tl.dot(left, tl.load(b, steps[:, None] < remaining, other=0.0))
        a += 16 * a_column
        b += 16 * b_row
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (64, 48, 128), (45, 37, 83), (7, 100, 3)])
def test_a_blocked_matmul_takes_any_size_and_layout(m, k, n):
    a, b = torch.randn(m, k), torch.randn(k, n)
    for left in (a, a.T.contiguous().T, a[:1].expand(m, k)):
        for right in (b, b.T.contiguous().T):
            arguments = left, right, torch.zeros(m, n), m, n, k, *left.stride(), *right.stride()
            out = after(blocked_matmul, (triton.cdiv(m, 32), triton.cdiv(n, 64)), *arguments)[2]
            torch.testing.assert_close(out, (left.double() @ right.double()).float())
