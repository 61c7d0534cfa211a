"""Host calls on tensors larger than the RAM budget give the bits and strides of a run with none."""

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from support import assert_same_bits, captured, on_cpu, on_npu

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

BUDGET = "10M"

# Odd, so that rows and threads' ranges end in the middle of a vector.
ROWS, COLUMNS = 701, 997


def real(*shape, dtype=torch.float32):
    return torch.randn(shape or (ROWS, 2 * COLUMNS), dtype=dtype)


def plane(*shape):
    return torch.randn(shape or (ROWS, COLUMNS), dtype=torch.complex64)


def with_nans(tensor):
    return tensor.masked_fill(torch.rand(tensor.shape) < 0.01, torch.nan)


def labels(count=700_001, kinds=300):
    return torch.randint(kinds, (count,))


def into(function, make_out):
    return lambda x, *others: function(x, *others, out=make_out(x))


# A complex product rounds differently in the CPU's vector loops and its scalar ones.
POINTWISE = {
    "real": lambda: (torch.special.i0e, real()),
    "vectors_and_tails": lambda: (torch.mul, plane(), plane()),
    "in_place": lambda: (torch.Tensor.mul_, plane(), plane()),
    "row": lambda: (torch.mul, plane(), plane(COLUMNS)),
    "column": lambda: (torch.mul, plane(), plane(ROWS, 1)),
    "outer": lambda: (torch.mul, plane(ROWS, 1), plane(1, COLUMNS)),
    "two_columns": lambda: (torch.addcmul, plane(), plane(ROWS, 1), plane(ROWS, 1)),
    "number": lambda: (lambda x: (0.3 + 2j) - x * (1.1 + 1.7j), plane()),
    "gaps": lambda: (lambda x, y: x[1:, 3:].mul_(y[:-1, :-3]), plane(), plane()),
    "steps": lambda: (lambda x: x[:, :-1:2] * x[:, 1::2], plane()),
    "transposed": lambda: (torch.mul, plane(), plane(COLUMNS, ROWS).t()),
    "permuted": lambda: (torch.sigmoid, plane(7, 1, 85, COLUMNS).permute(3, 1, 0, 2)),
    "long_rows": lambda: (torch.mul, plane(3, 200_003)[:, 2:], plane(3, 1)),
    "promoted": lambda: (torch.mul, plane()[:, 1:], plane(ROWS, COLUMNS - 1).cdouble() / 3),
    "narrower_output": lambda: (torch.Tensor.mul_, plane().t(), plane().t().cdouble() / 3),
    "real_of_complex": lambda: (lambda x: (x.abs(), x.angle()), plane()[:, 1:].t()),
    "resized_output": lambda: (into(torch.mul, lambda x: x.new_empty(0)), plane().t(), plane(ROWS)),
    "two_results": lambda: (torch.frexp, real().t()),
    "rounded_twice": lambda: (
        lambda x, y: x.div(y, rounding_mode="trunc"),
        real(3, 400_001).bfloat16() * 99,
        real(3, 1).bfloat16(),
    ),
    "pairs": lambda: (
        lambda x, y: x.t().div(y.t(), rounding_mode="trunc"),
        real(700_001, 2).bfloat16() * 999,
        real(2).bfloat16()[None],
    ),
    "integers": lambda: (torch.gcd, labels(), labels()),
    "masks": lambda: (
        lambda x, m: x.where(m, x.conj()).masked_fill(~m, 2j),
        plane(),
        real(COLUMNS) > 0,
    ),
    "filled": lambda: (lambda x: (torch.ones_like(x), torch.polar(x.real, x.imag)), plane()),
    "conversions": lambda: (lambda x: (x.cdouble(), x.t().conj().contiguous(), x.cpu()), plane()),
    "unsigned": lambda: (
        lambda x: x.to(torch.uint32).t().contiguous().long(),
        labels().repeat(2, 1),
    ),
    "look_ups": lambda: (
        lambda x, edges: (torch.bucketize(x, edges), torch.isin(x.round(), edges.round())),
        real(),
        torch.linspace(-1, 2, 99),
    ),
    "complex_draws": lambda: (lambda x: (torch.randn_like(x), x.uniform_()), plane()),
    "draws": lambda: (
        lambda x: (torch.normal(x, 2.0), torch.poisson(x.abs()), x.t().log_normal_()),
        real(),
    ),
}

BATCHED = {
    "along_rows": lambda: (lambda x: (x.median(1), x.kthvalue(7), x.logcumsumexp(1)), real()),
    "down_columns": lambda: (
        lambda x: (x.nanmedian(0, True), x.cummax(0)),
        with_nans(real(9, 3, 40_001)),
    ),
    "two_batch_axes": lambda: (lambda x: x.mode(1), labels(2 * 70 * 4001, 9).view(2, 70, -1)),
    "complex_scan": lambda: (lambda x: x.cumsum_(1), plane()),
    "scatters": lambda: (
        lambda x, i: (
            x.scatter_reduce(1, i, -x, "amax"),
            x.index_reduce_(1, i[0], x[:, :9] * 2, "mean"),
        ),
        real(),
        labels(ROWS * 9).view(ROWS, 9),
    ),
    "resized_images": lambda: (
        lambda x: functional.interpolate(x, (20, 31), mode="bilinear", antialias=True),
        real(50, 3, 97, 97).to(memory_format=torch.channels_last),
    ),
    "cross": lambda: (torch.linalg.cross, real(300_001, 3), real(300_001, 3)),
    "images": lambda: (
        lambda x, grid: (
            functional.grid_sample(x, grid, align_corners=True),
            functional.unfold(x, 2, stride=2),
        ),
        real(40, 3, 97, 97),
        real(40, 9, 9, 2),
    ),
    "column_of_a_matrix": lambda: (lambda x: torch.fft.fft(x[:, 5]), real()),
}

REWRITTEN = {
    "median": lambda: (
        lambda x, y: (x.median(), y.median(), y.nanmedian()),
        real(),
        with_nans(real()),
    ),
    "extremes": lambda: (lambda x: (x.aminmax(), x.aminmax(dim=0)), real()),
    "unique": lambda: (lambda x: x.unique(return_inverse=True, return_counts=True), labels()),
    "counts": lambda: (
        lambda x, w: (x.bincount(), x.bincount(w, 400), w.histc(50), w.histc(9, -1, 1)),
        labels(),
        real(700_001),
    ),
    "indices": lambda: (lambda x, i: (x.take(i), x.index_fill_(1, i, 3)), real(), labels(50) - 150),
    "puts": lambda: (
        lambda x, i, values: (x.put(i, values), x.t().put_(i, values, accumulate=True)),
        real(),
        (labels(900) - 150) * 4001,
        real(30, 30),
    ),
    "runs": lambda: (lambda x: torch.unique_consecutive(x, True, True), labels().sort().values),
    "rows": lambda: (
        lambda x, i: (x.trace(), functional.embedding(i, x, max_norm=1)),
        real(),
        labels(50),
    ),
    "complex_moves": lambda: (
        lambda x, i: (
            x[i],
            x.t()[i],
            x.t().flip(0),
            torch.cat([x, x[:2]]),
            torch.tensor(x.equal(x.triu())),
        ),
        plane(),
        labels(50),
    ),
    "bags": lambda: (
        lambda table, picks: [
            functional.embedding_bag(picks, table, mode=mode, padding_idx=padding)
            for mode in ("sum", "mean", "max")
            for padding in (None, 3, 500)
        ],
        real(40_000, 32),
        labels(60, 20).view(10, 6) ** 3,
    ),
    "everyday": lambda: (
        lambda x: (
            *(x.nansum(0), x.nanmean(), x.norm(3), x.var(), x.logsumexp(1), x.count_nonzero()),
            *(x.isclose(x.t().t() + 1e-7), torch.tensor([x.allclose(x), x.equal(x), len(repr(x))])),
        ),
        real(),
    ),
}


def scatters(x, axis, index, values, kinds):
    return [
        x.scatter_reduce(axis, index, values, kind, include_self=own)
        for kind in kinds
        for own in (True, False)
    ]


LONG_LINES = {
    "extreme_scans": lambda: (
        lambda x: (x.cummax(0), x.view(2, -1).t().cummin(0)),
        real(1_400_002).round().index_fill(0, torch.tensor([900_000, 1_200_000]), torch.nan),
    ),
    "log_sums": lambda: (lambda x: x.logcumsumexp(0), real(1_400_001)),
    "many_values": lambda: (
        lambda x, i, values: [
            *scatters(x, 0, i, values / 99 + 1, ["mean", "prod"]),
            x.scatter_reduce(0, i, values, "amax", include_self=False),
        ],
        real(400),
        labels(500_001),
        real(500_009),
    ),
    "long_table": lambda: (
        lambda x, i, values: [
            *scatters(x, 1, i, values, ["mean", "amin"]),
            x.scatter_reduce_(1, i, values, "amax", include_self=False),
        ],
        labels().view(1, -1) - 150,
        labels(999, 80).view(1, -1) ** 3,
        labels(999).view(1, -1) - 150,
    ),
    "small_index": lambda: (
        lambda x, i: scatters(x.t(), 0, i, x, ["mean"]),
        real(),
        labels(600).view(20, 30),
    ),
}

CASES = POINTWISE | BATCHED | REWRITTEN | LONG_LINES


def run(function, arguments):
    """The results and the arguments afterwards, and the layouts of both."""
    torch.npu.manual_seed(1)
    placed = on_npu(arguments)
    tensors = tree_leaves((function(*placed), placed))
    return on_cpu(tensors), [(tensor.stride(), tensor.storage_offset()) for tensor in tensors]


def assert_budget_changes_nothing(placement, function, *arguments):
    expected, layouts = run(function, arguments)
    placement.configure(ram=BUDGET)
    actual, own_layouts = run(function, arguments)
    assert_same_bits(actual, expected)
    assert own_layouts == layouts


@pytest.mark.parametrize("name", CASES)
def test_a_large_call_keeps_its_bits_and_strides(placement, name):
    assert_budget_changes_nothing(placement, *CASES[name]())


@pytest.mark.parametrize("threads", [1, 3])
def test_slices_follow_the_cpus_threads(placement, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        x, y = plane(2 * ROWS, COLUMNS), plane(2 * ROWS, COLUMNS)
        placement.configure(ram="16M")
        assert_same_bits(x.npu() * y.npu(), x * y)
        assert_same_bits(x.npu() * y.npu()[0], x * y[0])
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["row", "conversions", "along_rows"])
def test_a_capture_records_the_slices(placement, name):
    function, *arguments = CASES[name]()
    function = torch.Tensor.cdouble if name == "conversions" else function
    expected = on_cpu(function(*on_npu(arguments)))
    placement.configure(ram="8M")
    placed = [torch.zeros_like(tensor, device="npu") for tensor in arguments]
    graph, result = captured(function, *placed)
    for own, tensor in zip(placed, arguments, strict=True):
        own.copy_(tensor)
    graph.replay()
    assert_same_bits(result, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_scaled_and_clipped_step_goes_a_tensor_at_a_time(placement, dtype):
    def step(*tensors):
        weights, grads = tensors[:3], tensors[3:]
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        optimiser, scaler = torch.optim.Adagrad(weights, 0.1), torch.amp.GradScaler("npu", 4)
        scaler.scale(weights[0].new_ones(()))
        scaler.unscale_(optimiser)
        norm = torch.nn.utils.clip_grad_norm_(weights, 9, norm_type=3, foreach=True)
        sums = [torch.ones_like(weight) for weight in weights]
        counts = [torch.ones((), device="npu") for _ in weights]
        options = {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "eps": 1e-9, "maximize": False}
        torch._fused_adagrad_(weights, grads, sums, counts, **options)
        return norm, sums

    shapes = [(ROWS, 2 * COLUMNS), (1,), (33, 7)] * 2
    assert_budget_changes_nothing(placement, step, *(real(*s, dtype=dtype) for s in shapes))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_output_may_be_a_small_part_of_a_large_storage(placement):
    def write(large, x):
        out = large[8, :9].view(3, 3)
        assert torch.linalg.inv(x, out=out) is out
        torch.special.i1(x, out=large[20:23, :3])
        torch.kthvalue(x, 2, out=(large[30, :1], x.new_empty(0, dtype=torch.int64)))
        torch.take(x, x.new_ones(4, dtype=torch.int64), out=large[40, :0])

    assert_budget_changes_nothing(placement, lambda *given: write(*given) or (), real(), real(3, 3))


def test_a_refused_call_raises_the_kernels_error_and_changes_nothing(placement):
    placement.configure(ram=BUDGET)
    values = plane()
    x, beyond = values.npu(), torch.tensor([ROWS]).npu()
    for error, words, call in [
        (RuntimeError, "must match the size", lambda: x.mul_(x[:, 1:])),
        (RuntimeError, "broadcast shape", lambda: x[0].clone().mul_(x)),
        (RuntimeError, "single memory location", lambda: x.view(-1)[1:].mul_(x.view(-1)[:-1])),
        (RuntimeError, "can't be cast", lambda: x.real.mul_(x)),
        (RuntimeError, "not implemented for", x.i0_),
        (RuntimeError, "two devices", lambda: x.mul_(values)),
        (IndexError, "out of bounds", lambda: x.real.index_fill_(0, beyond, 1)),
        (torch.OutOfMemoryError, "smallest budget", lambda: torch.linalg.qr(x.repeat(2, 1))),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert_same_bits(x, values)


def test_a_call_that_fails_in_a_later_slice_leaves_its_output_invalid(placement):
    placement.configure(ram=BUDGET)
    x = torch.ones(1 << 20, dtype=torch.int64, device="npu")
    divisors = torch.ones_like(x)
    divisors[-1] = 0
    too_many_axes = [1] * 12 + [-1]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        x.view(too_many_axes).remainder_(divisors.view(too_many_axes))
    with pytest.raises(RuntimeError, match="aten::remainder_"):
        x[0].item()
    assert divisors.sum().item() == len(divisors) - 1


def test_no_operand_need_fit_the_budget(placement):
    placement.configure(ram="12M")
    x = torch.arange(1 << 22, device="npu").remainder_(5).float().view(2048, -1)  # 16 MiB
    assert x.median().item() == 2
    assert x.unique().tolist() == [0, 1, 2, 3, 4]
    assert x.median(1).values.eq(2).all()
    assert x.aminmax().max.item() == 4
    assert x.i0_()[0, :5].tolist() == torch.arange(5.0).i0().tolist()
