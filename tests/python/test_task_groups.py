"""Changing captured ops, and external events."""

import json
import threading

import pytest
import torch

from support import assert_same_bits
from torch_cairn import _C


def capture_with_group(before, inside, after):
    graph, event = torch.npu.NPUGraph(), torch.npu.ExternalEvent()
    with torch.npu.graph(graph):
        stream = torch.npu.current_stream()
        first = before()
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        inside(first)
        handle = torch.npu.graph_task_group_end(stream)
        result = after()
    updating = torch.npu.Stream()

    def update(function):
        with torch.npu.stream(updating):
            torch.npu.graph_task_update_begin(updating, handle)
            function(first)
            torch.npu.graph_task_update_end(updating)
            event.record(updating)

    return graph, update, result


@pytest.mark.parametrize("order", ["before", "after", "thread"])
def test_an_update_may_change_shapes_and_the_number_of_ops(order, mode):
    x, out = torch.randn(4, 16), torch.empty(4, device="npu")
    own = x.npu()
    torch.npu.set_task_queue_enable(1)
    graph, update, result = capture_with_group(
        lambda: own * 2, lambda y: torch.sum(y[:, :1], 1, out=out), lambda: out + 1
    )
    torch.npu.set_task_queue_enable(mode)
    for length in (3, 16, 5):

        def change(length=length):
            update(lambda y: out.copy_(y[:, :length].cumsum(1).amax(1)))

        thread = threading.Thread(target=change)
        if order == "before":
            change()
        if order == "thread":
            thread.start()
        graph.replay()
        later = result * 3
        if order == "after":
            assert not torch.npu.current_stream().query()
            change()
        expected = ((x * 2)[:, :length].cumsum(1).amax(1) + 1) * 3
        torch.testing.assert_close(later.cpu(), expected)
        if order == "thread":
            thread.join()


def test_random_numbers_follow_the_call_of_the_replay():
    out = torch.empty(8, device="npu")

    def draw():
        return torch.rand(8, device="npu")

    graph, update, result = capture_with_group(draw, out.copy_, lambda: out + draw())
    torch.manual_seed(1)
    expected, expected_next = draw() * 2 + draw(), draw()
    torch.manual_seed(1)
    graph.replay()
    drawn_next = draw()
    update(lambda first: torch.mul(first, 2, out=out))
    assert_same_bits(result, expected)
    assert_same_bits(drawn_next, expected_next)


def test_host_calls_and_a_ram_budget(placement):
    x, out = torch.randn(1 << 20), torch.empty(1 << 20, device="npu")
    own = x.npu()
    placement.configure("24M")
    graph, update, result = capture_with_group(lambda: own + 1, out.copy_, lambda: out * 2)
    graph.replay()
    update(lambda y: out[:64].copy_(torch.fft.fft(y[:64]).real))
    torch.testing.assert_close(result[:64].cpu(), torch.fft.fft(x[:64] + 1).real * 2)


def test_graphs_hand_over_to_each_other_in_either_order():
    x, y = torch.zeros(2, device="npu"), torch.zeros(2, device="npu")
    ping, pong = torch.npu.ExternalEvent(), torch.npu.ExternalEvent()
    first, second = torch.npu.NPUGraph(), torch.npu.NPUGraph()
    with torch.npu.graph(first):
        x += 1
        torch.npu.current_stream().record_event(ping)
        torch.npu.current_stream().wait_event(pong)
        pong.reset()
        x += y
    with torch.npu.graph(second):
        ping.wait()
        ping.reset()
        torch.mul(x, 10, out=y)
        pong.record()
    replays = [(first, torch.npu.current_stream()), (second, torch.npu.Stream())]
    for graph, stream in [*replays, *reversed(replays)]:
        with torch.npu.stream(stream):
            graph.replay()
    assert x.tolist() == [132, 132]


def test_a_replay_with_no_update_raises_and_can_still_be_finished(tmp_path):
    x, out = torch.ones(2, device="npu"), torch.empty(2, device="npu")
    graph, update, result = capture_with_group(lambda: x + 1, out.copy_, lambda: out * 2)
    graph.replay()
    with pytest.raises(RuntimeError, match="waits for an ExternalEvent"):
        result.cpu()
    update(lambda y: torch.neg(y, out=out))
    assert result.tolist() == [-4, -4]
    graph.debug_dump(tmp_path / "graph.json")
    parts = json.loads((tmp_path / "graph.json").read_text())
    assert ["neg" in part["before"][0]["name"] for part in parts] == [False, True, False]


def test_a_timed_event_is_held_with_its_stream():
    gate, side = torch.npu.ExternalEvent(), torch.npu.Stream()
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    gate.wait()
    torch.npu._sleep(2_000_000)
    end.record()
    assert not end.query()
    gate.record(side)
    assert start.elapsed_time(end) >= 2


def test_what_a_held_replay_writes_counts_as_changed_from_its_call():
    """Packed copies of weights are kept for as long as the weights' stamps stay."""
    x, out = torch.ones(2, device="npu"), torch.empty(2, device="npu")
    graph, update, _ = capture_with_group(lambda: x + 1, out.copy_, x.neg_)
    before = [_C.stamp(own.untyped_storage()) for own in (x, out)]
    graph.replay()
    after = [_C.stamp(own.untyped_storage()) for own in (x, out)]
    update(out.copy_)
    assert before[0] != after[0]
    assert before[1] != after[1]


def test_wrong_arguments():
    stream = torch.npu.current_stream()
    with pytest.raises(TypeError, match="handle"):
        torch.npu.graph_task_update_begin(stream, None)
    with pytest.raises(TypeError, match="npu stream"):
        torch.npu.ExternalEvent().wait(0)
    with pytest.raises(RuntimeError, match="auto_dispatch_capture=True"):
        torch.npu.NPUGraph().update([{}])
