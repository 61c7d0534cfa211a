"""Capture and replay, as `torch.npu` and `torch.accelerator` offer them."""

import gc
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

from support import assert_replay_is_eager, assert_same_bits, captured, counting, output_of

MIB = 1 << 20


def npu(*values):
    return torch.tensor(values, device="npu")


def test_a_replay_reads_its_inputs_afresh(mode):
    x = npu(1.0, 2.0)
    torch.npu.set_task_queue_enable(mode % 2)
    graph, y = captured(lambda: (x * 2).sum())
    torch.npu.set_task_queue_enable(mode)
    for value in (3.0, 4.0):
        x.fill_(value)
        graph.replay()
        assert y.item() == 4 * value


def test_capture_works_under_launch_blocking():
    source = """
        import torch, torch_cairn
        x, graph = torch.zeros(2, device="npu"), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            x += 1
        graph.replay(), graph.replay()
        print(x.tolist())
    """
    assert output_of(source, ASCEND_LAUNCH_BLOCKING="1", TASK_QUEUE_ENABLE="2") == "[2.0, 2.0]\n"


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this PyTorch has none")
def test_the_accelerator_graph_captures_too():
    x, stream, graph = npu(1.0), torch.Stream(), torch.accelerator.Graph()
    with stream, graph:
        assert stream.is_capturing()
        x += 1
    graph.instantiate()
    graph.replay()
    assert not stream.is_capturing()
    assert x.item() == 2
    assert captured(lambda: None, pool=graph.pool())[0].pool() == graph.pool()


def test_a_graph_can_be_reset_and_capture_again():
    x = npu(1.0)
    graph, _ = captured(lambda: x.add_(1))
    with pytest.raises(RuntimeError, match="already owns a captured graph"), torch.npu.graph(graph):
        pass
    graph.replay()
    graph.reset()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()
    with torch.npu.graph(graph):
        x.mul_(10)
    graph.replay()
    assert x.item() == 20


def test_bad_starts_are_refused():
    graph = torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="must be captured on a non-default stream"):
        graph.capture_begin()
    with pytest.raises(RuntimeError, match="Unknown capture error mode"):
        captured(lambda: None, capture_error_mode="lax")
    with pytest.raises(RuntimeError, match="no graph pool"):
        captured(lambda: None, pool=(0, 1 << 60))
    assert torch.npu.current_stream() == torch.npu.default_stream()


REFUSALS = {
    "item": (lambda x: x[0].item(), r"item\(\) during NPU graph capture"),
    "truth": (lambda x: bool(x[0]), r"item\(\) during NPU graph capture"),
    "nonzero": (lambda x: x.nonzero(), "nonzero.*depends on the data"),
    "mask": (lambda x: x[x > 0], "depends on the data"),
    "unique": (lambda x: x.unique(), "depends on the data"),
    "equal": (lambda x: torch.equal(x, x), "depends on the data"),
    "to the host": (lambda x: x.cpu(), "ordinary host memory"),
    "from the host": (lambda x: x.copy_(torch.zeros(2)), "ordinary host memory"),
    "blocking and pinned": (lambda x: x.copy_(torch.zeros(2).pin_memory()), "blocks"),
    "synchronize": (lambda x: torch.npu.synchronize(), "synchronize the device"),
    "wait": (lambda x: torch.npu.current_stream().synchronize(), "wait for a stream"),
    "switch": (lambda x: torch.npu.set_task_queue_enable(0), "TASK_QUEUE_ENABLE"),
    "nest": (lambda x: captured(lambda: None), "already part of another capture"),
}


@pytest.mark.parametrize(("deed", "reason"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_gives_its_reason_and_leaves_the_capture_valid(deed, reason):
    x, graph = npu(1.0, 2.0), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x += 1
        with pytest.raises(RuntimeError, match=reason):
            deed(x)
        assert torch.npu.is_current_stream_capturing()
        x *= 2
    graph.replay()
    assert x.tolist() == [4, 6]


def test_replaying_inside_a_capture_is_refused():
    inner, _ = captured(lambda: torch.ones(1, device="npu"))
    with pytest.raises(RuntimeError, match="Cannot replay a graph during NPU graph capture"):
        captured(inner.replay)


def test_all_is_well_after_a_capture_fails_halfway():
    expected = torch.rand(4, device="npu")
    torch.manual_seed(0)
    graph, before, side = torch.npu.NPUGraph(), torch.npu.Stream(), torch.npu.Stream()

    def fail():
        with torch.npu.graph(graph):
            torch.rand(4, device="npu")
            side.wait_stream(torch.npu.current_stream())
            raise KeyError

    with torch.npu.stream(before):
        with pytest.raises(KeyError):
            fail()
        assert torch.npu.current_stream() == before
    with torch.npu.stream(side):
        assert not torch.npu.is_current_stream_capturing()
    assert_same_bits(torch.rand(4, device="npu"), expected)
    with torch.npu.graph(graph):
        drawn = torch.rand(4, device="npu")
    torch.manual_seed(0)
    graph.replay()
    assert_same_bits(drawn, expected)


@pytest.mark.parametrize("joined", [True, False])
def test_a_side_stream_must_be_joined_back(joined):
    x, side = npu(1.0), torch.npu.Stream()

    def fork():
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = x + 1
        if not joined:
            return x * 2
        torch.npu.current_stream().wait_stream(side)
        return y * 2

    if joined:
        assert_replay_is_eager(fork)
        return
    with pytest.raises(RuntimeError, match="not joined back"):
        captured(fork)
    assert torch.npu.current_stream() == torch.npu.default_stream()
    with torch.npu.stream(side):
        assert not torch.npu.is_current_stream_capturing()


def test_another_thread_runs_eagerly_meanwhile():
    x, seen = npu(1.0), []

    def look():
        thread = threading.Thread(target=lambda: seen.append((x + 1).item()))
        x.add_(5)
        thread.start()
        thread.join()

    captured(look, capture_error_mode="thread_local")
    assert seen == [2]


def reserved():
    gc.collect()
    torch.npu.empty_cache()
    return torch.npu.memory_reserved()


def needs_an_arena(x):
    return x.add_(x.expand(4 * MIB).cumsum(0)[-1])


@pytest.mark.parametrize("ending", ["reset", "deleted", "abandoned", "failed"])
def test_a_graph_gives_its_pool_back(ending):
    x, graph = npu(1.0), torch.npu.NPUGraph()
    before = reserved()
    with torch.npu.stream(torch.npu.Stream()):
        graph.capture_begin()
        needs_an_arena(x)
        assert torch.npu.memory_reserved() >= before + 16 * MIB
        if ending in ("reset", "deleted"):
            graph.capture_end()
            graph.replay()
            assert reserved() >= before + 16 * MIB
        if ending in ("reset", "failed"):
            graph.reset()
        else:
            del graph
        assert not torch.npu.is_current_stream_capturing()
    assert reserved() == before


def test_a_shared_pool_lasts_until_its_last_graph_is_reset():
    x = npu(0.0)
    before = reserved()
    first, _ = captured(needs_an_arena, x)
    alone = reserved() - before
    second, _ = captured(needs_an_arena, x, pool=first.pool())
    third, _ = captured(needs_an_arena, x, pool=torch.npu.graph_pool_handle())
    assert second.pool() == first.pool() != third.pool()
    assert reserved() - before == 2 * alone
    first.reset()
    third.reset()
    assert reserved() - before == alone
    x.fill_(1)
    second.replay()
    assert x.item() == 4 * MIB + 1
    second.reset()
    assert reserved() == before


def test_graphs_that_share_a_pool_replay_in_any_order():
    x, pool = npu(1.0, 2.0), torch.npu.graph_pool_handle()
    small, a = captured(lambda: x.cumsum(0).cumsum(0), pool=pool)
    large, b = captured(lambda: x.repeat(MIB).cumsum(0)[:2] * 2, pool=pool)
    for graph in (large, small, large, small):
        graph.replay()
    assert (a.tolist(), b.tolist()) == ([1, 4], [2, 6])


def test_an_output_outlives_its_graph():
    x = npu(1.0)
    graph, y = captured(lambda: x + 1)
    graph.replay()
    del graph
    reserved()
    assert y.item() == 2


def test_pinned_copies_are_captured():
    source, target = torch.zeros(3).pin_memory(), torch.zeros(3).pin_memory()
    graph, fresh = captured(
        lambda: (
            target.copy_(source.to("npu", non_blocking=True) + 1, non_blocking=True),
            (source.to("npu", non_blocking=True) * 2).to("cpu", non_blocking=True),
        )[1]
    )
    source.fill_(4)
    graph.replay()
    torch.npu.synchronize()
    assert (target.tolist(), fresh.tolist()) == ([5] * 3, [8] * 3)


def test_a_pinned_source_is_not_recycled_while_the_graph_lives():
    graph, y = captured(lambda: torch.full((64,), 7.0).pin_memory().to("npu", non_blocking=True))
    others = [torch.zeros(64).pin_memory() for _ in range(8)]
    graph.replay()
    assert y.tolist() == [7] * 64
    assert not any(other.any() for other in others)


def test_record_stream_protects_a_view_with_an_offset():
    """A replayed custom op holds the side stream up, so it cannot have read the view yet."""
    source = """
        import threading, torch, torch_cairn
        opened = threading.Event()

        @torch.library.custom_op("tests::gate", mutates_args=["x"], device_types="cpu")
        def gate(x: torch.Tensor) -> None:
            opened.wait(60)

        side, graph, token = torch.npu.Stream(), torch.npu.NPUGraph(), torch.ones(1, device="npu")
        with torch.npu.graph(graph):
            gate(token)
        whole = torch.ones(1000, device="npu")
        part, address = whole[500:], whole.data_ptr()
        torch.npu.synchronize()
        with torch.npu.stream(side):
            graph.replay()
            total = part.sum()
        part.record_stream(side)
        del whole, part
        other = torch.zeros(1000, device="npu")
        torch.npu.current_stream().synchronize()
        print(side.query(), other.data_ptr() == address)
        opened.set()
        side.synchronize()
        print(total.item())
    """
    assert output_of(source, PER_STREAM_QUEUE="1") == "False False\n500.0\n"


def test_temporaries_that_die_before_their_ops_run_stay_valid():
    busy, x = torch.ones(400, 400, device="npu"), npu(0.0)
    weight = torch.full((1,), 3.0, device="npu")
    graph, y = captured(lambda w: x * w, weight)
    del weight
    for _ in range(10):
        busy @ busy
    results = []
    for value in range(5):
        x.copy_(torch.full((1,), value, device="npu") + 1)
        graph.replay()
        results.append(y + torch.full((1,), 0.5, device="npu"))
    del graph, y
    assert torch.cat(results).tolist() == [3.5, 6.5, 9.5, 12.5, 15.5]


def test_inference_mode():
    model, x = nn.Linear(8, 8).npu(), torch.randn(2, 8, device="npu")
    with torch.inference_mode():
        graph, y = captured(lambda: model(x).i0())
    graph.replay()
    assert_same_bits(y, model(x).i0())


def test_a_failed_op_in_a_replay_is_reported_and_the_next_replay_mends_it():
    table, index = npu(1.0, 2.0), npu(5)
    graph, y = captured(lambda: table[index] * 2)
    graph.replay()
    with pytest.raises(IndexError, match="aten::index: index 5 is out of bounds"):
        torch.npu.synchronize()
    with pytest.raises(RuntimeError, match="invalid"):
        y.item()
    index.fill_(1)
    graph.replay()
    assert y.item() == 4


def _convolution(x):
    x = x.double()
    weight = x[:, :, :3, :3].detach().requires_grad_()
    y = functional.conv2d(x.contiguous(memory_format=torch.channels_last), weight)
    return y.sum((2, 3)), torch.autograd.grad(y.square().sum(), weight), y


def _running_statistics(x):
    mean, variance = x[0, :, 0, 0] * 0, x[0, :, 0, 0] * 0 + 1
    torch.batch_norm_update_stats(x, mean, variance, 0.1)
    return mean + variance


HOST_CALLS = {
    "convolution": _convolution,
    "channels last": lambda x: functional.avg_pool2d(
        x.to(torch.float64, memory_format=torch.channels_last), 2
    ).sum(1),
    "running statistics": _running_statistics,
    "embedding bag": lambda x: functional.embedding_bag((x[0, 0] > 0).long(), x[0, 1]),
    "pooling": lambda x: functional.max_pool2d(x.double(), 2, return_indices=True),
    "pooling with no indices": lambda x: functional.max_pool2d(x.double(), 2),
    "in place": lambda x: (x * 2).i0_()[1:].erfc_(),
    "resized out": lambda x: torch.logcumsumexp(x, 1, out=x.new_empty(0)),
    "singular on zeros": lambda x: torch.linalg.inv(x[0] + 5 * torch.eye(8, device="npu")),
    "complex": lambda x: torch.view_as_real(torch.fft.fft(x).conj().clone() * 2),
    "number": lambda x: torch.special.zeta(x.abs() + 2, 0.3) + torch.tensor(2.0, device="npu"),
    "masked write": lambda x: x.clone().index_put_((x > 0,), x.sum(), accumulate=True),
    "known size": lambda x: x.repeat_interleave((x[:, 0, 0, 0] * 0 + 2).long(), 0, output_size=4),
    "random": lambda x: torch.poisson(x.abs() * 9) + torch.rand_like(x),
}


@pytest.mark.parametrize("function", HOST_CALLS.values(), ids=HOST_CALLS)
def test_host_calls_are_captured(function):
    x = torch.randn(2, 4, 8, 8, device="npu")
    graph = assert_replay_is_eager(function, x)
    with counting() as moved:
        graph.replay()
    assert moved["host_calls"] > 0


def test_a_custom_op_runs_only_at_replay():
    calls = []

    @torch.library.custom_op("cairn_tests::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.device.type)
        return x + 1

    x = npu(1.0)
    library = torch.library.Library("cairn_tests", "FRAGMENT")
    library.define("on_cpu(Tensor x) -> Tensor")
    library.impl("on_cpu", noted, "CPU")
    with pytest.raises(RuntimeError, match="needs a fake or meta kernel"):
        captured(torch.ops.cairn_tests.on_cpu, x)
    library.impl("on_cpu", torch.empty_like, "Meta")
    graph, y = captured(torch.ops.cairn_tests.on_cpu, x)
    assert calls == []
    graph.replay()
    assert (y.item(), calls) == (2, ["cpu"])


def test_a_host_calls_failure_comes_from_the_replay():
    matrix = torch.eye(2, device="npu")
    graph, _ = captured(torch.linalg.inv, matrix)
    matrix.zero_()
    graph.replay()
    with pytest.raises(RuntimeError, match="singular"):
        torch.npu.synchronize()


def test_saving_does_not_hold_up_a_replayed_python_op():
    source = """
        import io, torch, torch_cairn

        @torch.library.custom_op("tests::more", mutates_args=(), device_types="cpu")
        def more(x: torch.Tensor) -> torch.Tensor:
            return x + 1

        more.register_fake(torch.empty_like)
        x, graph = torch.ones(300, 300).npu(), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            y = more(x @ x)
        for _ in range(20):
            graph.replay()
            torch.save(y, io.BytesIO())
        print(y[0, 0].item())
    """
    assert output_of(source) == "301.0\n"


def test_a_complex_pinned_copy_is_captured():
    source = torch.zeros(2, dtype=torch.complex64).pin_memory()
    graph, y = captured(lambda: source.to("npu", non_blocking=True))
    source.fill_(1j)
    graph.replay()
    assert y.tolist() == [1j, 1j]


def test_errors_name_pytorchs_classes(tmp_path):
    graph = torch.npu.NPUGraph()
    calls = {
        "replay": graph.replay,
        r"pool\(\)": graph.pool,
        "debug_dump": lambda: graph.debug_dump(str(tmp_path / "graph.json")),
    }
    for name, call in calls.items():
        with pytest.raises(RuntimeError, match=f"^Called NPUGraph::{name} without a preceding"):
            call()
    generator = torch.Generator("npu").manual_seed(1)
    with torch.npu.graph(graph), pytest.raises(RuntimeError, match=r"^NPUGeneratorImpl::set_cur"):
        generator.manual_seed(2)
    with pytest.raises(RuntimeError, match=r"^This NPUGraph instance"), torch.npu.graph(graph):
        pass
