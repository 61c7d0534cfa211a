"""A capture takes the work of its own streams, and no other thread's."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def capturing(graph, stream=None):
    return torch.npu.graph(graph, stream=stream, capture_error_mode="thread_local")


@pytest.mark.parametrize("way", ["its_own_stream", "a_given_stream", "a_side_stream"])
def test_streams_that_share_the_pool_with_a_capture_run_their_work(way):
    count, x = torch.zeros(2, 1, device="npu")
    given, side, *others = [torch.npu.Stream() for _ in range(70)]

    def work():
        for stream in others:
            with torch.npu.stream(stream):
                assert not torch.npu.is_current_stream_capturing()
                count.add_(1)
            stream.synchronize()

    torch.npu.synchronize()
    with capturing(graph := torch.npu.NPUGraph(), None if way == "its_own_stream" else given):
        if way == "a_side_stream":
            side.wait_stream(given)
        x.add_(1)
        on_another_thread(work)
        if way == "a_side_stream":
            given.wait_stream(side)
    graph.replay()
    assert (count.item(), x.item()) == (len(others), 1)


def test_the_default_stream_joins_a_capture_for_that_thread_alone():
    weight, other = (torch.ones(4, device="npu", requires_grad=True) for _ in range(2))
    weight.grad = torch.zeros_like(weight)
    usual, stream = torch.npu.default_stream(), torch.npu.Stream()

    def work():
        (other * 3).sum().backward()
        return other.grad.tolist()

    with capturing(graph := torch.npu.NPUGraph(), stream):
        usual.wait_stream(stream)
        with torch.npu.stream(usual):
            (weight * 5).sum().backward()
        assert on_another_thread(work) == [3] * 4
        stream.wait_stream(usual)
    assert weight.grad.tolist() == [0] * 4
    graph.replay()
    assert (weight.grad.tolist(), other.grad.tolist()) == ([5] * 4, [3] * 4)


def test_two_threads_capture_at_once():
    x, y = torch.zeros(2, 1, device="npu")
    first, second = torch.npu.NPUGraph(), torch.npu.NPUGraph()

    def capture_second():
        with capturing(second):
            y.add_(2)

    with capturing(first):
        x.add_(1)
        on_another_thread(capture_second)
    first.replay()
    assert (x.item(), y.item()) == (1, 0)
    second.replay()
    assert (x.item(), y.item()) == (1, 2)


def test_a_thread_that_is_given_the_capturing_stream_adds_to_the_capture():
    x, stream = torch.zeros(1, device="npu"), torch.npu.Stream()

    def work():
        with torch.npu.stream(stream):
            x.add_(1)

    with capturing(graph := torch.npu.NPUGraph(), stream):
        on_another_thread(work)
    assert x.item() == 0
    graph.replay()
    assert x.item() == 1
