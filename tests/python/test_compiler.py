"""What the compiler makes of captured ops, seen through counts and dumps."""

import json
import re
import shutil
import subprocess

import pytest
import torch
from torch.nn import functional

from support import SPECIALS, assert_replay_is_eager, captured, counting


@pytest.fixture
def x():
    return torch.randn(24, 64, device="npu")


@pytest.fixture
def dump_of(tmp_path):
    def dump(function, *arguments):
        assert_replay_is_eager(function, *arguments).debug_dump(tmp_path / "graph.json")
        return json.loads((tmp_path / "graph.json").read_text())

    return dump


def decomposed_softmax(x):
    weights = (x - x.amax(1, keepdim=True)).exp()
    return weights / weights.sum(1, keepdim=True)


ONE_KERNEL = {
    "chain": lambda x: ((x + 1) * x).tanh().sin(),
    "broadcast": lambda x: x * (x[0] + 1) + x[:, :1],
    "casts": lambda x: (x.bfloat16() * 3).half().to(torch.int8) + 1,
    "draws": lambda x: functional.dropout(x + torch.randn_like(x), 0.5),
    "views": lambda x: ((x + 1).view(6, 4, 8, 8).permute(2, 0, 3, 1) * 2).contiguous(),
    "inner reduction": lambda x: (x * x).sum(1).sqrt(),
    "outer reduction": lambda x: (x.abs() + 1).mean(0) * 2,
    "softmax": decomposed_softmax,
    "in place": lambda x: x.clone().add_(1).mul_(x).relu_(),
    "dead work": lambda x: (x @ x.T, x.sort(), x + 1)[2],
}


@pytest.mark.parametrize("function", ONE_KERNEL.values(), ids=ONE_KERNEL)
def test_it_becomes_one_generated_kernel_with_no_temporaries(function, x, dump_of):
    dump = dump_of(function, x)
    assert [len(launch) for launch in dump["after"]] == [1]
    assert dump["arena"]["bytes"] == 0
    graph, _ = captured(function, x)
    with counting() as moved:
        graph.replay()
    assert (moved["launches"], moved["compiled_launches"]) == (1, 1)


def opcodes(dump):
    return [[op["opcode"] for op in launch] for launch in dump["after"]]


def test_a_repeated_product_is_worked_out_once(x, dump_of):
    assert opcodes(dump_of(lambda: (x @ x.T) * (x @ x.T))) == [["matmul", "kernel"]]


def test_a_product_is_repeated_once_its_input_has_changed(x, dump_of):
    def twice():
        y = x.clone()
        first = y @ y.T
        y[0] += 1
        return first - y @ y.T

    assert sum(launch.count("matmul") for launch in opcodes(dump_of(twice))) == 2


@pytest.mark.parametrize("rows", [1, 5, 100])
@pytest.mark.parametrize("transposed", [False, True])
def test_pointwise_work_becomes_a_products_epilogue(rows, transposed, dump_of):
    x, residual = torch.randn(rows, 600, device="npu"), torch.randn(rows, 1100, device="npu")
    weight = torch.randn(1100, 600, device="npu")
    weight = weight.T if transposed else weight.T.contiguous()
    dump = dump_of(lambda: functional.dropout(functional.gelu(x @ weight), 0.2) + residual)
    assert opcodes(dump) == [["matmul", "kernel"]]


EPILOGUES = {
    "batch": lambda x, w, gate: (x @ w + gate).relu() * 2,
    "rows split into samples": lambda x, w, gate: (x @ w[0]) * gate + 1,
    "merged axes": lambda x, w, gate: (x @ w).flatten().tanh(),
}


@pytest.mark.parametrize("function", EPILOGUES.values(), ids=EPILOGUES)
def test_a_batch_of_narrow_products_takes_an_epilogue(function, dump_of):
    tensors = [torch.randn(shape, device="npu") for shape in [(3, 50, 9), (3, 9, 24), (3, 1, 24)]]
    assert opcodes(dump_of(function, *tensors)) == [["matmul", "kernel"]]


def test_an_optimisers_small_ops_share_two_launches(tmp_path):
    parameters = [torch.ones(size, device="npu", requires_grad=True) for size in range(2, 42)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.AdamW(parameters, capturable=True)
    optimizer.step()
    graph, _ = captured(optimizer.step)
    with counting() as moved:
        graph.replay()
    assert moved["launches"] == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("divisor", "stays"), [(128.0, False), (-0.25, False), (101, True), (0, True), (-0.0, True)]
)
def test_division_becomes_multiplication_only_where_that_is_exact(divisor, stays, dtype, dump_of):
    x = torch.cat([torch.randn(100), torch.tensor(SPECIALS)]).to("npu", dtype)
    (source,) = dump_of(lambda: x / divisor)["sources"]
    assert ("a / b" in source) == stays


def test_only_exact_identities_go(dump_of):
    x = torch.tensor(SPECIALS, device="npu")
    (source,) = dump_of(lambda: -(-((x * 1 - 0) / 1)).double().float() + 0)["sources"]
    assert re.findall(r"a [-+*/] b", source) == ["a + b"]


def test_temporaries_share_the_arena_by_lifetime(x, dump_of):
    def chain():
        y = x
        for _ in range(20):
            y = y.cumsum(1)
        return y

    arena = dump_of(chain)["arena"]
    assert len(arena["temporaries"]) == 19
    assert arena["bytes"] == 2 * x.nbytes


def test_whatever_the_user_can_still_see_is_written(x):
    def steps():
        first = x + 1
        second = first * 2
        return first[3], second, second.sum()

    assert_replay_is_eager(steps)


def test_writes_through_overlapping_views_keep_their_order(x):
    def shift():
        y = x * 2
        before = y.flip(0) + y
        y[1:] = y[:-1] + 1
        y.T[::2].mul_(y.T[1::2])
        return before, y - y.mean(0)

    assert_replay_is_eager(shift)


def test_a_dead_op_that_can_fail_still_does():
    zero = torch.zeros(1, dtype=torch.int64, device="npu")
    graph, _ = captured(lambda: (zero // zero, None)[1])
    graph.replay()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.npu.synchronize()


def test_empty_and_zero_dimensional_tensors(x):
    assert_replay_is_eager(lambda: ((x[:0] + 1).sum(0), x[:0] @ x.T, x[:, :0] @ x[:0], x[0, 0] * 2))


def test_the_picture_shows_ops_arena_and_source(x, tmp_path):
    graph, _ = captured(lambda: (x + 1).cumsum(0) * 2)
    graph.debug_dump(tmp_path / "graph.dot")
    picture = (tmp_path / "graph.dot").read_text()
    assert all(text in picture for text in ("aten::cumsum", "arena + 0", "omp simd", "op1 -> op2"))
    assert shutil.which("dot"), "Graphviz is missing; `make test-python` installs it"
    subprocess.run(["dot", "-Tsvg", "-O", tmp_path / "graph.dot"], check=True)
    with pytest.raises(RuntimeError, match="cannot write"):
        graph.debug_dump(tmp_path / "absent" / "graph.json")
