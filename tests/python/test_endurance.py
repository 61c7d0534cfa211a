"""Signals, one core, and long runs through the adapter."""

import os
import signal

import pytest

from support import output_of, run_python

# A replayed custom op holds the queue up, on the queue's thread, until it is let through.
HELD_UP = """
import os, signal, threading, torch, torch_cairn

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
entered, opened = threading.Event(), threading.Event()

@torch.library.custom_op("test::gate", mutates_args=(), device_types="cpu")
def gate(x: torch.Tensor) -> torch.Tensor:
    entered.set()
    opened.wait()
    return x + 1

gate.register_fake(torch.empty_like)
x = torch.ones(4, device="npu")
graph = torch.npu.NPUGraph()
with torch.npu.graph(graph):
    y = gate(x)
graph.replay()
entered.wait()

def press_soon():
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
"""


def test_ctrl_c_interrupts_each_kind_of_wait_and_loses_nothing():
    waits = """
event = torch.npu.current_stream().record_event()
for wait in (
    torch.npu.synchronize,
    torch.npu.current_stream().synchronize,
    event.synchronize,
    torch.npu.empty_cache,
    y.cpu,
    y[0].item,
    y.i0,
    lambda: torch.npu.placement.demote(y, "DISK"),
):
    try:
        press_soon()
        wait()
    except KeyboardInterrupt:
        print("interrupted")
opened.set()
print(y.tolist())
"""
    assert output_of(HELD_UP + waits) == "interrupted\n" * 8 + "[2.0, 2.0, 2.0, 2.0]\n"


def test_a_signal_handler_may_use_the_device_and_let_the_wait_go_on():
    handled = """
def handle(*_):
    opened.set()
    print((y * 2).sum().item())

signal.signal(signal.SIGINT, handle)
press_soon()
print(y.sum().item())
"""
    assert output_of(HELD_UP + handled) == "16.0\n8.0\n"


@pytest.mark.parametrize("launch", ["x @ x", "graph.replay()"])
def test_ctrl_c_ends_a_program_that_has_hours_of_work_queued(launch):
    result = run_python(f"""
        import os, signal, threading, torch, torch_cairn

        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = torch.zeros(3072, 3072, device="npu")
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            y = x @ x
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        for _ in range(10**6):
            {launch}
    """)
    assert result.returncode == -signal.SIGINT
    assert result.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize("threads", ["", "4"])
def test_one_core_is_enough(threads):
    source = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import torch, torch_cairn

        torch.npu.placement.configure("16M")
        x = torch.ones(1024, 1024, device="npu")
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            y = (x @ x).softmax(1)
        for mode in range(3):
            torch.npu.set_task_queue_enable(mode)
            graph.replay()
            side = torch.npu.Stream()
            side.wait_stream(torch.npu.current_stream())
            with torch.npu.stream(side):
                print((y + x).sum().item())
        print(torch_cairn._C.info()["threads"])
    """
    printed = output_of(source, CAIRN_NUM_THREADS=threads, PER_STREAM_QUEUE="1")
    assert printed.split() == ["1049600.0"] * 3 + [threads or "1"]


def test_long_runs_leave_the_process_flat():
    """A cycle has a capture with a host call, replays, backward passes and an error."""
    source = """
        import gc, os, torch, torch_cairn
        from pathlib import Path

        weight = torch.ones(32, 32, device="npu", requires_grad=True)

        def cycle():
            graph = torch.npu.NPUGraph()
            with torch.npu.graph(graph), torch.no_grad():
                out = (weight @ weight).tanh().i0()
            for _ in range(20):
                graph.replay()
                (weight * out).sum().backward()
            try:
                out[torch.tensor([99], device="npu")].cpu()
            except IndexError:
                graph.reset()

        def census():
            gc.collect()
            torch.npu.empty_cache()
            own = Path("/proc/self")
            counts = [len(os.listdir(own / name)) for name in ("task", "fd")]
            mappings = len((own / "maps").read_text().splitlines())
            pages = int((own / "statm").read_text().split()[1])
            print(*counts, torch.npu.memory_reserved(), mappings, pages * os.sysconf("SC_PAGESIZE"))

        for cycles in (20, int(os.environ["CYCLES"])):
            for _ in range(cycles):
                cycle()
            census()
    """
    printed = output_of(source, CYCLES="5000" if os.environ.get("CAIRN_TEST_SOAK") else "100")
    before, after = ([int(word) for word in line.split()] for line in printed.splitlines())
    assert after[:3] == before[:3]
    assert after[3] <= before[3] + 4
    assert after[4] <= before[4] + (4 << 20)
