"""`torch.compile` on npu: the ways that a compiled function may be called."""

import gc

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from support import (
    SPECIALS,
    assert_same_bits,
    captured,
    counting,
    on_cpu,
    on_npu,
    output_of,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def whole(function, **options):
    return torch.compile(function, fullgraph=True, **options)


def assert_matches_cpu(function, *arguments, compiled=None):
    """Also compares what the function has done to its arguments."""
    placed = on_npu(arguments)
    actual = (compiled or whole(function))(*placed)
    expected = function(*arguments)
    torch.testing.assert_close(on_cpu((actual, placed)), (expected, arguments), equal_nan=True)


def blend(x, y):
    return (x.sin() * y + 1).sum(-1)


def test_every_queue_mode_and_any_stream(mode):
    with torch.npu.stream(torch.npu.Stream()):
        assert_matches_cpu(blend, torch.randn(5, 40), torch.randn(40))


@pytest.mark.parametrize(
    "choice", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
)
def test_every_compile_mode(choice):
    def layer(x, weight):
        return (x @ weight).tanh()

    compiled = with_gradients(whole(layer, mode=choice))
    for _ in range(3):
        arguments = torch.randn(4, 8), torch.randn(8, 40)
        assert_matches_cpu(with_gradients(layer), *arguments, compiled=compiled)


def test_outputs_belong_to_the_caller():
    compiled = whole(lambda x: (x + 1, torch.ones(2, device="npu")))
    results = [compiled(torch.full((2,), float(i), device="npu")) for i in range(3)]
    results[0][1].zero_()
    assert [(a.tolist(), b.tolist()) for a, b in results] == [
        ([1, 1], [0, 0]),
        ([2, 2], [1, 1]),
        ([3, 3], [1, 1]),
    ]


@pytest.mark.parametrize("dynamic", [True, None])
@pytest.mark.usefixtures("either_backend")
def test_dynamic_shapes(dynamic):
    def function(x, count):
        return x.view(-1, 2).softmax(0).flatten()[:count] * x.shape[0], x.shape[0] * 2 + count

    compiled = whole(function, dynamic=dynamic)
    for rows, count in ((4, 3), (6, 5), (40, 7), (6, 2)):
        assert_matches_cpu(function, torch.randn(rows, 6), count, compiled=compiled)


def test_inputs_may_start_anywhere_in_their_storage():
    def function(x):
        return x.clone(), x[1:], x.float().cumsum(0)

    data, compiled = torch.randn(64, 4).bfloat16(), whole(function)
    for start in (8, 0, 40, 3):
        assert_matches_cpu(function, data.flatten()[start : start + 8], compiled=compiled)


def _write_parts(x, y):
    x[1:3] += y[0]
    y.t().mul_(2)
    return x.sum()


def _fill_cache(cache, values):
    cache.index_copy_(0, values[:, 0].argsort()[:2], values[:2])
    return cache * 2


SHAPES = {
    "input mutation": _write_parts,
    "cache update": _fill_cache,
    "only mutation": lambda x, y: (x.add_(y), None)[1],
    "outputs alias inputs": lambda x, y: (x, y[1:].t(), x.view(-1)),
    "outputs alias each other": lambda x, y: (lambda z: (z, z[1], z.t()))(x + y),
    "transposed result": lambda x, y: (x.t() * 2).contiguous().t() + y,
    "as_strided": lambda x, y: (x.t() + 1).as_strided((3, 3), (2, 1), 1) * 2,
    "bits": lambda x, y: (x * y).view(torch.int32) >> 8,
    "constant": lambda x, y: x * torch.tensor([1.0, 2, 3, 4], device=x.device) + torch.tensor(2.0),
    "two products": lambda x, y: x @ y + y @ x,
    "cat of a slice": lambda x, y: (lambda z: torch.cat([z, z[:, :3]], 1))(torch.cat([x, y], 1)),
    "split and cat": lambda x, y: torch.cat((x + 1).split([1, 3], 1), 1) * 2,
    "cat and split": lambda x, y: [z + 1 for z in torch.cat([x, y], 1).split([4, 4], 1)],
    "padding": lambda x, y: functional.pad(x, (1, 2), value=3).flip(0).roll(1, 1),
    "through the cpu": lambda x, y: ((x * 2).cpu().cos() + 1).to(y.device) * y,
    "condition": lambda x, y: torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,)) + 1,
    "complex": lambda x, y: torch.fft.fft(torch.complex(x, y)).abs(),
}


@pytest.mark.parametrize("function", SHAPES.values(), ids=SHAPES)
def test_kinds_of_graph(function):
    compiled = whole(function)
    for _ in range(2):
        assert_matches_cpu(function, torch.randn(4, 4), torch.randn(4, 4), compiled=compiled)


def test_aliased_inputs():
    def function(x, y):
        return x * 2 + y

    def update(x, y):
        return x.add_(1) * y

    base = torch.randn(12, device="npu")
    compiled = whole(function)
    for x, y in ((base[:6].clone(), base[6:]), (base[:6], base[6:]), (base[3:9], base[:6])):
        assert_same_bits(compiled(x, y), function(x, y))
    copy = base.clone()
    assert_same_bits(
        (whole(update)(base[:6], base[3:9]), base), (update(copy[:6], copy[3:9]), copy)
    )


def test_graph_breaks():
    def function(x):
        y = x.exp()
        if y.sum().item() > 0:
            y = y[y > 1]
        return y * 2

    compiled = with_gradients(torch.compile(function))
    assert_matches_cpu(with_gradients(function), torch.randn(20), compiled=compiled)


@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_shapes_and_numbers_that_depend_on_data():
    def function(x):
        picked = (x * 2)[x > 0]
        return picked.cos() + picked.shape[0], x * x.argmax().item()

    compiled = whole(function)
    for _ in range(3):
        assert_matches_cpu(function, torch.randn(20), compiled=compiled)


@pytest.mark.usefixtures("either_backend")
def test_a_changing_float_or_cpu_scalar_needs_no_new_code():
    def function(x, factor, shift):
        return x * factor + (shift * 2).exp()

    x, compiled = torch.randn(9, device="npu"), whole(function)

    def check(value):
        actual = compiled(x, value, torch.tensor(value))
        torch.testing.assert_close(actual.cpu(), function(x.cpu(), value, torch.tensor(value)))

    check(0.5), check(0.7)
    with counting() as moved, torch.compiler.set_stance("fail_on_recompile"):
        for value in (1.0, 0.0, -0.3):
            check(value)
    assert moved["compilations"] == 0


def test_a_custom_op_runs_at_every_call():
    calls = []

    @torch.library.custom_op("cairn_tests::count", mutates_args=("total",))
    def count(total: torch.Tensor) -> None:
        calls.append(None)
        total += len(calls)

    compiled = whole(lambda total: (count(total.mul_(2)), total + 1)[1])
    total = torch.zeros(1, device="npu")
    assert [compiled(total).item() for _ in range(3)] == [2, 5, 12]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    def function(x, weight):
        with torch.autocast("npu", dtype):
            product = functional.linear(x, weight)
            return product, product.softmax(1)

    x, weight = torch.randn(4, 16, device="npu"), torch.randn(8, 16, device="npu")
    product, shares = whole(function)(x, weight)
    assert (product.dtype, shares.dtype) == (dtype, torch.float32)
    assert_same_bits(product, x.to(dtype) @ weight.to(dtype).T)
    torch.testing.assert_close((product, shares), function(x, weight))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"capturable": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_compiled_optimisers(kind, options):
    def train(device, compile):
        torch.manual_seed(0)
        parameters = [torch.randn(size).to(device).requires_grad_() for size in (3, 50)]
        optimizer = kind(parameters, lr=0.1, **options)
        if device == "cpu":
            optimizer.param_groups[0]["capturable"] = False
        step = compile(optimizer.step)
        for _ in range(4):
            for parameter in parameters:
                parameter.grad = parameter.detach().cos()
            step()
        return on_cpu(parameters)

    torch.testing.assert_close(train("npu", torch.compile), train("cpu", lambda step: step))


@pytest.mark.usefixtures("either_backend")
def test_inside_a_graph_capture():
    x, pull = torch.randn(50, device="npu", requires_grad=True), torch.randn(50, device="npu")
    compiled = whole(lambda x: functional.dropout(x.tanh(), 0.5) * 3)

    def step():
        y = compiled(x)
        return y.detach(), torch.autograd.grad(y, x, pull)

    step()
    graph, result = captured(step)
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert_same_bits(result, step())


def with_pull(function):
    def run(x):
        leaf = x.detach().requires_grad_()
        y = function(leaf)
        return y.detach(), torch.autograd.grad(y, leaf, x + 1)

    return run


@pytest.mark.usefixtures("either_backend")
def test_a_first_call_inside_a_graph_capture():
    def function(x):
        table = torch.tensor([1.0, 2, 3], device=x.device)
        return ((x + torch.ones(3, device=x.device)) * table * torch.tensor(2.0)).tanh()

    x = torch.zeros(3, device="npu")
    for _ in range(2):  # the second finds both graphs in the caches
        torch.compiler.reset()
        graph, result = captured(with_pull(whole(function)), x)
        x.normal_(std=0.1)
        graph.replay()
        torch.testing.assert_close(result, with_pull(function)(x))


def test_random_ops_follow_the_seed():
    @whole
    def draw(x):
        return torch.rand_like(x), torch.randn_like(x), torch.randint(3, 9, x.shape, device="npu")

    x = torch.empty(20000, device="npu")
    torch.manual_seed(1)
    first, second = draw(x), draw(x)
    torch.manual_seed(1)
    assert_same_bits(draw(x), first)
    assert not any(torch.equal(a, b) for a, b in zip(first, second, strict=True))
    moments = [(t.float().mean().item(), t.float().var().item()) for t in first]
    torch.testing.assert_close(
        moments, [(0.5, 1 / 12), (0.0, 1.0), (5.5, 35 / 12)], rtol=0.03, atol=0.03
    )


def _attend(x):
    heads = x.view(1, 1, 20, 20)
    eye = torch.eye(20, device=x.device).view_as(heads)
    return functional.scaled_dot_product_attention(eye * 0, eye, eye, dropout_p=0.5) * heads


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("noisy", [lambda x: functional.dropout(x, 0.5), _attend])
def test_backward_sees_the_forward_passes_mask(noisy, checkpointed):
    def squared(x):
        return noisy(x).square()

    @whole
    def function(x):
        return checkpoint(squared, x, use_reentrant=False) if checkpointed else squared(x)

    x = torch.ones(400, device="npu", requires_grad=True)
    first, second = function(x).flatten(), function(x).flatten()
    assert 150 < first.count_nonzero() < 250
    assert not torch.equal(first, second)
    for y in (first, second):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y.detach())


DECOMPOSED = {
    "softmax": lambda x: x.softmax(1),
    "log softmax": lambda x: x.log_softmax(0),
    "layer norm": lambda x: functional.layer_norm(x, [64], x[0], x[1]),
    "rms norm": lambda x: functional.rms_norm(x, [64], x[0]),
    "mean squared error": lambda x: functional.mse_loss(x, x * 2),
    "outer sum": lambda x: x.sum(0),
}


@pytest.mark.parametrize("function", DECOMPOSED.values(), ids=DECOMPOSED)
def test_what_arrives_decomposed_is_one_generated_kernel(function, either_backend):
    x, compiled = torch.randn(32, 64), whole(function)
    assert_matches_cpu(function, x, compiled=compiled)
    x = x.npu()
    with counting() as moved:
        compiled(x)
    # Inductor keeps a reduction down the columns apart from the ops on its whole input.
    count = 2 if (either_backend, function) == ("default", DECOMPOSED["log softmax"]) else 1
    assert (moved["launches"], moved["compiled_launches"]) == (count, count)
    assert (moved["host_calls"], moved["compilations"]) == (0, 0)


def test_attention_stays_the_native_op():
    x, compiled = (
        torch.randn(2, 2, 9, 8, device="npu"),
        whole(functional.scaled_dot_product_attention),
    )
    assert_same_bits(compiled(x, x, x), functional.scaled_dot_product_attention(x, x, x))
    with counting() as moved:
        compiled(x, x, x)
    assert (moved["launches"], moved["host_calls"]) == (1, 0)


def test_a_host_call_runs_inside_the_plan_and_is_counted():
    def function(x):
        return (x + 1).i0() * 2

    x, compiled = torch.randn(7), whole(function)
    assert_matches_cpu(function, x, compiled=compiled)
    with counting() as moved:
        compiled(x.npu())
    assert (moved["compiled_launches"], moved["host_calls"]) == (2, 1)


def test_cpu_tensors_still_go_to_stock_inductor():
    x, compiled = torch.randn(5, 8), whole(blend)
    assert_matches_cpu(blend, x, x, compiled=compiled)
    actual, (code,) = run_and_get_code(compiled, x, x)
    torch.testing.assert_close(actual, blend(x, x))
    assert "cpp_pybinding" in code


def test_the_output_code_shows_what_runs():
    compiled = whole(lambda x: x / 128.0 + x / 101, options={"npu_backend": "cairn"})
    _, (code,) = run_and_get_code(compiled, torch.ones(3).npu())
    assert "aten.mul.Tensor(arg0_1, 0.0078125)" in code
    assert "aten.div.Tensor(arg0_1, 101)" in code
    assert code.count(".run(") == 1
    assert "triton" not in code.lower()


def test_inductors_cache_serves_other_processes_with_the_same_settings(tmp_path):
    start = """
        import torch, torch_cairn
        from torch._dynamo.utils import counters

        def report():
            torch.compiler.reset()
            counters.clear()
            x = torch.ones(3, device="npu", requires_grad=True)
            scale = lambda x: (x * torch.tensor([1.0, 2, 3], device="npu")).sum()
            torch.compile(scale)(x).backward()
            assert x.grad.tolist() == [1, 2, 3]
            print("miss" if counters["inductor"]["fxgraph_cache_miss"] else "hit")

        report()
    """
    changes = """
        report()
        torch_cairn._C.set_deterministic_level(2)
        report()
        torch_cairn._C.version += ".1"
        report()
    """

    def outcomes(source, **settings):
        return output_of(source, TORCHINDUCTOR_CACHE_DIR=str(tmp_path), **settings).split()

    assert outcomes(start) == ["miss"]
    assert outcomes(start + changes) == ["hit", "hit", "miss", "miss"]
    assert outcomes(start, INDUCTOR_ASCEND_CHECK_ACCURACY="1") == ["miss"]


def test_many_lengths_need_little_code_and_no_more_memory():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, dropout=0).npu()
    compiled = whole(lambda x: layer(x).softmax(1), dynamic=True)

    def reserved_after(lengths):
        for length in lengths:
            x = torch.randn(2, length, 32, device="npu")
            actual = compiled(x)
        torch.testing.assert_close(actual, layer(x).softmax(1))
        del actual
        gc.collect()
        return torch.npu.memory_reserved()

    gc.collect()
    torch.npu.empty_cache()  # what earlier tests left would decide which segments are new
    with torch.no_grad(), counting() as moved:
        early = reserved_after([*range(2, 50), 201])
        # Lengths between may be the first to need segments for small blocks. From empty, two do.
        assert reserved_after(range(50, 201)) <= early + 2 * 2**21
    assert moved["compilations"] < 5


@pytest.mark.parametrize("divisor", [101, 128.0, 0, -0.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.usefixtures("either_backend")
def test_division_is_eager_bit_for_bit(divisor, dtype):
    x = torch.cat([torch.randn(1000), torch.tensor(SPECIALS)]).to("npu", dtype)
    assert_same_bits(whole(lambda x: x / divisor)(x), x / divisor)
    assert_same_bits((x / divisor).cpu(), x.cpu() / divisor)


def test_a_long_mean_stays_accurate_on_one_thread():
    source = """
        import torch, torch_cairn
        print(torch.compile(torch.mean)(torch.rand(2**25 + 2**24, device="npu")).item())
    """
    assert float(output_of(source, CAIRN_NUM_THREADS="1")) == pytest.approx(0.5, abs=3e-4)


@pytest.mark.parametrize("length", [5, 100, 40000])
def test_extremes_pass_nan_on_and_take_the_first_tie(length):
    def extremes(x):
        return x.max(), *x.max(1), x.argmax(1), x.argmin(1), x.t().argmax(0), x[0].argmax()

    x = torch.zeros(3, length)
    x[0, [1, -1]], x[1, [2, -2]], x[1, 0] = 7, torch.nan, 9
    assert_matches_cpu(extremes, x)


def test_integer_division_and_remainder_of_negatives():
    def divide(x, y):
        return x // y, x % y, x.div(y, rounding_mode="trunc"), x.fmod(y), x // -2, x % 4, x / 4

    assert_matches_cpu(divide, torch.arange(-7, 8)[:, None], torch.tensor([-3, -1, 2, 5]))


def test_empty_and_zero_dimensional_tensors():
    def function(empty, single):
        return empty.sum(0) + single, empty.softmax(1), empty.T @ empty, single.exp(), empty.mean()

    assert_matches_cpu(function, torch.empty(0, 3), torch.tensor(0.5))


@pytest.mark.parametrize(
    "pick",
    [
        lambda table, index: table[index],
        lambda table, index: functional.embedding(index, table),
        lambda table, index: functional.cross_entropy(table[:2], index),
    ],
)
def test_an_index_out_of_range_raises(pick):
    table, compiled = torch.randn(4, 4, device="npu"), whole(pick)
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(table, torch.tensor([1, 4], device="npu")).cpu()
    assert_matches_cpu(pick, table.cpu(), torch.tensor([1, 3]), compiled=compiled)


@pytest.mark.parametrize(
    "pick",
    [
        lambda table, index: table.index_select(0, index),
        lambda table, index: table.index_copy(0, index, table[:2]),
        lambda table, index: table.index_add(0, index, table[:2]),
    ],
)
def test_a_negative_index_raises_where_eager_mode_does(pick):
    table, compiled = torch.randn(4, 4, device="npu"), whole(pick)
    with pytest.raises(IndexError, match="-1"):
        compiled(table, torch.tensor([1, -1], device="npu")).cpu()
    assert_matches_cpu(pick, table.cpu(), torch.tensor([1, 3]), compiled=compiled)
