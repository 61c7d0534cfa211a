"""Queue modes, streams, events, memory and the process's life, from Python."""

import gc
import signal
import threading

import pytest
import torch

from support import output_of, run_python


@pytest.mark.parametrize("bad", [-1, 3, 2**70, "1", None, 1.0])
def test_a_bad_queue_mode_is_refused(bad):
    with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE should be 0, 1 or 2"):
        torch.npu.set_task_queue_enable(bad)
    assert torch.npu.get_task_queue_enable() == 1


def test_threads_switch_modes_with_work_in_flight():
    results = {}

    def work(number):
        with torch.npu.stream(torch.npu.Stream() if number % 2 else None):
            total = torch.zeros(3000, device="npu")
            for step in range(300):
                torch.npu.set_task_queue_enable((step + number) % 3)
                total = (total + number).i0() if step == 0 else total + 1
            results[number] = total.cpu()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(4):
        torch.testing.assert_close(results[number], torch.full((3000,), float(number)).i0() + 299)


def test_a_level_sets_pytorchs_switch_and_survives_modes():
    try:
        for level in (2, 1, 0):
            torch.npu.set_deterministic_level(level)
            torch.npu.set_task_queue_enable(level)
            assert torch.npu.get_deterministic_level() == level
            assert torch.are_deterministic_algorithms_enabled() == (level > 0)
        with pytest.raises(RuntimeError, match="0, 1, 2 or 3"):
            torch.npu.set_deterministic_level(7)
    finally:
        torch.npu.set_deterministic_level(0)


def test_the_current_stream_nests_and_belongs_to_the_thread():
    first, second, seen = torch.npu.Stream(), torch.npu.Stream(), []
    with torch.npu.stream(first):
        with second:
            assert torch.npu.current_stream() == second
            thread = threading.Thread(target=lambda: seen.append(torch.npu.current_stream()))
            thread.start()
            thread.join()
        assert torch.npu.current_stream() == first != second
    assert seen == [torch.npu.default_stream()] == [torch.npu.current_stream()]


def test_events_order_and_time_streams(mode):
    side = torch.npu.Stream()
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    x = torch.full((300, 300), 1 / 300, device="npu", requires_grad=True)
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        start.record()
        y = x @ x @ x
        end.record()
    torch.npu.current_stream().wait_event(end)
    assert isinstance(end, torch.npu.Event)
    y.record_stream(torch.npu.current_stream())
    y.sum().backward()
    torch.testing.assert_close(x.grad.cpu(), torch.full((300, 300), 3.0), rtol=1e-4, atol=0)
    end.synchronize()
    assert end.query()
    assert start.elapsed_time(end) > 0
    with pytest.raises((RuntimeError, ValueError), match="enable_timing"):
        side.record_event().elapsed_time(end)


def test_memory_statistics_follow_tensors():
    gc.collect()
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    allocated, reserved = torch.npu.memory_allocated(), torch.npu.memory_reserved()
    x = torch.empty(64 << 20, dtype=torch.uint8, device="npu")
    assert torch.npu.memory_allocated() == allocated + (64 << 20)
    del x
    assert torch.npu.memory_allocated() == allocated
    assert torch.npu.max_memory_allocated() == allocated + (64 << 20)
    assert torch.npu.memory_reserved() >= max(reserved, 64 << 20)
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == reserved
    free, total = torch.npu.mem_get_info()
    assert free + reserved == total == torch.npu.get_device_properties(0).total_memory


def test_pinned_copies_are_queued(mode):
    source = torch.arange(100_000).pin_memory()
    assert source.is_pinned()
    assert not torch.arange(3).is_pinned()
    back = (source.to("npu", non_blocking=True) * 2).to("cpu", non_blocking=True)
    del source
    torch.npu.current_stream().synchronize()
    assert torch.equal(back, torch.arange(100_000) * 2)


def test_a_blocking_copy_from_pinned_memory_comes_after_queued_writes():
    busy = torch.randn(600, 600, device="npu")
    for value in range(5):
        busy @ busy
        pinned = torch.full((4,), value, device="npu").to("cpu", non_blocking=True)
        assert pinned.to("npu").tolist() == [value] * 4


def test_a_thread_with_a_small_stack_can_run_ops():
    printed = output_of(
        """
        import threading, torch, torch_cairn
        threading.stack_size(128 << 10)
        x = torch.ones(40, 40, device="npu")
        threading.Thread(target=lambda: print((x @ x + 1).sum().item())).start()
        """,
        TASK_QUEUE_ENABLE="0",
    )
    assert printed == "65600.0\n"


def test_a_copy_from_ordinary_memory_is_done_with_it_on_return():
    for size in (4, 100_000):
        torch.randn(500, 500, device="npu").matrix_power(8)
        source = torch.ones(size)
        placed = source.to("npu", non_blocking=True)
        source.zero_()
        assert placed.sum().item() == size


def test_a_bad_setting_raises_until_it_is_mended_and_the_setter_outranks_it():
    printed = output_of(
        """
        import os, torch, torch_cairn
        try:
            torch.ones(1, device="npu")
        except RuntimeError as error:
            print(error)
        os.environ["TASK_QUEUE_ENABLE"] = "2"
        print(torch.ones(1, device="npu").item(), torch.npu.get_task_queue_enable())
        torch.npu.set_task_queue_enable(0)
        print(torch.npu.get_task_queue_enable())
        """,
        TASK_QUEUE_ENABLE="5",
    )
    assert printed.splitlines() == ['TASK_QUEUE_ENABLE should be 0, 1 or 2, not "5"', "1.0 2", "0"]


def test_launch_blocking_outranks_the_setter_and_raises_at_the_call():
    printed = output_of(
        """
        import torch, torch_cairn
        torch.npu.set_task_queue_enable(2)
        try:
            torch.ones(2, device="npu")[torch.tensor([2])]
        except IndexError as error:
            print(torch.npu.get_task_queue_enable(), error)
        """,
        ASCEND_LAUNCH_BLOCKING="1",
    )
    assert printed == "0 aten::index: index 2 is out of bounds for dimension 0 with size 2\n"


def test_a_forked_child_is_refused_but_loaders_work():
    printed = output_of(
        """
        import os, torch, torch_cairn
        x = torch.ones(3, device="npu") + 1
        if os.fork() == 0:
            for use in (x.cpu, x.sum, x.tan, x[0].item, torch.npu.Stream):
                try:
                    use()
                except RuntimeError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
        loader = torch.utils.data.DataLoader(range(6), 3, num_workers=1, pin_memory=True)
        print(sum((batch.npu() * x).sum().item() for batch in loader))
        """,
        PER_STREAM_QUEUE="1",
    )
    *refusals, total = printed.splitlines()
    assert len(refusals) == 5
    assert all(
        line.startswith("Cannot re-initialize NPU in forked subprocess") for line in refusals
    )
    assert total == "30.0"


def test_exit_with_work_in_flight_is_clean_and_reports_a_last_error():
    result = run_python(
        """
        import torch, torch_cairn
        x = torch.randn(600, 600, device="npu")
        index = torch.tensor([600], device="npu")
        for _ in range(30):
            x @ x
        x[index]
        """
    )
    assert result.returncode == 0
    assert "index 600 is out of bounds" in result.stderr


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 0), ("raise KeyboardInterrupt", -signal.SIGINT)]
)
@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
def test_exit_waits_for_autograds_threads_to_leave_python(device, ending, status):
    """The failure on the CPU ends backward() while the device's thread is still in its hook."""
    result = run_python(
        f"""
        import threading, time, torch, torch_cairn
        has_begun = threading.Event()
        def linger(gradient):
            has_begun.set()
            time.sleep(0.5)
            print("left", flush=True)
        def fail(gradient):
            has_begun.wait()
            raise ValueError
        leaves = [torch.ones((), device=name, requires_grad=True) for name in ("{device}", "cpu")]
        leaves[0].register_hook(linger)
        leaves[1].register_hook(fail)
        try:
            torch.autograd.backward(leaves)
        except ValueError:
            {ending}
        """,
        ASCEND_RT_VISIBLE_DEVICES="0,1",
    )
    assert (result.returncode, result.stdout) == (status, "left\n"), result.stderr


def test_the_device_can_be_added_after_a_backward_pass():
    source = """
        import torch
        torch.ones(1, requires_grad=True).sum().backward()
        import torch_cairn
        for device in ("cpu", "npu:0", "npu:1"):
            x = torch.full((1,), 3.0, device=device, requires_grad=True)
            x.square().sum().backward()
            print(x.grad.item())
    """
    assert output_of(source, ASCEND_RT_VISIBLE_DEVICES="0,1") == "6.0\n" * 3


def test_threads_and_modes_change_no_bit():
    source = """
        import hashlib, torch, torch_cairn
        from torch_cairn.demo.train import GPT, Trainer
        torch.manual_seed(0)
        trainer = Trainer(GPT(64, layers=1), bytes(range(256)) * 4, "npu")
        print([trainer.step() for _ in range(3)])
        weights = torch.cat([p.detach().flatten() for p in trainer.model.parameters()])
        print(hashlib.sha256(weights.cpu().numpy()).hexdigest())
        """
    settings = [("1", "0"), ("2", "1"), ("5", "2")]
    assert (
        len({output_of(source, CAIRN_NUM_THREADS=t, TASK_QUEUE_ENABLE=m) for t, m in settings}) == 1
    )
