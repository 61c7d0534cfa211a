"""What code for cards calls around its ops: types, events, ranges, options and modules."""

import importlib
import json
import warnings

import pytest
import torch

import torch_npu
from torch_cairn import _ignored
from torch_npu import profiler

npu = torch.npu


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(_ignored, "_said", set())


@pytest.mark.parametrize("kind", ["Float", "Double", "Half", "BFloat16", "Long", "Byte", "Bool"])
def test_tensor_types_construct_convert_and_classify(kind):
    own, on_cpu = getattr(npu, f"{kind}Tensor"), getattr(torch, f"{kind}Tensor")
    made = own([[1, 0], [0, 1]])
    assert made.is_npu
    torch.testing.assert_close(made.cpu(), on_cpu([[1, 0], [0, 1]]))
    assert [own(2, 3).shape, own().shape, own(made.shape).shape] == [(2, 3), (0,), (2, 2)]
    assert made.type() == torch.ones(2).type(own).type() == f"torch.npu.{kind}Tensor"
    assert [isinstance(x, own) for x in (made, made.cpu(), made.int(), 1)] == [True] + [False] * 3


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_storage_types_construct_and_classify():
    made = npu.IntStorage([1, 2])
    assert (made.device.type, made.dtype, made.tolist()) == ("npu", torch.int32, [1, 2])
    assert isinstance(torch.ones(2).npu().storage(), npu.FloatStorage)
    assert not isinstance(torch.ones(2).storage(), npu.FloatStorage)


@pytest.mark.parametrize("make", [npu.Event, lambda **options: torch.Event("npu", **options)])
def test_elapsed_time_waits_for_its_events(make):
    start, end = make(enable_timing=True), make(enable_timing=True)
    start.record()
    npu._sleep(20_000_000)
    end.record()
    assert start.elapsed_time(end) >= 20


def test_a_streams_handle_never_changes():
    side = npu.Stream()
    with npu.graph(npu.NPUGraph(), stream=side):
        during = npu.current_stream().npu_stream
    assert during == side.npu_stream == side._as_parameter_.value
    assert during != npu.default_stream().npu_stream == torch_npu._C._npu_getCurrentRawStream(0)


@pytest.mark.parametrize("fused", [False, True])
def test_one_overflow_skips_the_other_optimisers_until_the_update(fused):
    weights = [torch.nn.Parameter(torch.ones(1, device="npu")) for _ in range(4)]
    optimizers = [torch.optim.SGD([weight], lr=0.25, fused=fused) for weight in weights]
    scaler, seen = npu.amp.GradScaler(8), []
    for factors in ([1, torch.inf, torch.nan, 1], [1, 1, 1, 1]):
        scaler.scale((torch.cat(weights) * torch.tensor(factors).npu()).sum()).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        seen.append((torch.cat(weights).tolist(), scaler.get_scale()))
    assert seen == [([0.75, 1, 1, 1], 4), ([0.5, 0.75, 0.75, 0.75], 4)]


def test_ranges_reach_the_trace_on_the_callers_track_and_the_queues(tmp_path):
    config = profiler._ExperimentalConfig(
        profiler.ProfilerLevel.Level_none, msprof_tx=True, mstx_domain_exclude=["noise"]
    )
    x, mstx = torch.ones(64, 64, device="npu"), npu.mstx
    with profiler.profile(experimental_config=config) as recorded:
        first = mstx.range_start("step", npu.current_stream())
        assert mstx.mstx_range("inner")(torch.mm)(x, x).shape == x.shape
        mstx.range_end(first)
        mstx.range_end(first)
        mstx.mark('a "mark"\0 é\udc80')
        mstx.mark("left out", domain="noise")
    recorded.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = {(own["cat"], own["name"]): own for own in events if own["ph"] == "X"}
    for track, inner in (("caller", "inner"), ("queue", "aten::mm")):
        outer, own = spans[track, "step"], spans[track, inner]
        assert outer["ts"] <= own["ts"] < own["ts"] + own["dur"] <= outer["ts"] + outer["dur"] + 1
    assert "left out" not in {name for _, name in spans}
    assert {"step", "inner"} <= {event.key for event in recorded.key_averages()}


def test_bad_ranges_only_warn_and_pushed_ones_nest():
    with pytest.warns(UserWarning, match="Invalid"):
        assert npu.mstx.range_start("") == npu.mstx.range_start("text", stream=1) == 0
    depths = [npu.mstx.range_push("a"), npu.mstx.range_push("b")]
    assert depths + [npu.mstx.range_pop() for _ in range(3)] == [0, 1, 1, 0, -1]


def test_a_schedule_takes_a_cards_positional_arguments():
    own = profiler.schedule(1, 2, 3, 1, 1)
    named = torch.profiler.schedule(wait=1, active=2, warmup=3, repeat=1, skip_first=1)
    assert list(map(own, range(12))) == list(map(named, range(12)))


def test_ignored_variables_say_so_once_and_never_raise(monkeypatch, capsys):
    ignored = {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True", "HCCL_BUFFSIZE": "200"}
    others = {"ASCEND_LAUNCH_BLOCKING": "0", "ASCEND_HOME_PATH": "/opt", "COMBINED_ENABLE": ""}
    for name, value in (ignored | others).items():
        monkeypatch.setenv(name, value)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        _ignored.check_environment()
        _ignored.check_environment()
    said = [line.split(":")[0] for line in capsys.readouterr().err.splitlines()]
    assert said == [f"Cairn ignores {name}" for name in sorted(ignored)]


def test_ignored_options_keep_their_values_and_say_so_once(monkeypatch, recwarn):
    warnings.simplefilter("always")
    monkeypatch.setattr(npu.matmul, "allow_bf16_reduced_precision_reduction", False)
    for _ in range(2):
        monkeypatch.setattr(npu.matmul, "allow_hf32", True)
        npu.set_option({"ACL_OP_DEBUG_LEVEL": 1})
    assert npu.matmul.allow_hf32
    assert [str(own.message).split(":")[0] for own in recwarn] == [
        "Cairn ignores torch.npu.matmul.allow_hf32",
        "Cairn ignores the option ACL_OP_DEBUG_LEVEL",
    ]
    with pytest.raises(ValueError, match="ACL_OP_DEBUG_LEVEL"):
        npu.set_option({"ACL_OP_DEBUG_LEVEL": 9})
    with pytest.raises(TypeError):
        npu.set_option("ACL_OP_DEBUG_LEVEL")


def test_the_chip_answers_as_a_910b(monkeypatch):
    properties = npu.get_device_properties(0)
    assert properties.cube_core_num == properties.vector_core_num > 0
    assert 220 <= npu.get_soc_version() <= 225
    assert torch_npu.utils.collect_env.get_cann_version() == torch.version.cann
    assert npu.get_device_capability() is None
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "8.6")
    assert npu.get_device_capability() == (8, 6)


@pytest.mark.parametrize("part", ["amp", "amp.grad_scaler", "memory", "mstx", "utils"])
def test_submodules_are_the_same_under_every_name(part):
    packages = ("torch.npu", "torch_npu.npu", "torch_cairn.npu")
    assert len({importlib.import_module(f"{package}.{part}") for package in packages}) == 1


@pytest.mark.parametrize("part", ["utils", "distributed", "_inductor", "_C._distributed_c10d"])
def test_other_modules_import_and_name_what_they_lack(part):
    with pytest.raises(AttributeError, match="Cairn does not provide"):
        importlib.import_module(f"torch_npu.{part}").something_else  # noqa: B018


def test_combined_tensors_share_their_memory():
    parts = [
        torch.nn.Parameter(torch.ones(2, device="npu")),
        torch.eye(2, device="npu").flip(0).t(),
    ]
    whole = torch_npu.utils.npu_combine_tensors(parts)
    torch_npu.utils.get_part_combined_tensor(whole, 1, 3).add_(2)
    assert [part.tolist() for part in parts] == [[1, 3], [[2, 3], [1, 0]]]
    assert torch_npu.utils.is_combined_tensor_valid(whole, parts)
    assert not torch_npu.utils.is_combined_tensor_valid(whole, [parts[0].clone()])
