"""Every entry of PyTorch's OpInfo database gives on npu what it gives on the CPU."""

import contextlib
from collections import Counter

import pytest
import torch
from torch.testing._internal import common_methods_invocations as database

from compare import assert_agrees, assert_same_bits, assert_same_kind, on_cpu
from samples import Call, samples_of
from unsupported import UNSUPPORTED

pytestmark = pytest.mark.filterwarnings("ignore")

SEED = 42

# Its samples have scores in the thousands, so one rounding of a score is that many of the result.
FLOAT32_ROUNDINGS = {"nn.functional.multi_head_attention_forward": 4000}


@pytest.fixture(autouse=True)
def visible_draws(monkeypatch):
    """The database's random entries would put the generator back, and hide that they drew."""
    monkeypatch.setattr(database, "wrapper_set_seed", lambda op, *args, **kw: op(*args, **kw))


class Run:
    """One entry's calls. A refusal is kept, so that it hides no wrong result of a later call."""

    def __init__(self, entry):
        self.entry = entry
        self.counts = Counter(calls=0, native=0, random=0, replayed=0)
        self.refusals = []

    def _on_npu(self, sample, direction):
        """The result, whether it drew random numbers, and whether it was native throughout."""
        call = Call(self.entry, sample, "npu")
        torch.npu.manual_seed(SEED)
        host_calls = torch.npu.runtime_stats()["host_calls"]
        result = on_cpu(direction(call))
        torch.npu.synchronize()
        is_native = torch.npu.runtime_stats()["host_calls"] == host_calls
        return result, torch.npu.default_generators[0].get_offset() > 0, is_native

    def compare(self, sample, direction):
        """If a replay should give npu's result too, gives a fresh call and that result."""
        try:
            expected = on_cpu(direction(Call(self.entry, sample, "cpu")))
        except Exception:
            return None
        self.counts["calls"] += 1
        try:
            actual, is_random, is_native = self._on_npu(sample, direction)
        except (RuntimeError, TypeError) as error:
            self.refusals.append(error)
            return None
        self.counts["native"] += is_native
        if self.entry.has_nondeterministic_output:
            assert_same_kind(actual, expected)
            return None
        if is_random:
            self.counts["random"] += 1
            assert_same_kind(actual, expected)
            assert_same_bits(self._on_npu(sample, direction)[0], actual)
        else:
            assert_agrees(
                actual,
                expected,
                lambda: on_cpu(direction(Call(self.entry, sample, "cpu", widen=True))),
                FLOAT32_ROUNDINGS.get(self.entry.name, 0),
            )
        return (Call(self.entry, sample, "npu"), actual, is_random) if is_native else None

    def replay(self, finished):
        """A call that reads a value on the host, as `item` does, cannot be captured."""
        graph, results = torch.npu.NPUGraph(), []
        torch.npu.manual_seed(SEED)
        with torch.npu.graph(graph):
            for call, eager, _ in finished:
                try:
                    results.append((call.forward(), eager))
                except RuntimeError as error:
                    if "graph capture" not in str(error):
                        raise
        graph.replay()
        for replayed, eager in results:
            assert_same_bits(on_cpu(replayed), eager)
        self.counts["replayed"] += len(results)

    def forward(self, dtype):
        finished = []
        for sample in samples_of(self.entry, dtype):
            with described(f"forward in {dtype}", sample):
                finished.append(self.compare(sample, Call.forward))
        finished = [call for call in finished if call is not None]
        self.replay([call for call in finished if not call[2]])
        for call in finished:
            if call[2]:  # alone, so that it draws from where the eager call did
                self.replay([call])

    def backward(self):
        for sample in samples_of(self.entry, torch.float32, requires_grad=True):
            with described("backward", sample):
                self.compare(sample, Call.backward)


@contextlib.contextmanager
def described(what, sample):
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{what} of {sample.summary()}: {error}") from error


@pytest.mark.parametrize("entry", database.op_db, ids=lambda entry: entry.full_name)
def test_entry_agrees_with_the_cpu(entry, record_property):
    run = Run(entry)
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        if entry.supports_dtype(dtype, "cpu"):
            run.forward(dtype)
    if entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu"):
        run.backward()
    for name, count in run.counts.items():
        record_property(name, count)
    if run.counts["calls"] == 0:
        pytest.skip("the CPU passes no call of it in these dtypes")
    if entry.full_name in UNSUPPORTED:
        reason, words = UNSUPPORTED[entry.full_name]
        assert run.refusals, "it agrees now, so take it off the list"
        assert [str(error) for error in run.refusals if words not in str(error)] == []
        pytest.xfail(reason)
    if run.refusals:
        raise run.refusals[0]
