"""A Triton launch is an op: in queues, graphs, counts and traces, and under a budget."""

import json

import pytest
import torch

from support import assert_same_bits, captured, counting, no_host_calls, output_of_file
from torch_cairn.npu.placement import Tier
from torch_npu import profiler
from triton_support import tl, triton


@triton.jit(do_not_specialize=["n"])
def scale_and_add(x, total, n, scale):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(total + i, tl.load(total + i, i < n) * scale + tl.load(x + i, i < n), i < n)


def accumulate(x, total, scale=2.0):
    scale_and_add[(triton.cdiv(x.numel(), 1024),)](x, total, x.numel(), scale)
    return total


def steps(x, accumulate=accumulate):
    """Its temporaries are freed while their launches are still queued."""
    total = x.neg()
    for _ in range(10):
        total = accumulate(total + 1, accumulate(x * 3, total.clone())) % 1000
    return total


def on_the_cpu(x):
    return steps(x, lambda x, total: total * 2 + x)


def whole_numbers(n):
    return torch.randint(100, (n,)).float()


@pytest.mark.parametrize("n", [5, 300_000])
def test_launches_keep_their_place_among_ops(mode, n):
    x = whole_numbers(n)
    with no_host_calls():
        assert_same_bits(steps(x.npu()), on_the_cpu(x))


def test_a_launch_goes_to_the_current_stream():
    x, side = whole_numbers(300_000), torch.npu.Stream()
    placed = x.npu()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        result = steps(placed)
    torch.npu.current_stream().wait_stream(side)
    assert_same_bits(result, on_the_cpu(x))


def test_a_graph_replays_launches_on_new_data():
    x, calls = torch.zeros(5000, device="npu"), torch.zeros(1, device="npu")

    def work():
        accumulate(torch.ones_like(calls), calls, 1.0)
        return steps(x)

    graph, result = captured(work)
    for count in (1, 2, 3):
        x.copy_(fresh := whole_numbers(5000))
        graph.replay()
        assert_same_bits(result, on_the_cpu(fresh))
        assert calls.item() == count


def test_launches_are_counted_and_traced(tmp_path):
    x, total = torch.ones(2, 8, device="npu")
    accumulate(x, total)
    with counting() as moved, profiler.profile() as recorded:
        for _ in range(3):
            accumulate(x, total)
    assert (moved["launches"], moved["compiled_launches"], moved["host_calls"]) == (3, 3, 0)
    recorded.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["name"] for e in events if e.get("cat") == "queue"] == ["scale_and_add"] * 3


def test_a_launch_on_invalid_data_invalidates_what_it_writes():
    total = torch.ones(1, device="npu")
    failed = total[torch.tensor([7], device="npu")]
    with pytest.raises(IndexError):
        torch.npu.synchronize()
    with pytest.raises((IndexError, RuntimeError), match="index 7 is out of bounds"):
        accumulate(failed, total).cpu()


def test_launches_run_under_a_budget_if_their_operands_fit(placement):
    placement.configure(ram="16M")
    originals = [whole_numbers(500_000) for _ in range(12)]
    inputs, total = [x.npu() for x in originals], torch.zeros(500_000, device="npu")
    placement.demote(total, Tier.DISK)
    for x in inputs:
        accumulate(x, total, 1.0)
    assert_same_bits(total, sum(originals))
    large = torch.ones(6 << 20, device="npu")
    with pytest.raises(RuntimeError, match=r"scale_and_add.*budget"):
        accumulate(large, torch.ones_like(large)).cpu()
    assert large.sum().item() == 6 << 20


THREADED = """
import hashlib, torch, torch_cairn, triton, triton.language as tl

@triton.jit
def work(x, weight, out, totals):
    i = tl.arange(0, 64)
    square = i[:, None] * 64 + i[None, :]
    at = tl.program_id(0) * 4096 + square
    product = tl.dot(tl.softmax(tl.load(x + at), 1, keep_dims=True), tl.load(weight + square))
    tl.store(out + at, tl.cumsum(product, 0) + tl.randn(7, at))
    if totals is not None:
        tl.atomic_add(totals + i, tl.sum(product, 0))

torch.manual_seed(0)
x, totals = torch.randn(300, 64, 64, device="npu"), torch.zeros(64, device="npu")
for own in (None, totals):
    out = torch.empty_like(x)
    work[(300,)](x, x[0], out, own)
    print(hashlib.sha256(torch.cat([out.flatten(), totals]).cpu().numpy()).hexdigest())
"""


def test_results_do_not_depend_on_the_thread_count(tmp_path):
    one, several = (output_of_file(tmp_path, THREADED, CAIRN_NUM_THREADS=n) for n in ("1", "5"))
    assert one == several
    assert len(set(one.split())) == 2
