"""Traces, from CAIRN_TRACE and from torch_npu.profiler."""

import json
from collections import defaultdict

import pytest
import torch

from support import captured, output_of, run_python
from torch_npu import profiler


def tracks_of(events):
    """The spans of each kind of track. Perfetto needs those of one track to nest."""
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    by_track, by_kind = defaultdict(list), defaultdict(list)
    for event in events:
        if event["ph"] == "X" and event["cat"] in ("caller", "queue", "worker", "tier moves"):
            assert names[event["tid"]].startswith(event["cat"])
            by_track[event["tid"]].append(event)
            by_kind[event["cat"]].append(event)
    for spans in by_track.values():
        ends = []
        for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
            ends = [end for end in ends if end > span["ts"] + 0.01]
            assert all(span["ts"] + span["dur"] <= end + 0.01 for end in ends)
            ends.append(span["ts"] + span["dur"])
    return by_kind


def names_in(spans):
    return {span["name"] for span in spans}


def test_a_process_trace_has_each_kind_of_track(tmp_path):
    source = """
        import os, torch, torch_cairn
        x = torch.randn(1024, 1024, device="npu")
        torch.npu.placement.demote(x, torch.npu.placement.Tier.DISK)
        if os.fork() == 0:
            raise SystemExit
        os.wait()
        for _ in range(10):
            y = x @ x
        y.i0().neg()
    """
    output_of(source, CAIRN_TRACE=f"'{tmp_path}/träce.json'", CAIRN_NUM_THREADS="2")
    tracks = tracks_of(json.loads((tmp_path / "träce.json").read_text()))
    assert names_in(tracks["caller"]) >= {"aten::mm", "aten::i0.out", "wait"}
    assert names_in(tracks["queue"]) == {"aten::normal_", "aten::mm", "aten::neg"}
    assert [span["name"] for span in tracks["queue"]].count("aten::mm") == 10
    assert tracks["worker"]
    for name in ("store to DISK", "load from DISK"):
        assert sum(s["args"]["bytes"] for s in tracks["tier moves"] if s["name"] == name) == 4 << 20


def test_processes_that_share_the_setting_get_a_file_each(tmp_path):
    source = """
        import subprocess, sys, torch, torch_cairn
        from pathlib import Path
        torch.ones(1, device="npu")
        subprocess.run([Path(sys.executable).with_name("cairn"), "info"], check=True)
    """
    output_of(source, CAIRN_TRACE=str(tmp_path / "trace.json"))
    assert sorted(len(json.loads(path.read_text())) > 1 for path in tmp_path.iterdir()) == [
        False,
        True,
    ]


@pytest.mark.parametrize(("path", "code"), [("/no/such/folder/trace.json", 1), ("/dev/full", 0)])
def test_a_trace_that_cannot_be_written_is_reported(path, code):
    result = run_python("import torch, torch_cairn; torch.ones(1, device='npu')", CAIRN_TRACE=path)
    assert result.returncode == code
    assert f"CAIRN_TRACE: cannot write the trace {path}" in result.stderr


def test_a_profile_has_pytorchs_ops_and_the_devices_on_one_clock(tmp_path):
    x = torch.randn(300, 300, device="npu")
    graph, _ = captured(torch.tanh, x)
    with profiler.profile(record_shapes=True) as recorded:
        x @ x
        graph.replay()
    x.exp()
    recorded.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = tracks_of(events)
    assert names_in(tracks["queue"]) == {"aten::mm", "replay", "aten::tanh"}
    (called,) = (e for e in events if e["name"] == "aten::mm" and e["cat"] == "cpu_op")
    (launched,) = (span for span in tracks["caller"] if span["name"] == "aten::mm")
    assert launched["ts"] == pytest.approx(called["ts"], abs=1e6)


def test_a_schedule_writes_only_the_active_steps(tmp_path):
    x = torch.ones(4, device="npu")
    with profiler.profile(
        activities=[profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=1, warmup=1, active=1, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(tmp_path),
        experimental_config=profiler._ExperimentalConfig(
            profiler.ProfilerLevel.Level1, l2_cache=False
        ),
    ) as recorded:
        for op in (torch.exp, torch.sin, torch.cos, torch.tanh):
            op(x)
            recorded.step()
    (path,) = tmp_path.iterdir()
    assert names_in(tracks_of(json.loads(path.read_text())["traceEvents"])["queue"]) == {
        "aten::cos"
    }


def test_a_cards_counters_are_refused():
    with pytest.raises(NotImplementedError, match="aic_metrics"):
        profiler._ExperimentalConfig(aic_metrics=profiler.AiCMetrics.PipeUtilization)
    with pytest.raises(NotImplementedError, match="l2_cache"):
        profiler._ExperimentalConfig(l2_cache=True)
