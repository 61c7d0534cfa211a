"""optimize() on any module, against the same module run eagerly."""

import collections
import copy
import dataclasses
import gc
import inspect
import itertools
import pickle
import queue
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import torch_cairn
from optimized import Apply, agree, module_calls, pair, reasons, sample

SCALE = 2.0
TABLE = {}
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    parts: dict
    label: str


@dataclasses.dataclass(slots=True)
class Options:
    shift: float = 0.0


class Net(nn.Module):
    offset = 1.0

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.settings, self.options = {"gain": [1.0]}, Options()
        self.host, self.array = torch.tensor(1.0), np.ones(1)

    def forward(self, x, power=1):
        gain = self.settings["gain"][0] * SCALE * float(self.array[0]) + self.options.shift
        return self.second(self.first(x).relu() * gain * self.host) ** power + self.offset


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def test_calls_become_replays_whose_results_belong_to_the_caller(mode):
    plain, fast = pair(Net())
    inputs = [sample() for _ in range(4)]
    with module_calls() as calls:
        results = [fast(x) for x in inputs]
    assert calls.count("Linear") == 4  # in the eager call and in the trace
    for x, result in zip(inputs, results, strict=True):
        assert torch.equal(result, plain(x))


def test_each_layout_and_argument_has_its_own_graph():
    plain, fast = pair(Net())
    for x in (sample(), sample(5), sample(8).T, sample(9)[1:5]):
        assert agree(plain, fast, x)
    for power in (1, 2, 2.0, True):
        assert agree(plain, fast, sample(), power=power)


def test_the_cache_is_bounded_and_does_not_trace_at_every_call():
    _, fast = pair(Apply(lambda self, x: self.layer(x) + torch.npu.is_current_stream_capturing()))
    fast.layer.weight.zero_()
    fast.layer.bias.zero_()
    inputs = [sample(rows) for rows in range(1, 41)]
    for _ in range(3):
        with module_calls() as calls:
            traced = [bool(fast(x).any()) for x in inputs]
    assert traced == [False] * 8 + [True] * 32
    assert calls.count("Linear") == 8


def test_the_model_is_used_as_before(tmp_path):
    model = Net()
    keys, text, x = list(model.state_dict()), repr(model), sample()
    assert torch_cairn.optimize(torch_cairn.optimize(model)) is model
    assert isinstance(model, Net)
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    assert list(inspect.signature(model.forward).parameters) == ["x", "power"]
    loaded = pickle.loads(pickle.dumps(model))
    assert type(loaded) is Net
    assert agree(loaded.npu(), model.npu(), x)
    twin = copy.deepcopy(model)
    model.first.bias.add_(1)
    assert agree(loaded, twin, x)
    assert agree(copy.deepcopy(loaded).double(), twin.double(), x.double())
    with reasons() as given:
        assert not agree(loaded.cpu(), twin.float().cpu(), x.cpu())
    assert len(given) == 1
    assert "cpu" in given[0]


def test_graphs_keep_neither_the_model_nor_its_old_weights():
    plain, fast = pair(Net())
    assert agree(plain, fast, sample())
    gc.collect()
    gc.disable()
    try:
        before = torch.npu.memory_stats()["active_bytes.all.current"]
        fast.first = nn.Identity()
        torch.npu.synchronize()
        assert torch.npu.memory_stats()["active_bytes.all.current"] < before
        alive = weakref.ref(fast)
        del fast
        assert alive() is None
    finally:
        gc.enable()


def test_a_lazy_module_stays_optimised():
    model, x = torch_cairn.optimize(nn.LazyLinear(8).npu()), sample()
    with torch.no_grad():
        for _ in range(3):
            model(x)
        with mock.patch.object(nn.functional, "linear", side_effect=AssertionError):
            result = model(x)
        torch.testing.assert_close(result, x @ model.weight.T + model.bias)


def test_a_copy_keeps_a_parametrisation_that_came_later():
    model, x = torch_cairn.optimize(nn.Linear(8, 8).npu()), sample()
    with torch.no_grad():
        expected = x @ model.weight.T + model.bias
        twin = copy.deepcopy(nn.utils.parametrizations.weight_norm(model))
        torch.testing.assert_close([twin(x) for _ in range(3)], [expected] * 3)


@pytest.mark.parametrize("wrong", ["gpt2", nn.Linear])
def test_only_a_module_or_a_function_is_taken(wrong):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module or a function, not"):
        torch_cairn.optimize(wrong)


def test_nested_values_keep_their_types_and_their_sharing():
    def function(self, given, *, extra):
        y = self.layer(given["x"].first) + extra[0]
        return Result(y, {"again": y, "row": y[1], "given": given, "max": y.max(0)}, "label")

    plain, fast = pair(Apply(function))
    for _ in range(3):
        given, extra = {"x": Pair(sample(), None)}, [sample()]
        with module_calls() as calls:
            result = fast(given, extra=extra)
        expected = plain(given, extra=extra)
        assert torch.equal(result.value, expected.value)
        assert torch.equal(result.parts["max"].indices, expected.parts["max"].indices)
        assert result.parts["again"] is result.value
        assert result.parts["given"] is given
        assert result.parts["row"].data_ptr() == result.value[1].data_ptr()
        assert result.label == "label"
    assert len(calls) == 1


def test_arguments_change_in_place_whether_or_not_they_overlap():
    plain, fast = pair(Apply(lambda self, a, b: self.layer(a.add_(1)) + b))
    for first in (0, 4, 2, 0) * 2:
        mine = sample(8)
        theirs, version = mine.clone(), mine._version
        result = fast(mine[:4], mine[first : first + 4])
        assert torch.equal(result, plain(theirs[:4], theirs[first : first + 4]))
        assert torch.equal(mine, theirs)
        assert mine._version > version


def set_global(model):
    globals()["SCALE"] = 3.0


CHANGES = {
    "in place": lambda m: m.first.weight.mul_(2),
    "through data": lambda m: m.first.weight.data.mul_(2),
    "new data": lambda m: setattr(m.first.weight, "data", m.first.weight * 2),
    "new strides": lambda m: setattr(m.first.weight, "data", m.first.weight.T),
    "new parameter": lambda m: setattr(m.first, "weight", nn.Parameter(m.first.weight * 2)),
    "no bias": lambda m: setattr(m.first, "bias", None),
    "tied": lambda m: setattr(m.first, "weight", m.second.weight),
    "new submodule": lambda m: setattr(m, "first", nn.Tanh()),
    "loaded": lambda m: m.first.load_state_dict(m.second.state_dict()),
    "assigned": lambda m: m.first.load_state_dict(m.second.state_dict(), assign=True),
    "patched": lambda m: setattr(m.first, "forward", torch.tanh),
    "quantised": lambda m: torch_cairn.quantize(m, "int8"),
    "nested attribute": lambda m: m.settings["gain"].__setitem__(0, 3.0),
    "slot": lambda m: setattr(m.options, "shift", 3.0),
    "CPU tensor": lambda m: m.host.data.fill_(3),
    "array": lambda m: m.array.fill(3),
    "class attribute": lambda m: setattr(Net, "offset", 3.0),
    "global": set_global,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_noticed(change, monkeypatch):
    monkeypatch.setattr(Net, "offset", 1.0)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    plain, fast = pair(Net())
    x = sample()
    assert agree(plain, fast, x)
    before = plain(x)
    for model in (plain, fast):
        CHANGES[change](model)
    assert not torch.equal(plain(x), before)
    assert agree(plain, fast, x)


def test_a_change_to_a_closure_is_noticed():
    gain = 1
    plain, fast = pair(Apply(lambda self, x: self.layer(x) * gain))
    assert agree(plain, fast, sample())
    gain = 2
    assert agree(plain, fast, sample())


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_tensor_that_is_kept_out_of_sight_is_kept_once_a_call(is_returned, monkeypatch):
    def function(self, x):
        eval("TABLE")["kept"].append(y := self.layer(x))
        return y if is_returned else -y

    monkeypatch.setitem(TABLE, "kept", [])
    plain, fast = pair(Apply(function))
    inputs = [sample() for _ in range(6)]
    with reasons() as given:
        results = [fast(x) for x in inputs]
    expected = [plain.layer(x) for x in inputs]
    torch.testing.assert_close(TABLE["kept"], expected, rtol=0, atol=0)
    torch.testing.assert_close(results, [y if is_returned else -y for y in expected])
    assert ["also keeps" in own for own in given] == [True]


def test_another_thread_is_handed_values_at_every_call():
    inputs, seen = [sample() for _ in range(4)], []
    with ThreadPoolExecutor(1) as pool, reasons() as given:
        plain, fast = pair(Apply(lambda self, x: pool.submit(self.layer(x).cpu).result().npu()))
        seen += map(fast, inputs)
    torch.testing.assert_close(seen, [plain.layer(x) for x in inputs], rtol=0, atol=0)
    assert ["uses a queue" in own for own in given] == [True]


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_a_queue_stops_replays_only_if_the_model_uses_it(kind, is_used):
    gains, x = kind(), sample()
    plain, fast = pair(Apply(lambda self, x: self.layer(x) * (gains.get() if is_used else 1)))
    with reasons() as given:
        for gain in range(2, 6):
            gains.put(gain)
            with module_calls() as calls:
                result = fast(x)
            assert torch.equal(result, plain.layer(x) * (gain if is_used else 1))
    assert (len(calls), len(given)) == ((2, 1) if is_used else (1, 0))


def test_training_draws_and_updates_buffers_once_a_call():
    plain, fast = pair(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()))
    x = sample()
    for training in (False, True, False):
        results = []
        for model in (plain, fast):
            torch.manual_seed(1)
            with module_calls() as calls:
                results.append([model.train(training)(x) for _ in range(4)])
        torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
        torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert len(calls) == 4  # the first graph is still there


def test_hooks_run_at_every_call():
    plain, fast = pair(Net())
    x, seen = sample(), []
    fast.register_forward_hook(lambda *_: seen.append("model"))
    assert agree(plain, fast, x)
    for register in (
        fast.first.register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda module, *_: seen.append(module)), reasons() as given:
            assert not agree(plain, fast, x)
        assert len(given) == 1
        assert "hook" in given[0]
        assert agree(plain, fast, x)
    assert (seen.count("model"), seen.count(fast.first)) == (15, 6)


def test_autocast_and_inference_mode_have_their_own_graphs():
    plain, fast = pair(Net())
    x = sample()
    assert agree(plain, fast, x)
    for _ in range(2):
        with torch.autocast("npu", torch.bfloat16):
            assert agree(plain, fast, x)
        for model in (plain, fast):
            model.first.weight.mul_(2)  # which a cast that autocast had cached would miss
    with torch.inference_mode():
        assert agree(plain, fast, x)


def test_gradients_are_recorded_eagerly():
    plain, fast = pair(Net())
    x = sample()
    assert agree(plain, fast, x)
    with torch.enable_grad(), reasons() as given:
        for model in (plain, fast) * 3:
            model(x).sum().backward()
    assert torch.equal(fast.first.weight.grad, plain.first.weight.grad)
    assert len(given) == 1
    assert "no_grad" in given[0]


def count_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.layer(x) * self.calls


def keep_state(self, x):
    self.state = self.layer(x) + getattr(self, "state", 0)
    return self.state


def replace_data(self, x):
    self.layer.bias.data = self.layer.bias + 1
    return self.layer(x)


def count_with_iterator(self, x):
    self.counter = getattr(self, "counter", None) or itertools.count(1)
    return self.layer(x) * next(self.counter)


def seed_and_draw(self, x):
    torch.npu.manual_seed(0)
    return self.layer(x) + torch.rand_like(x)


def look_up(self, x):
    return self.layer(x), eval("TABLE")["kept"]


def catch_refusal(self, x):
    try:
        scale = float(x.sum())
    except RuntimeError:
        scale = 1.0
    return self.layer(x) * scale


def label_result(self, x):
    result = self.layer(x)
    result.label = "mine"
    return result


UNCAPTURABLE = {
    "catches the error": catch_refusal,
    "the attribute label": label_result,
    "item": lambda self, x: self.layer(x) if x.sum() > 0 else -self.layer(x),
    "depends on the data": lambda self, x: self.layer(x)[x > 0],
    "random numbers on the CPU": lambda self, x: self.layer(x) * random.random(),
    "draws random": lambda self, x: self.layer(x) * torch.rand(()),
    "changes at every call": count_calls,
    "attributes or variables": keep_state,
    "one of its attributes": lambda self, x: self.layer(x) * self.rng.random(),
    "seeds a generator": seed_and_draw,
    "holds an iterator": count_with_iterator,
    "the memory of an argument or a weight": replace_data,
    "also keeps": look_up,
    "not in the memory of npu": lambda self, x: (self.layer(x), torch.ones(2)),
}


@pytest.mark.parametrize("reason", UNCAPTURABLE)
def test_what_cannot_be_captured_runs_eagerly_and_says_why_once(reason, monkeypatch):
    monkeypatch.setitem(TABLE, "kept", sample())
    inputs, results = [sample().abs() * sign for sign in (1, 1, -1, 1, -1, -1)], []
    with reasons() as given:
        for model in pair(Apply(UNCAPTURABLE[reason])):
            random.seed(0)
            model.rng = np.random.default_rng(0)
            torch.manual_seed(0)
            results.append([model(x) for x in inputs])
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    assert len(given) == 1
    assert reason in given[0]


@pytest.mark.parametrize("draws", [False, True])
def test_another_threads_random_numbers_are_not_taken_for_the_models(draws):
    def function(self, x):
        eval("TABLE")["pool"].submit(torch.rand, 1).result()
        return self.layer(x) * (random.random() if draws else 2)

    _, fast = pair(Apply(function))
    with ThreadPoolExecutor(1) as TABLE["pool"], reasons() as given, module_calls() as calls:
        for _ in range(5):
            fast(sample())
    assert (calls.count("Linear"), len(given)) == ((5, 1) if draws else (3, 0))


def test_a_list_that_the_model_fills_is_filled_at_every_call():
    _, fast = pair(Apply(lambda self, x, into: into.append(self.layer(x))))
    with reasons() as given:
        for _ in range(3):
            fast(x := sample(), into := [])
            assert torch.equal(into[0], fast.layer(x))
    assert "changes a container" in given[0]


def test_a_model_that_sets_itself_up_is_captured_afterwards():
    fast = torch_cairn.optimize(nn.Sequential(nn.LazyLinear(8, device="npu")))
    fast(x := sample())
    assert agree(fast[0], fast, x)


def test_an_error_is_the_models_own():
    plain, fast = pair(Net())
    for _ in range(3):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            fast(sample().T)
    assert agree(plain, fast, sample())


def test_it_joins_a_capture():
    plain, fast = pair(Net())
    x = sample()
    assert agree(plain, fast, x)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = fast(x)
    x.mul_(2)
    graph.replay()
    assert torch.equal(result, plain(x))


def test_threads_on_their_own_streams_share_the_graphs():
    plain, fast = pair(Net())
    torch.npu.synchronize()

    def work(seed):
        with torch.no_grad(), torch.npu.stream(torch.npu.Stream()):
            inputs = [torch.full((1 + i % 3, 8), seed + i / 8, device="npu") for i in range(40)]
            results = [fast(x) for x in inputs]
            return all(torch.equal(y, plain(x)) for x, y in zip(inputs, results, strict=True))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    assert agree(plain, fast, sample(3))
