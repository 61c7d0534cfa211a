"""The device's time and memory in torch.profiler."""

import json
from collections import Counter

import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function, schedule

import torch_npu
from support import captured, import_triton

BOTH = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]


def kernels_of(recorded, name):
    """The names of the kernels that each call of an op or a scope launched itself."""
    calls = (e for e in recorded.events() if e.name == name and e.device_type == DeviceType.CPU)
    return [[kernel.name for kernel in call.kernels] for call in calls]


def device_rows(recorded):
    return Counter(e.name for e in recorded.events() if e.device_type == DeviceType.PrivateUse1)


def test_each_kernel_belongs_to_the_op_that_launched_it(mode):
    x, tiny = torch.randn(300, 300, device="npu"), torch.ones(2, device="npu")
    torch.npu.synchronize()
    with profile(activities=BOTH) as recorded:
        tiny.neg()  # runs inside its call
        with record_function("step"):
            for _ in range(3):
                (x @ x).tanh()
        torch.npu.Event(enable_timing=True).record()
    assert device_rows(recorded) == {"neg_kernel": 1, "mm_kernel": 3, "tanh_kernel": 3}
    assert kernels_of(recorded, "aten::mm") == [["mm_kernel"]] * 3
    assert kernels_of(recorded, "aten::neg") == [["neg_kernel"]]
    times = {row.key: row.device_time_total for row in recorded.key_averages()}
    assert min(times["aten::mm"], times["aten::tanh"]) > 0
    torch.testing.assert_close(times["step"], times["mm_kernel"] + times["tanh_kernel"])
    assert "Self NPU time total" in recorded.key_averages().table(sort_by="self_npu_time_total")


def test_replays_host_calls_and_the_backward_pass_have_device_time():
    x = torch.randn(100, 100, device="npu", requires_grad=True)
    graph, _ = captured(lambda: (x.detach().tanh() + 1).i0())
    loss = (x @ x).sum()
    torch.npu.synchronize()
    with profile() as recorded:
        graph.replay()
        x.detach().i0()
        loss.backward()
    ((*fused, last),) = kernels_of(recorded, "NPUGraph::replay")
    assert fused
    assert last == "i0_host_call"
    assert device_rows(recorded)["i0_host_call"] == 2
    times = {row.key: row.device_time_total for row in recorded.key_averages()}
    assert min(times["aten::i0"], times["MmBackward0"]) > 0


def test_a_triton_kernel_has_its_own_name():
    global tl  # where Triton looks for a kernel's names
    triton, tl = import_triton()

    @triton.jit
    def double(x):
        places = tl.arange(0, 8)
        tl.store(x + places, tl.load(x + places) * 2)

    x = torch.ones(8, device="npu")
    with profile(activities=BOTH) as recorded, record_function("launch"):
        double[(1,)](x)
    assert kernels_of(recorded, "launch") == [["double"]]


def test_a_trace_has_the_kernels_on_the_devices_track(tmp_path):
    x = torch.randn(300, 300, device="npu")
    torch.npu.synchronize()
    with profile(activities=BOTH) as recorded:
        x @ x
    recorded.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (kernel,) = (e for e in events if e.get("cat") == "kernel")
    (op,) = (e for e in events if e["name"] == "aten::mm")
    assert kernel["args"]["External id"] == op["args"]["External id"]
    assert abs(kernel["ts"] - op["ts"]) < 60e6  # one clock
    labels = [e for e in events if e["name"] == "process_labels" and e["pid"] == kernel["pid"]]
    assert {label["args"]["labels"] for label in labels} == {"NPU 0"}


@pytest.mark.filterwarnings("ignore:.*clears events at the end of each cycle")
def test_only_what_was_asked_for_is_recorded():
    x, cycles = torch.ones(4, device="npu"), []
    with profile(
        activities=[ProfilerActivity.PrivateUse1],
        schedule=schedule(wait=0, warmup=1, active=1),
        on_trace_ready=lambda recorded: cycles.append(device_rows(recorded)),
    ) as recorded:
        for op in (torch.exp, torch.sin, torch.cos, torch.tanh):
            op(x)
            torch.npu.synchronize()
            recorded.step()
    assert cycles[:2] == [{"sin_kernel": 1}, {"tanh_kernel": 1}]
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        x.exp()
    assert not device_rows(recorded)


def test_memory_is_counted_for_the_op_that_takes_it():
    x = torch.ones(1024, device="npu")
    with profile(activities=BOTH, profile_memory=True) as recorded:
        y = x.repeat(4)
        with record_function("free"):
            del y
        with record_function("pin"):
            x = torch.empty(64, pin_memory=True), x
    usage = {row.key: row.device_memory_usage for row in recorded.key_averages()}
    assert (usage["aten::repeat"], usage["free"], usage["pin"]) == (16384, -16384, 0)
    table = recorded.key_averages().table(sort_by="npu_memory_usage", row_limit=1)
    assert "Self NPU Mem" in table
    assert "16.00 KB" in table


def test_torch_npus_profiler_has_device_time_too():
    x = torch.randn(100, 100, device="npu")
    with torch_npu.profiler.profile() as recorded:
        x @ x
    assert kernels_of(recorded, "aten::mm") == [["mm_kernel"]]
