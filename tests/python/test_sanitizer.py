"""The stream sanitizer raises where a card could race, and nowhere else."""

import inspect
import re
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
from torch import distributed as dist

from support import captured, import_triton, output_of, sanitizer
from torch_cairn import optimize


@pytest.fixture(autouse=True)
def sanitized():
    with sanitizer(True):
        yield


@pytest.fixture
def main():
    return torch.npu.current_stream()


@pytest.fixture
def side():
    return torch.npu.Stream()


def settled(*shape, **options):
    tensor = torch.ones(*shape, device="npu", **options)
    torch.npu.synchronize()
    return tensor


def this_line():
    return f'File "{__file__}", line {inspect.currentframe().f_back.f_lineno},'


@contextmanager
def reports(*parts):
    """The block raises a report that has these parts, in this order."""
    with pytest.raises(
        RuntimeError, match="(?s)NPU sanitizer.*" + ".*".join(map(re.escape, parts))
    ):
        yield


def test_a_report_names_both_ops_streams_and_lines(mode, main, side):
    x = settled(4)
    _, earlier = x.mul_(3), this_line()
    with torch.npu.stream(side):
        with pytest.raises(RuntimeError) as raised:
            x.add_(1)
        side.wait_stream(main)
        assert (x + 1).tolist() == [4] * 4
    later, _, first = str(raised.value).partition("Earlier, ")
    assert f"aten::add_ writes it on stream {side.stream_id} of npu:0" in later
    assert f'File "{__file__}", line {raised.tb.tb_lineno},' in later
    assert first.startswith("aten::mul_ wrote it on stream 0 (the default stream)")
    assert earlier in first
    assert "x.mul_(3)" in first


def test_views_race_only_where_they_share_an_element(side):
    views = [
        *(lambda x, i=i: x[i : i + 3] for i in (0, 2, 3)),
        *(lambda x, i=i: x[:, i] for i in (0, 1)),
        *(lambda x, i=i: x.view(-1)[i::2] for i in (0, 1)),
        lambda x: x.view(-1)[1:9:3],
        lambda x: x.view(-1)[2:12:4],
        lambda x: x.diagonal(),
        lambda x: x.t()[1::2, 3:],
    ]
    x, numbers = settled(6, 6), torch.arange(36).view(6, 6)
    for first in views:
        for second in views:
            torch.npu.synchronize()
            first(x).sum()
            with torch.npu.stream(side):
                second(x).sum()
            torch.npu.synchronize()
            first(x).zero_()
            with torch.npu.stream(side):
                if torch.isin(first(numbers).flatten(), second(numbers).flatten()).any():
                    with reports("aten::sum reads", "aten::zero_ wrote"):
                        second(x).sum()
                else:
                    second(x).add_(1)


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (lambda x: x[0, 0].item(), "aten::item"),
        (torch.Tensor.cpu, "aten::copy_"),
        (lambda x: x.to("cpu", non_blocking=True), "aten::copy_"),
        (torch.Tensor.__dlpack__, "DLPack"),
        (torch.linalg.matrix_exp, "aten::linalg_matrix_exp"),
    ],
)
def test_the_host_reads_on_the_current_stream(read, name, side):
    x = settled(2, 2)
    with torch.npu.stream(side):
        x.neg_()
    with reports(name, "aten::neg_"):
        read(x)


def test_a_host_call_orders_the_host_only_if_a_card_would_wait(side):
    x, out = settled(2, 2), settled(2, 2, 2)
    with torch.npu.stream(side):
        y = torch.linalg.matrix_exp(x)
        torch.special.bessel_j0(x, out=out[0])
    torch.special.bessel_j0(x, out=out[1])
    with reports("aten::linalg_matrix_exp wrote"):
        y.sum()
    with torch.npu.stream(side):
        assert torch.equal(x, x)
    y.sum()


def test_pinned_memory_is_followed(side):
    x, host = settled(4), torch.zeros(4).pin_memory()
    with torch.npu.stream(side):
        host.copy_(x, non_blocking=True)
    for non_blocking in (False, True):
        with reports("aten::copy_ reads", "aten::copy_ wrote"):
            host.to("npu", non_blocking=non_blocking)
    side.synchronize()
    assert host.npu().tolist() == [1] * 4


@pytest.mark.parametrize("records", [False, True])
def test_a_missing_record_stream_raises(records, main, side):
    x = torch.ones(1000, device="npu")
    side.wait_stream(main)
    with torch.npu.stream(side):
        y, line = x * 2, this_line()
    if records:
        x.record_stream(side)
    del x
    if not records:
        with reports("missing record_stream", "aten::zero_", "aten::mul read the freed one", line):
            torch.zeros(1000, device="npu")
    torch.zeros(1000, device="npu")
    main.wait_stream(side)
    assert y.sum().item() == 2000


def test_a_backward_pass_orders_its_streams_and_is_named(main, side):
    weight, x = settled(4, requires_grad=True), settled(4)
    with torch.npu.stream(side):
        losses = [(weight * x).sum() for _ in range(2)]
        losses[0].backward()
    main.wait_stream(side)
    assert weight.grad.tolist() == [1] * 4
    x.data.neg_()
    with torch.npu.stream(side), reports("losses[1].backward()", "MulBackward0", "aten::neg_"):
        losses[1].backward()


def test_captures_and_replays_are_checked(main, side):
    def forked(x):
        origin = torch.npu.current_stream()
        side.wait_stream(origin)
        with torch.npu.stream(side):
            y = x * 2
        with reports("aten::neg, under capture,", f"stream {side.stream_id} of"):
            y.neg()
        origin.wait_stream(side)
        return y.neg()

    x = settled(4)
    graph, y = captured(forked, x)
    with torch.npu.stream(side):
        x.fill_(3)
    with reports("aten::mul, in a graph's replay, reads", "graph.replay()", "aten::fill_"):
        graph.replay()
    main.wait_stream(side)
    graph.replay()
    with torch.npu.stream(side), reports("aten::neg, in a graph's replay, wrote"):
        y.cpu()
    assert y.tolist() == [-6] * 4


@pytest.mark.parametrize("records_last", [True, False])
@pytest.mark.parametrize("replays", [True, False])
def test_held_work_follows_what_its_external_event_does(replays, records_last, main, side):
    def step():
        event.wait(torch.npu.current_stream())
        return x * 2

    x, event = settled(4), torch.npu.ExternalEvent()
    if replays:
        graph, y = captured(step)
        graph.replay()
    else:
        y = step()
    done = main.record_event()
    with torch.npu.stream(side):
        if records_last:
            x.fill_(3)
        event.record(side)
        if not records_last:
            with reports(
                "aten::fill_ writes", "aten::mul", "graph.replay()" if replays else "x * 2"
            ):
                x.fill_(3)
        side.wait_event(done)
        assert y.tolist() == [6 if records_last else 2] * 4


def test_held_work_reports_a_race_at_its_release(main, side):
    x, event = settled(4), torch.npu.ExternalEvent()
    event.wait(main)
    _, line = x.sum(), this_line()
    with torch.npu.stream(side):
        x.neg_()
    event.record(torch.npu.Stream())
    with reports("aten::sum reads", line, "aten::neg_", "runs all the same"):
        main.synchronize()


@torch.no_grad()
def test_a_compiled_call_is_checked(main, side):
    model, x = optimize(torch.nn.Linear(4, 4).npu()), settled(2, 4)
    for _ in range(3):
        model(x)
    with torch.npu.stream(side):
        model(x)
        side.wait_stream(main)
        x.neg_()
    with reports("in a graph's replay, reads", "aten::neg_"):
        model(x)


def test_a_triton_kernel_is_checked(main, side):
    triton, tl = import_triton()
    globals()["tl"] = tl

    @triton.jit
    def double(out, x):
        at = tl.arange(0, 4) * 3
        tl.store(out + at, tl.load(x + at) * 2)

    x = settled(4, 3)
    with torch.npu.stream(side):
        double[(1,)](x[:, 0], x[:, 1])
    double[(1,)](x[:, 2], x[:, 1])
    with reports("double reads", "double[(1,)](x[:, 2], x[:, 0])", "double wrote"):
        double[(1,)](x[:, 2], x[:, 0])
    main.wait_stream(side)
    assert x.tolist() == [[2, 1, 2]] * 4


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("hccl", f"file://{tmp_path}/store", timedelta(seconds=60), 1, 0)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_a_collective_runs_on_a_stream_of_its_own(main, side):
    x = settled(4)
    work, line = dist.all_reduce(x, async_op=True), this_line()
    with reports("aten::neg_", "hccl allreduce wrote it on its process group's stream", line):
        x.neg_()
    work.wait()
    with torch.npu.stream(side), reports("aten::sum", "hccl allreduce"):
        x.sum()
    x.neg_()
    with torch.npu.stream(side), reports("hccl broadcast reads", "aten::neg_"):
        dist.broadcast(x, 0)
    future = dist.all_reduce(x, async_op=True).get_future().then(lambda own: own.value()[0].mul_(2))
    future.wait()
    x.add_(1)
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        pass
    with torch.npu.stream(side):
        assert x.tolist() == [-1] * 4


def test_it_is_off_until_it_is_enabled():
    source = """
        import os, pytest, torch, torch_npu
        from torch_npu.npu._sanitizer import enable_npu_sanitizer
        os.environ["TORCH_NPU_SANITIZER"] = "perhaps"
        with pytest.raises(RuntimeError, match="TORCH_NPU_SANITIZER should be 0 or 1"):
            torch.ones(1, device="npu")
        del os.environ["TORCH_NPU_SANITIZER"]

        def race():
            x = torch.ones(4, device="npu")
            with torch.npu.stream(torch.npu.Stream()):
                return x.sum().item()

        print(race())
        enable_npu_sanitizer()
        with pytest.raises(RuntimeError, match='(?s)data race.*File "<string>", line 12, in race'):
            race()
    """
    assert output_of(source) == "4.0\n"
