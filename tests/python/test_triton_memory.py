"""Triton's loads, stores and atomics, against PyTorch's CPU."""

import pytest
import torch
from torch.nn import functional

from support import assert_same_bits, captured
from triton_support import after, assert_puts, places, put, quotient, tl, triton

pytestmark = pytest.mark.usefixtures("no_stray_reads")


@triton.jit(do_not_specialize=["rows", "columns", "x_row", "x_column", "out_row", "out_column"])
def copy_tiles(x, out, rows, columns, x_row, x_column, out_row, out_column):
    row = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None]
    column = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    inside = (row < rows) & (column < columns)
    value = tl.load(x + row * x_row + column * x_column, inside)
    tl.store(out + row * out_row + column * out_column, value + 1, inside)


LAYOUTS = {
    "dense": lambda whole, m, n: whole.view(-1)[3 : 3 + m * n].view(m, n),
    "padded": lambda whole, m, n: whole[1 : 1 + m, 2 : 2 + n],
    "transposed": lambda whole, m, n: whole.T[:m, :n],
    "stepped": lambda whole, m, n: whole[::2, ::3][:m, :n],
}


@pytest.mark.parametrize("shape", [(1, 1), (8, 32), (7, 33), (37, 5), (41, 67)], ids=str)
def test_masked_tiles_follow_any_strides_and_leave_the_gaps(shape):
    source = torch.randn(210, 210, device="npu")
    repeated = [source[:1, : shape[1]].expand(shape), source[: shape[0], :1].expand(shape)]
    grid = triton.cdiv(shape[0], 8), triton.cdiv(shape[1], 32)
    for x in [*(view(source, *shape) for view in LAYOUTS.values()), *repeated]:
        for view in LAYOUTS.values():
            whole, expected = torch.zeros_like(source), torch.zeros(source.shape)
            out = view(whole, *shape)
            copy_tiles[grid](x, out, *shape, *x.stride(), *out.stride())
            view(expected, *shape).copy_(x.cpu() + 1)
            assert_same_bits(whole, expected)


@triton.jit(do_not_specialize=["n"])
def masked_loads(out, x, flags, n):
    i = tl.arange(0, 64)
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    tile = x + row * 16 + column
    out = put(out, tl.load(x + i, i < n, other=-1))
    out = put(out, tl.load(x + i - n, i >= n, other=i))
    out = put(out, tl.load(x + n - i, n - i > 0, other=n))
    out = put(out, tl.load(x + i, (i == n) | (i % 3 == 0), other=0))
    out = put(out, tl.load(x + i, (i != n) & ~(3 * i <= n), other=0))
    out = put(out, tl.load(x + i, (i - n).to(tl.uint32) < 9, other=0))
    out = put(out, tl.load(x + i, tl.load(flags + i), other=tl.load(x + 63 - i)))
    out = put(out, tl.load(x + i, n > 20, other=2))
    out = put(out, tl.load(x + n, n >= 0, other=3))
    out = put(out, tl.load(tile, row + n >= column, other=0))
    out = put(out, tl.load(tile, (row * column < n) ^ (row < 4), other=row))
    out = put(out, tl.load(tile, row - 2 * column == n, other=column))


@pytest.mark.parametrize("n", [-5, 0, 1, 13, 21, 63, 64, 100])
def test_masks_choose_between_memory_and_other(n):
    x, flags, i = torch.randn(256), torch.rand(64) < 0.5, torch.arange(64)
    row, column, tile, head = i[:16, None], i[None, :16], x.view(16, 16), x[:64]
    expected = [
        head.where(i < n, -1),
        x[i - n].where(i >= n, i),
        x[n - i].where(n - i > 0, n),
        head.where((i == n) | (i % 3 == 0), 0),
        head.where((i != n) & (3 * i > n), 0),
        head.where((i >= n) & (i < n + 9), 0),
        head.where(flags, head.flip(0)),
        head if n > 20 else torch.full((64,), 2),
        x[n] if n >= 0 else 3,
        tile.where(row + n >= column, 0),
        tile.where((row * column < n) ^ (row < 4), row),
        tile.where(row - 2 * column == n, column),
    ]
    assert_puts(expected, masked_loads, x, flags, n)


@triton.jit(do_not_specialize=["start", "step", "n"])
def computed_addresses(out, x, start, step, n):
    middle = x + 1000
    i = start + step * tl.arange(0, 64)
    row, column = tl.arange(0, 8)[:, None], tl.arange(0, 32)[None, :]
    out = put(out, tl.load(middle + i))
    out = put(out, tl.load(middle + i // n))
    out = put(out, tl.load(middle + i % n))
    out = put(out, tl.load(middle + i // 4 * 7 + i % 4))
    out = put(out, tl.load(middle + i // n % 3 * 50 - i % 5))
    out = put(out, tl.load(middle + (i.to(tl.int64) % n + n) % n))
    out = put(out, tl.load(middle + (i & 7) + (i >> 2)))
    out = put(out, tl.load(middle + tl.minimum(tl.maximum(i, -3), n)))
    out = put(out, tl.load(middle + tl.where(i < n, i, -i)))
    out = put(out, tl.load(middle + (i * 5).to(tl.int8)))
    out = put(out, tl.load(middle + (i * 5).to(tl.uint8)))
    out = put(out, tl.load(middle + i * (1 << 26) // (1 << 24)))
    out = put(out, tl.load(middle + (start + row) % n * 32 + (step * column + start) % n))
    out = put(out, tl.load(middle + (row * 32 + column + start) // n))


@pytest.mark.parametrize("n", [1, 7, 16, -5])
@pytest.mark.parametrize(("start", "step"), [(0, 1), (-20, 1), (30, -1), (-70, 3), (9, 0), (5, -9)])
def test_addresses_may_divide_wrap_and_run_backwards(start, step, n):
    x = torch.arange(2000) * 3
    i = (start + step * torch.arange(64)).int()
    row, column = torch.arange(8)[:, None], torch.arange(32)
    offsets = [
        i,
        quotient(i, n),
        i.fmod(n),
        quotient(i, 4) * 7 + i.fmod(4),
        quotient(i, n).fmod(3) * 50 - i.fmod(5),
        (i.fmod(n) + n).fmod(n),
        (i & 7) + (i >> 2),
        i.clamp(min=-3).clamp(max=n),
        i.where(i < n, -i),
        (i * 5).to(torch.int8),
        (i * 5).to(torch.uint8),
        quotient(i * (1 << 26), 1 << 24),
        (start + row).fmod(n) * 32 + (step * column + start).fmod(n),
        quotient(row * 32 + column + start, n),
    ]
    expected = [x[1000 + own.long()] for own in offsets]
    assert_puts(expected, computed_addresses, x, start, step, n)


@triton.jit
def permute_rows(x, order, gathered, scattered, width):
    row, column = tl.program_id(0) * 4 + tl.arange(0, 4)[:, None], tl.arange(0, 16)[None, :]
    other_row, inside = tl.load(order + row), column < width
    tl.store(
        gathered + row * width + column, tl.load(x + other_row * width + column, inside), inside
    )
    tl.store(
        scattered + other_row * width + column, tl.load(x + row * width + column, inside), inside
    )


def test_loaded_indices_gather_and_scatter():
    x, order = torch.randn(20, 11), torch.randperm(20)
    blank = torch.zeros_like(x)
    _, _, gathered, scattered, _ = after(permute_rows, (5,), x, order, blank, blank, 11)
    assert_same_bits([gathered, scattered], [x[order], x[order.argsort()]])


@triton.jit
def transpose_by_blocks(x, out, rows, columns):
    top = tl.program_id(0) * 16
    source = tl.make_block_ptr(x, (rows, columns), (columns, 1), (top, -3), (16, 8), (1, 0))
    target = tl.make_block_ptr(out, (columns + 3, rows), (rows, 1), (0, top), (8, 16), (1, 0))
    for _ in range(tl.cdiv(columns + 3, 8)):
        tile = tl.load(source, boundary_check=(0, 1), padding_option="nan")
        tl.store(target, tile.T, boundary_check=(0, 1))
        source, target = tl.advance(source, (0, 8)), tl.advance(target, (8, 0))


@pytest.mark.filterwarnings("ignore:.*make_block_ptr")
def test_block_pointers_pad_and_clip():
    x = torch.randn(37, 21)
    out = after(transpose_by_blocks, (3,), x, torch.zeros(24, 37), 37, 21)[1]
    assert_same_bits(out, functional.pad(x, (3, 0), value=torch.nan).T)


@triton.jit
def shift_by_descriptors(source, out, rows, columns):
    target = tl.make_tensor_descriptor(out, [rows, columns], [columns, 1], [8, 16])
    top, left = tl.program_id(0) * 8, tl.program_id(1) * 16
    target.store([top, left], source.load([top + 2, left + 4]) + target.load([top, left]))


def test_descriptors_from_the_host_and_the_kernel_pad_and_clip():
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, out = torch.randn(21, 40), torch.ones(21, 40, device="npu")
    shift_by_descriptors[3, 3](TensorDescriptor.from_tensor(x.npu(), [8, 16]), out, 21, 40)
    assert_same_bits(out, functional.pad(x[2:, 4:], (0, 4, 0, 2)) + 1)


@triton.jit
def loads_among_stores(out, x):
    i = tl.arange(0, 64)
    first = tl.load(x + i)
    tl.store(x + i, i)
    second = tl.load(x + 63 - i)
    tl.store(x + i + 1, tl.load(x + i))
    corner = tl.load(x + 5)
    tl.store(x + 5, -1)
    square = x + places((8, 8))
    tl.store(square, tl.load(square).T)
    before_loop = tl.load(x + i)
    for _ in range(3):
        tl.store(x + i, tl.load(x + (i + 1) % 64) + before_loop)
    out = put(put(put(out, first), second), corner)
    out = put(put(out, before_loop), tl.load(x + i))


def test_a_load_sees_the_stores_before_it_and_none_after():
    x, i = torch.randint(1000, (65,)), torch.arange(64)
    shifted = torch.cat([i[:1], i[:-1]])
    shifted[5] = -1
    last = turned = shifted.view(8, 8).T.flatten()
    for _ in range(3):
        last = last.roll(-1) + turned
    assert_puts([x[:64], i.flip(0), 4, turned, last], loads_among_stores, x)


@triton.jit(do_not_specialize_on_alignment=["x", "y", "out"])
def sum_and_keep(x, y, out, kept):
    i = tl.arange(0, 256)
    left = tl.load(x + i)
    tl.store(out + i, left + tl.load(y + 255 - i))
    tl.store(kept + i, left - tl.load(y + i))


@pytest.mark.parametrize(
    "starts",
    [(0, 300, 600), (0, 300, 0), (0, 300, 300), (0, 0, 0), (0, 9, 1), (17, 300, 0)],
    ids=str,
)
def test_arguments_may_overlap(starts):
    expected = torch.randn(900)
    whole, kept = expected.npu(), torch.empty(256, device="npu")
    sum_and_keep[(1,)](*(whole[start : start + 256] for start in starts), kept)
    x, y, out = (expected[start : start + 256] for start in starts)
    left = x.clone()
    out.copy_(left + y.flip(0))
    assert_same_bits([whole, kept], [expected, left - y])


@triton.jit(do_not_specialize=["n"])
def chosen_pointers(out, x, y, n):
    i = tl.arange(0, 16)
    out = put(out, tl.load(tl.where(i % 3 == 0, x + i, y + 15 - i)))
    either = x if n % 2 else y
    out = put(out, tl.load(either + i))
    out = put(out, tl.load(x.to(tl.pointer_type(tl.int16)) + i))
    for _ in range(n):
        tl.store(y + i, tl.load(x + i) + 1)
        x, y = y, x
    out = put(put(out, tl.load(x + i)), tl.load(y + i))


@pytest.mark.parametrize("n", [2, 3])
def test_a_pointer_may_come_from_either_of_two_arguments(n):
    x, y = torch.randint(1 << 30, (2, 16), dtype=torch.int32)
    mixed = x.where(torch.arange(16) % 3 == 0, y.flip(0))
    expected = [mixed, x if n % 2 else y, x.view(torch.int16)[:16], x + n, x + n - 1]
    assert_puts(expected, chosen_pointers, x.clone(), y.clone(), n)


@triton.jit
def double_each(sources, targets, lengths):
    which, i = tl.program_id(0), tl.arange(0, 32)
    inside = i < tl.load(lengths + which)
    source = tl.load(sources + which).to(tl.pointer_type(tl.float32))
    target = tl.load(targets + which).to(tl.pointer_type(tl.float32))
    tl.store(target + i, 2 * tl.load(source + i, inside), inside)


def table_of(tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], device="npu")


@pytest.mark.before_placement
def test_tables_of_pointers_reach_tensors_that_are_not_arguments(mode):
    lengths = torch.tensor([5, 32, 17], device="npu")
    sources = [torch.zeros(n, device="npu") for n in lengths.tolist()]
    targets = [torch.zeros_like(own) for own in sources]
    tables = table_of(sources), table_of(targets)
    for own in sources:
        own.normal_()
    double_each[(3,)](*tables, lengths)
    assert_same_bits(targets, [2 * own.cpu() for own in sources])


@triton.jit
def sum_list(out, head, END: tl.constexpr):
    node, total = head.to(tl.int64), tl.zeros((), tl.int64)
    while node != END:
        fields = node.to(tl.pointer_type(tl.int64))
        total += tl.load(fields)
        node = tl.load(fields + 1) + END
    tl.store(out, total)


@pytest.mark.before_placement
@pytest.mark.parametrize("end", [0, 8])
def test_an_address_may_start_as_an_argument_and_then_be_loaded(end):
    nodes = [torch.tensor([1, 0], device="npu")]
    for value in (20, 300):
        nodes.append(torch.tensor([value, nodes[-1].data_ptr() - end], device="npu"))
    assert_puts([321], sum_list, nodes[-1].cpu(), end)


@triton.jit
def copy_unrolled(out, x, width, ROWS: tl.constexpr):
    out += tl.arange(0, 8)
    at = tl.arange(0, 8) + ROWS * width
    for _ in tl.static_range(ROWS):
        at -= width
        tl.store(out, tl.load(x + at))
        out += width
        at = width + (at - 2 * width) + width


def test_an_unrolled_loops_code_grows_in_proportion():
    x = torch.randn(12, 8, device="npu")
    out = torch.empty_like(x)
    short, long = (copy_unrolled[(1,)](out, x, 8, rows).asm["c"] for rows in (3, 12))
    assert_same_bits(out, x.cpu().flip(0))
    assert len(long) < 5 * len(short)


def test_a_table_of_pointers_cannot_be_captured():
    x, lengths = torch.ones(4, device="npu"), torch.tensor([4], device="npu")
    table = table_of([x])
    with pytest.raises(RuntimeError, match=r"double_each.*captur"):
        captured(double_each[(1,)], table, table, lengths)
    assert x.tolist() == [1] * 4


@triton.jit
def tally(values, bins, totals, n, IS_INTEGER: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    inside = i < n
    value, at = tl.load(values + i, inside), totals + tl.load(bins + i, inside, other=0)
    tl.atomic_add(at, value, inside)
    if value.dtype.primitive_bitwidth >= 32:
        tl.atomic_max(at + 8, value, inside)
        tl.atomic_min(at + 16, value, inside)
    if IS_INTEGER:
        tl.atomic_and(at + 24, value | 0x55, inside)
        tl.atomic_or(at + 32, value & 0x55, inside)
        tl.atomic_xor(at + 40, value, inside)


@pytest.mark.parametrize(
    "dtype", [torch.int32, torch.int64, torch.float16, torch.float32, torch.float64], ids=str
)
def test_atomics_lose_no_update(dtype):
    values, bins = torch.randint(-9, 9, (1000,)).to(dtype), torch.randint(8, (1000,))
    expected = torch.tensor([0, -20, 20, -1, 0, 0], dtype=dtype)[:, None].repeat(1, 8)
    is_integer = not dtype.is_floating_point
    totals = after(tally, (16,), values, bins, expected, 1000, is_integer)[2]
    expected[0].index_add_(0, bins, values)
    if dtype.itemsize >= 4:
        expected[1].scatter_reduce_(0, bins, values, "amax")
        expected[2].scatter_reduce_(0, bins, values, "amin")
    for value, at in zip(values.tolist(), bins.tolist(), strict=True) if is_integer else ():
        expected[3, at] &= value | 0x55
        expected[4, at] |= value & 0x55
        expected[5, at] ^= value
    assert_same_bits(totals, expected)


@triton.jit
def take_turns(counter, lock, total, tickets, previous):
    program, i = tl.program_id(0), tl.arange(0, 4)
    tl.store(tickets + program * 4 + i, tl.atomic_add(counter + i * 0, 1))
    tl.store(previous + program, tl.atomic_xchg(counter + 1, program))
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + i, tl.load(total + i) + program)
    tl.atomic_xchg(lock, 0)


def test_atomics_give_the_old_values_and_make_a_lock():
    blanks = (torch.zeros(n, dtype=torch.int32) for n in (2, 1, 4, 800, 200))
    counter, lock, total, tickets, previous = after(take_turns, (200,), *blanks)
    assert (counter.tolist(), lock.item(), total.tolist()) == ([800, 199], 0, [19900] * 4)
    assert tickets.sort().values.tolist() == list(range(800))
    assert previous.tolist() == [0, *range(199)]
