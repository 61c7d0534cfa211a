"""A store that goes away and comes back with its bytes costs no tensor."""

import contextlib
import signal
import threading
import time

import pytest
import torch
from torch import nn

from support import assert_same_bits, captured, output_of, run_python

PAUSED = "NETWORK_PEER: .* The queued work is paused"


class Peer:
    def __init__(self, server):
        self.server, self.url = server, f"{server.url}?timeout=0.2"

    @contextlib.contextmanager
    def stalled(self):
        self.server.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.server.process.send_signal(signal.SIGCONT)


@pytest.fixture
def peer(start_server, placement):
    own = Peer(start_server())
    placement.configure(peer=own.url)
    return own


def away(placement, count=1_500_000):
    original = torch.randn(count)
    tensor = original.npu()
    placement.demote(tensor, "NETWORK_PEER")
    return tensor, original


def training_step(way):
    torch.manual_seed(0)
    layers = (m for _ in range(4) for m in (nn.Linear(768, 768), nn.Dropout(0.1)))
    model, x = nn.Sequential(*layers).npu(), torch.randn(4, 768, device="npu")
    optimiser = torch.optim.AdamW(model.parameters(), capturable=True)
    forward = torch.compile(model) if way == "compiled" else model

    def step():
        optimiser.zero_grad()
        forward(x).square().mean().backward()
        optimiser.step()

    step()
    state = [t for weight, own in optimiser.state.items() for t in (weight, *own.values())]
    return (captured(step)[0].replay if way == "replayed" else step), state


@pytest.mark.parametrize(
    ("way", "queue_mode"), [("eager", 1), ("replayed", 0), ("replayed", 1), ("compiled", 1)]
)
def test_training_resumes_with_the_bits_of_an_undisturbed_run(
    peer, placement, way, queue_mode, request
):
    if way == "compiled":
        request.getfixturevalue("fresh_dynamo")
    step, state = training_step(way)
    for _ in range(3):
        step()
    expected = [tensor.detach().cpu() for tensor in state]
    del step, state
    placement.configure("20M", spill_to="NETWORK_PEER")
    step, state = training_step(way)
    step()
    torch.npu.synchronize()
    torch.npu.set_task_queue_enable(queue_mode)
    with peer.stalled():
        with pytest.raises(RuntimeError, match=PAUSED):  # noqa: PT012
            step()
            torch.npu.synchronize()
        with pytest.raises(RuntimeError, match=PAUSED):
            state[0].cpu()
    step()
    assert_same_bits(state, expected)


def test_an_op_in_its_call_changes_nothing_if_it_cannot_start(peer, placement):
    tensor, original = away(placement)
    torch.npu.set_task_queue_enable(0)
    with peer.stalled():
        with pytest.raises(RuntimeError, match="timed out") as caught:
            tensor += 1
        assert (torch.ones(3, device="npu") + 1).tolist() == [2, 2, 2]
    assert "paused" not in str(caught.value)
    assert torch.equal(tensor.cpu(), original)


def test_an_op_in_its_call_pauses_once_it_has_written(peer, placement):
    placement.configure("16M", spill_to="NETWORK_PEER")
    tensor, original = away(placement, 8_000_000)
    tensor[:2_000_000].sum().item()  # so that its first pieces can run
    torch.npu.set_task_queue_enable(0)
    with peer.stalled(), pytest.raises(RuntimeError, match=PAUSED):
        tensor += 1
    assert torch.equal(tensor.cpu(), original + 1)


def test_a_copy_from_the_cpu_into_part_of_a_tensor_is_not_left_half_done(peer, placement):
    tensor, original = away(placement, 3_000_000)
    original[5:-5] = 7
    with peer.stalled():
        tensor[5:-5].copy_(original[5:-5])
        with pytest.raises(RuntimeError, match=PAUSED):
            torch.npu.synchronize()
    assert torch.equal(tensor.cpu(), original)


def test_nothing_hangs_while_work_is_paused(peer, placement):
    tensor, original = away(placement)
    graph, _ = captured(tensor.add_, 1)
    counter = torch.zeros(1, device="npu")

    def poll():
        while not torch.npu.current_stream().query():
            time.sleep(0.01)

    def fill_the_ring():
        for _ in range(5000):
            counter.add_(1)

    with peer.stalled():
        graph.replay()
        event = torch.npu.current_stream().record_event()
        waits = [poll, event.synchronize, graph.reset, torch.npu.empty_cache, counter.item]
        for wait in [*waits, lambda: placement.pin(counter), fill_the_ring]:
            with pytest.raises(RuntimeError, match=PAUSED):
                wait()
        del graph, waits
        for size in range(1, 5):  # enough for the allocator to give idle segments back
            torch.empty(size << 30, dtype=torch.uint8, device="npu")
    assert torch.equal(tensor.cpu(), original + 1)
    assert counter.item() == 4095


def test_a_wait_outlasts_an_outage_that_ends_within_the_time_out(start_server, placement):
    peer = Peer(start_server())
    placement.configure(peer=f"{peer.server.url}?timeout=60")
    tensor, original = away(placement)
    peer.server.process.send_signal(signal.SIGSTOP)
    threading.Timer(0.3, peer.server.process.send_signal, [signal.SIGCONT]).start()
    assert torch.equal(tensor.mul_(2).cpu(), original * 2)


def test_paused_work_can_be_given_up(peer, placement):
    tensor, _ = away(placement)
    peer.server.stop()
    lost, kept = tensor + 1, torch.ones(3, device="npu") + 1
    with pytest.raises(RuntimeError, match=f"{PAUSED}.*setting peer as none"):
        placement.configure(spill_dir=None)
    placement.configure(peer=None)
    with pytest.raises(RuntimeError, match="Connection refused"):
        torch.npu.synchronize()
    with pytest.raises(RuntimeError, match="invalid"):
        lost.cpu()
    assert kept.tolist() == [2, 2, 2]


def test_bytes_that_are_lost_spoil_only_the_sibling_that_reads_them(peer, placement):
    (lost, _), kept = away(placement, 1000), torch.ones(1000, device="npu")
    graph, _ = captured(lambda: (lost.add_(1), kept.add_(1)))
    peer.server.ask("FLUSHALL")
    graph.replay()
    with pytest.raises(RuntimeError, match="missing"):
        torch.npu.synchronize()
    assert kept.unique().tolist() == [2]


def test_a_queue_that_waits_for_a_paused_one_is_paused_too(peer):
    source = f"""
        import os, signal, pytest, torch, torch_cairn
        x, side = torch.ones(1 << 20, device="npu"), torch.npu.Stream()
        torch.npu.placement.demote(x, "NETWORK_PEER")
        os.kill({peer.server.process.pid}, signal.SIGSTOP)
        x += 1
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            x *= 3
        pytest.raises(RuntimeError, side.synchronize).match("paused")
        os.kill({peer.server.process.pid}, signal.SIGCONT)
        side.synchronize()
        print(x.unique().tolist())
    """
    assert output_of(source, CAIRN_PEER=peer.url, PER_STREAM_QUEUE="1") == "[6.0]\n"


def test_a_program_can_end_with_work_paused(peer):
    source = f"""
        import os, signal, torch, torch_cairn
        x = torch.ones(1 << 20, device="npu")
        torch.npu.placement.demote(x, "NETWORK_PEER")
        os.kill({peer.server.process.pid}, signal.SIGSTOP)
        x += 1
    """
    result = run_python(source, CAIRN_PEER=peer.url)
    assert result.returncode == 0
    assert "The queued work is paused" in result.stderr
