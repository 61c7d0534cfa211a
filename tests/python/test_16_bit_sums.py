"""Whatever adds many 16-bit values into one element keeps the sum in float32."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from support import assert_replay_is_eager, assert_same_bits, on_npu

N = 3000  # far past 256 and 2,048, where sums of ones stall in bfloat16 and float16


def pulled(function):
    """The gradient of the first argument. The last is the output's, and is cut to size."""

    def gradient(x, *others):
        leaf = x.detach().requires_grad_()
        out = function(leaf, *others[:-1])
        pull = others[-1][: out.numel()].view(out.shape)
        return torch.autograd.grad(out, leaf, pull)[0]

    return gradient


def picks(*shape):
    return lambda: torch.randint(2, shape)


def added(function, *index, table=(5, 2)):
    return function, [table, picks(*index), (N, 2)]


def gradient(function, *makers):
    return pulled(function), [*makers, (16 * N,)]


def bag(mode):
    return lambda x, i: F.embedding_bag(i, x, mode=mode)


def resized(mode, *size, **options):
    shape = (1, 1, *[2] * len(size))
    return gradient(lambda x: F.interpolate(x, size, mode=mode, **options), shape)


def pooled(pool, side, window, rank):
    return gradient(lambda x: pool(x, window, 1), (1, 1, *[side] * rank))


def stretched(pool, *size):
    return gradient(lambda x: pool(x, size), (1, 1, *[1] * len(size)))


def sampled(rank):
    def sample(x, grid):
        return F.grid_sample(x, grid / 4, align_corners=True)

    return gradient(sample, (1, 1, *[2] * rank), (1, N, *[1] * (rank - 1), rank))


def mask_of_rows():
    return torch.arange(5) % 3 == 0


# The ops that write into a table, which is their first argument.
UPDATES = {
    "index_add": added(lambda x, i, v: x.index_add_(0, i, v), N),
    "index_add_alpha": added(lambda x, i, v: x.index_add_(0, i.int(), v, alpha=0.75), N),
    "index_put": added(lambda x, i, v: x.index_put_((-i,), v, True), N),
    "index_put_pairs": added(lambda x, i, v: x.index_put_((i, i.flip(0)), v, True), N, 2),
    "put": added(lambda x, i, v: x.put_(-i, v, True), N, 2),
    "put_transposed": added(lambda x, i, v: x.t().put_(i * -3, v, True), N, 2),
    "scatter_add": added(lambda x, i, v: x.scatter_add_(0, i, v), N, 2),
    "scatter_add_expanded": added(lambda x, i, v: x.scatter_add_(0, i.expand(N, 2), v), N, 1),
    "scatter_with_add": added(lambda x, i, v: x.scatter_(0, i, v, reduce="add"), N, 2),
    "scatter_number": added(lambda x, i, v: x.scatter_(0, i, 1.5, reduce="add"), N, 2),
    "scatter_sum": added(lambda x, i, v: x.scatter_reduce_(0, i, v, "sum"), N, 2),
    "scatter_mean": added(
        lambda x, i, v: x.scatter_reduce_(0, i, v * 64, "mean", include_self=False), N, 2
    ),
    "index_mean": added(lambda x, i, v: x.index_reduce_(0, i, v, "mean"), N),
    "index_mean_of_columns": added(
        lambda x, i, v: x.t().index_reduce_(-1, i, v.t(), "mean", include_self=False), N
    ),
}

CASES = UPDATES | {
    "index_add_out": added(lambda x, i, v: torch.index_add(x, 0, i, v, alpha=2, out=x * 0), N),
    "index_add_to_a_number": added(lambda x, i, v: x.scatter_add(0, i * 0, v[:, 0]), N, table=()),
    "index_put_mask": (
        lambda x, m, i, v: x.index_put((m, i), v, True),
        [(5, 2), mask_of_rows, picks(N, 1), (N, 2)],
    ),
    "put_copy": added(lambda x, i, v: x.put(i, v, True), N, 2),
    "scatter_mean_copy": added(lambda x, i, v: x.scatter_reduce(0, i, v, "mean"), N, 2),
    "index_mean_copy": added(lambda x, i, v: x.index_reduce(0, i, v, "mean"), N),
    "bincount": (lambda w, i: i.bincount(w), [(N,), picks(N)]),
    "segment_sum": (
        lambda x, n: torch.segment_reduce(x, "sum", lengths=n),
        [(N, 2), lambda: torch.tensor([N])],
    ),
    "fold": (lambda x: F.fold(x, (1, 1199), (1, 600)), [(1, 600, 600)]),
    "bag_sum": (bag("sum"), [(5, 2), picks(2, N)]),
    "bag_mean": (bag("mean"), [(5, 2), picks(2, N)]),
    "bag_of_columns": (lambda x, i: bag("sum")(x.t(), i), [(2, 5), picks(2, N)]),
    "bag_padded": (lambda x, i: F.embedding_bag(i, x, padding_idx=0), [(5, 2), picks(2, N)]),
    "bag_weighted": (
        lambda x, i, w: F.embedding_bag(i, x.t(), mode="sum", per_sample_weights=w),
        [(2, 5), picks(2, N), (2, N)],
    ),
    "embedding'": gradient(lambda x, i: F.embedding(i, x, padding_idx=0), (5, 2), picks(3, N)),
    "embedding_by_frequency'": gradient(
        lambda x, i: F.embedding(i, x, scale_grad_by_freq=True), (5, 2), picks(N)
    ),
    **{f"bag_{mode}'": gradient(bag(mode), (5, 2), picks(N, 2)) for mode in ("sum", "mean", "max")},
    "index'": gradient(lambda x, i: x[i], (5, 2), picks(N)),
    "index_select'": gradient(lambda x, i: x.index_select(0, i), (5, 2), picks(N)),
    "gather'": gradient(lambda x, i: x.gather(0, i), (5, 2), picks(N, 2)),
    "take'": gradient(torch.take, (5, 2), picks(N)),
    "repeat_interleave'": gradient(
        lambda x, n: x.repeat_interleave(n, output_size=N + 1), (2,), lambda: torch.tensor([N, 1])
    ),
    "unfold'": gradient(lambda x: x.unfold(0, 200, 1), (400,)),
    "as_strided'": gradient(lambda x: x.as_strided((200, 200), (1, 1)), (400,)),
    "im2col'": gradient(lambda x: F.unfold(x, 14), (1, 1, 27, 27)),
    "cummax'": gradient(lambda x: x.cummax(0)[0], (N,)),
    "permute_tokens'": gradient(
        lambda x, i: torch_npu.npu_moe_token_permute(x, i)[0], (2, 2), picks(2, N)
    ),
    "replicate_1d'": gradient(lambda x: F.pad(x, (N, 1), "replicate"), (1, 1, 2)),
    "replicate_2d'": gradient(lambda x: F.pad(x, (55,) * 4, "replicate"), (1, 1, 2, 2)),
    "replicate_3d'": gradient(lambda x: F.pad(x, (14,) * 6, "replicate"), (1, 1, 2, 2, 2)),
    "reflect_1d'": gradient(lambda x: F.pad(x, (8, 8), "reflect"), (9, 9, 9)),
    "reflect_2d'": gradient(lambda x: F.pad(x, (8,) * 4, "reflect"), (1, 9, 9, 9)),
    "reflect_3d'": gradient(lambda x: F.pad(x, (8,) * 6, "reflect"), (1, 1, 9, 9, 9)),
    "max_pool_2d'": pooled(F.max_pool2d, 60, 30, 2),
    "max_pool_3d'": pooled(F.max_pool3d, 15, 8, 3),
    "avg_pool_2d'": pooled(F.avg_pool2d, 60, 30, 2),
    "avg_pool_3d'": pooled(F.avg_pool3d, 15, 8, 3),
    "adaptive_avg_2d'": stretched(F.adaptive_avg_pool2d, 55, 55),
    "adaptive_avg_3d'": stretched(F.adaptive_avg_pool3d, 14, 14, 14),
    "adaptive_max_2d'": stretched(F.adaptive_max_pool2d, 55, 55),
    "adaptive_max_3d'": stretched(F.adaptive_max_pool3d, 14, 14, 14),
    "adaptive_avg_2d": (lambda x: F.adaptive_avg_pool2d(x, 2), [(1, 1, 99, 99)]),
    "adaptive_avg_3d": (lambda x: F.adaptive_avg_pool3d(x, 2), [(1, 1, 25, 25, 25)]),
    "avg_pool_2d": (lambda x: F.avg_pool2d(x, 55), [(1, 1, 55, 55)]),
    "nearest_1d'": resized("nearest", 4096),
    "nearest_2d'": resized("nearest", 128, 128),
    "nearest_3d'": resized("nearest-exact", 32, 32, 32),
    "linear'": resized("linear", 4096),
    "bilinear'": resized("bilinear", 128, 128),
    "bilinear_smoothed'": resized("bilinear", 128, 128, antialias=True),
    "bicubic'": resized("bicubic", 128, 128),
    "trilinear'": resized("trilinear", 32, 32, 32),
    "grid_sample_2d'": sampled(2),
    "grid_sample_3d'": sampled(3),
    "convolution'": gradient(F.conv2d, (1, 1, 60, 60), (1, 1, 30, 30)),
    "transposed_convolution": (F.conv_transpose2d, [(1, 1, 30, 30), (1, 1, 30, 30)]),
    "dilated_convolution'": gradient(
        lambda x, w: F.conv2d(x, w, dilation=2), (1, 1, 99, 99), (1, 1, 25, 25)
    ),
}


def arguments_of(name, dtype=torch.bfloat16):
    """The values are positive, so that no sum cancels."""
    makers = CASES[name][1]
    return [made() if callable(made) else (torch.rand(made) + 0.5).to(dtype) for made in makers]


def assert_rounded_once(name, actual, arguments):
    wide = [own.double() if own.is_floating_point() else own for own in arguments]
    expected = CASES[name][0](*on_npu(wide)) if name == "permute_tokens'" else CASES[name][0](*wide)
    one_place = torch.finfo(arguments[0].dtype).eps
    torch.testing.assert_close(
        actual.cpu().double(), expected.cpu(), rtol=one_place, atol=1e-3, msg=f"{name}: {{}}".format
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_a_long_sum_is_within_one_place_of_the_exact_one(name, dtype):
    arguments = arguments_of(name, dtype)
    assert_rounded_once(name, CASES[name][0](*on_npu(arguments)), arguments)


def with_a_long_table(name, rows):
    table, *others = on_npu(arguments_of(name))
    return table.repeat(rows // len(table), 1), *others


@pytest.mark.parametrize("name", UPDATES)
def test_a_large_table_is_updated_alike_and_is_not_widened_whole(name):
    update = UPDATES[name][0]
    table, *others = with_a_long_table(name, 2_000_000)
    expected = update(
        *[own.cpu().double() if own.is_floating_point() else own.cpu() for own in (table, *others)]
    )
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    actual = update(table, *others)
    assert torch.npu.max_memory_allocated() - before < table.nbytes // 8
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize("rows", [5, 200_000])
@pytest.mark.parametrize("name", UPDATES)
def test_replay_gives_eager_bits(name, rows):
    table, *others = with_a_long_table(name, rows)
    assert_replay_is_eager(lambda: UPDATES[name][0](table.clone(), *others))


@pytest.mark.parametrize("name", ["index_add", "index_put", "put", "scatter_sum"])
def test_a_small_update_fetches_little_of_a_table_that_is_larger_than_the_budget(name, placement):
    table, *others = with_a_long_table(name, 8_000_000)
    expected = UPDATES[name][0](table.clone(), *others).cpu()
    placement.configure("24M")
    placement.demote(table, placement.Tier.DISK)
    before = placement.stats()["bytes_loaded"]
    UPDATES[name][0](table, *others)
    torch.npu.synchronize()
    assert placement.stats()["bytes_loaded"] - before < table.nbytes // 4
    assert_same_bits(table, expected)


@pytest.mark.parametrize("rows", [5, 200_000])
@pytest.mark.parametrize("name", ["index_add", "index_add_alpha", "put", "index_mean"])
def test_bad_arguments_leave_the_table_as_it_was(name, rows):
    torch.npu.set_task_queue_enable(0)
    table, index, values = with_a_long_table(name, rows)
    before = table.cpu()
    with pytest.raises(RuntimeError, match=r"(?i)type"):
        UPDATES[name][0](table, index, values.float())
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        UPDATES[name][0](table, index * 3 * rows, values)
    assert_same_bits(table, before)


@pytest.mark.usefixtures("fresh_dynamo")
def test_compiled_sums_are_as_close():
    """Inductor writes some of these as other ops."""
    names = ["index_add_alpha", "put_copy", "scatter_mean", "index_mean", "fold"]
    given = {name: arguments_of(name) for name in names}
    run = torch.compile(lambda given: {name: CASES[name][0](*given[name]) for name in names})
    for name, actual in run(on_npu(given)).items():
        assert_rounded_once(name, actual, given[name])
