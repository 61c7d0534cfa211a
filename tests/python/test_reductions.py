"""Native reductions, scans, sorts and indexing against PyTorch's CPU."""

import pytest
import torch
from torch.nn import functional as F

from support import DTYPES, FLOATS, INTEGERS, assert_native_agrees, sample, with_gradients

NUMBERS = FLOATS + INTEGERS
WIDE = FLOATS[:2]

ALONG_ONE = {
    "max": (lambda x, d: tuple(x.max(d)), DTYPES),
    "min": (lambda x, d: tuple(x.min(d, keepdim=True)), DTYPES),
    "argmax": (lambda x, d: (x.argmax(d), x.argmin(d), x.argmax()), NUMBERS),
    "prod": (lambda x, d: (x.clamp(-1, 1) if x.is_signed() else x).prod(d), WIDE + INTEGERS),
    "cumsum": (lambda x, d: x.cumsum(d), [*WIDE, *INTEGERS, torch.bool]),
    "cumprod": (lambda x, d: x.clamp(-1, 1).cumprod(d), [*WIDE, torch.int32]),
    "sort": (lambda x, d: tuple(x.sort(dim=d, stable=True)), DTYPES),
    "sort_down": (lambda x, d: tuple(x.sort(dim=d, stable=True, descending=True)), DTYPES),
    "topk": (lambda x, d: x.topk(min(3, x.shape[d]), d).values, NUMBERS),
    "flip": (lambda x, d: x.flip(d), DTYPES),
    "cat": (lambda x, d: torch.cat([x, x.flip(0), x.narrow(d, 0, 0)], d), DTYPES),
}

ALONG_MANY = {
    "sum": (lambda x, d: (x.sum(d), x.sum(d, keepdim=True, dtype=torch.float64)), DTYPES),
    "mean": (lambda x, d: x.mean(d), FLOATS),
    "amax": (lambda x, d: (x.amax(d), x.amin(d), x.max(), x.min()), DTYPES),
    "any": (lambda x, d: (x.any(d), x.all(d), x.any(), x.all()), DTYPES),
    "norm": (lambda x, d: [torch.linalg.vector_norm(x, p, d) for p in (1, 2, torch.inf)], FLOATS),
    "other_norms": (
        lambda x, d: [torch.linalg.vector_norm(x, p, d) for p in (0, 3, -torch.inf)],
        FLOATS[:2],
    ),
    "nansum": (lambda x, d: x.masked_fill(x > 1, torch.nan).nansum(d), FLOATS[:2]),
    "var": (lambda x, d: (x.var(d, correction=0), x.std(d, correction=0)), FLOATS),
}


def inputs(dtype):
    for special in (False, True):
        yield sample((5, 1, 19), dtype, special)
        yield sample((41, 3, 70), dtype, special).permute(2, 0, 1)[::2]
    yield sample((2, 2, 20011), dtype)


def tolerances(dtype):
    return {"atol": 2e-3, "rtol": 1e-4} if dtype == torch.float32 else {}


@pytest.mark.parametrize("name", ALONG_ONE)
def test_along_one_axis(name):
    function, dtypes = ALONG_ONE[name]
    for dtype in dtypes:
        for x in inputs(dtype):
            for dim in (0, 1, -1):
                assert_native_agrees(lambda x, dim=dim: function(x, dim), x)


@pytest.mark.parametrize("name", ALONG_MANY)
def test_along_many_axes(name):
    function, dtypes = ALONG_MANY[name]
    for dtype in dtypes:
        for x in inputs(dtype):
            for dims in ([0], [1], [-1], [0, 2], [0, 1, 2]):
                if dtype.itemsize > 2 or not dtype.is_floating_point:
                    assert_native_agrees(lambda x, d=dims: function(x, d), x, **tolerances(dtype))
                    continue
                # The CPU rounds some 16-bit sums on the way, so the exact result is the judge.
                exact = function(x.double(), dims)
                actual = function(x.npu(), dims)
                pairs = (
                    zip(actual, exact, strict=True)
                    if isinstance(exact, tuple | list)
                    else [(actual, exact)]
                )
                for got, wanted in pairs:
                    torch.testing.assert_close(got.cpu(), wanted.to(got.dtype), equal_nan=True)


def test_empty_and_single_inputs():
    def reductions(x):
        return x.sum(), x.sum(0), x.mean(-1), x.prod(0), x.any(), x.all(0)

    for shape in [(), (0,), (0, 4), (4, 0)]:
        assert_native_agrees(reductions, sample(shape))


@pytest.mark.parametrize("dtype", DTYPES)
def test_indexing(dtype):
    x = sample((11, 7, 13), dtype, True).transpose(0, 1)
    rows, columns = torch.randint(-7, 7, (4, 1)), torch.randint(-13, 13, (5,), dtype=torch.int32)
    picks = torch.randint(11, (6, 20, 9))
    distinct = torch.rand(6, 11, 9).argsort(1)[:, :5]
    some = torch.tensor([9, 0, 4])

    def read(x, rows, columns, picks, some):
        return (
            x[rows],
            x[:, rows, columns],
            x[rows, :, columns],
            x[rows[:0]],
            x.gather(1, picks),
            x.index_select(1, some),
            x.tril(-1),
            x.triu(2),
        )

    def write(x, distinct, some):
        y = x.clone()
        y[:, some] = x[:, :3]
        y[some[1:], :, some[1:]] = 1
        return (
            y,
            x.scatter(1, distinct, x.flip(0)),
            x.scatter(1, distinct, 1),
            x.index_copy(1, some, x[:, :3]),
        )

    assert_native_agrees(read, x, rows, columns, picks, some)
    assert_native_agrees(write, x, distinct, some)


@pytest.mark.parametrize("dtype", DTYPES)
def test_repeated_indices_accumulate(dtype):
    x, values = (sample(shape, torch.uint8).to(dtype) for shape in [(5, 40), (12, 40)])

    def accumulate(x, values, rows, cells):
        return (
            x.index_add(0, rows, values),
            x.index_put((rows,), values, True),
            x.scatter_add(0, cells, values),
        )

    assert_native_agrees(accumulate, x, values, torch.randint(5, (12,)), torch.randint(5, (12, 40)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_long_scatter_add_does_not_stall(dtype):
    total = torch.zeros(2, dtype=dtype, device="npu")
    total.scatter_add_(0, total.new_zeros(4000, dtype=torch.long), total.new_ones(4000))
    assert total.tolist() == [4000, 0]


@pytest.mark.parametrize("padding", [None, 2])
def test_embedding(padding):
    function = with_gradients(lambda table, ids: F.embedding(ids, table, padding))
    assert_native_agrees(function, sample((9, 33)), torch.randint(9, (4, 25)))


def test_an_index_may_stay_on_the_cpu():
    x = sample((5, 3))
    assert torch.equal(x.npu()[torch.tensor([4, 0])].cpu(), x[[4, 0]])


def test_isin():
    def both(x, tests):
        return torch.isin(x, tests), torch.isin(x, tests[:0]), torch.isin(x, tests, invert=True)

    assert_native_agrees(both, sample((6, 7), torch.int64), torch.tensor([[1], [-3]]))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_factories(dtype):
    def make(like):
        options = {"dtype": dtype, "device": like.device}
        steps = [(0,), (7,), (3, 100, 7), (90, 2, -5)] + [(0, 1, 0.125)] * dtype.is_floating_point
        return [torch.arange(*s, **options) for s in steps] + [torch.full((3, 5), 7, **options)]

    assert_native_agrees(make, torch.empty(1))
