"""Calls of `torch.npu` inside compiled code."""

import pytest
import torch

from support import captured, output_of

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

npu = torch.npu


def whole(function):
    return torch.compile(function, fullgraph=True)


def test_every_query_traces():
    def ask(x):
        properties = npu.get_device_properties(x.device)
        answers = [
            *(npu.is_available(), npu.is_initialized(), npu.device_count(), npu.current_device()),
            *(npu.get_device_name(), properties.total_memory, properties, npu.is_bf16_supported()),
            *(npu.get_amp_supported_dtype(), npu.is_current_stream_capturing(), npu.initial_seed()),
            *(npu.get_task_queue_enable(), npu.get_deterministic_level(), npu.default_stream()),
            *(npu.current_stream(), npu.current_stream(0), npu.current_stream(device=x.device)),
            npu.current_stream() == npu.default_stream(),
        ]
        return x + 1, answers

    x, compiled = torch.ones(2, device="npu"), whole(ask)
    assert compiled(x)[1] == ask(x)[1]
    npu.synchronize()
    with npu.stream(npu.Stream()):
        npu.set_task_queue_enable(0)
        torch.manual_seed(5)
        assert compiled(x)[1] == ask(x)[1]


def test_a_query_traces_in_the_first_function_that_a_process_compiles():
    source = """
        import torch, torch_cairn
        add = lambda x: x + torch.npu.device_count()
        print(torch.compile(add, fullgraph=True, backend="eager")(torch.zeros(1)).item())
    """
    assert float(output_of(source)) == npu.device_count()


def test_memory_figures_are_those_at_each_call():
    def ask(x):
        figures = npu.memory_allocated(), npu.memory_stats(0)["allocation.all.current"]
        return figures, npu.mem_get_info()[1], npu.max_memory_reserved() > 0, x + 1

    x, compiled, kept = torch.ones(2, device="npu"), whole(ask), []
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            kept.append(torch.empty(1000, device="npu"))
            assert compiled(x)[:3] == ask(x)[:3]


def test_the_capturing_state_chooses_the_branch():
    compiled = whole(lambda x: x + 1 if npu.is_current_stream_capturing() else x - 1)
    x = torch.zeros(1, device="npu")
    assert compiled(x).item() == -1
    graph, result = captured(compiled, x)
    graph.replay()
    assert (result.item(), compiled(x).item()) == (1, -1)


def test_device_and_autocast_contexts():
    def function(x):
        with npu.device(x.device), npu.amp.autocast(dtype=torch.bfloat16), npu.stream(None):
            return x @ x + torch.ones(4, device="npu", dtype=torch.bfloat16)

    x = torch.ones(4, 4, device="npu")
    torch.testing.assert_close(whole(function)(x), function(x))


def _slowly(x):
    for _ in range(8):
        x = (x @ x).tanh()
    return x


@pytest.mark.parametrize("fullgraph", [True, False])
def test_work_goes_to_the_stream_that_was_entered(fullgraph):
    def function(x, side):
        side.wait_stream(npu.current_stream())
        with npu.stream(side):
            return x + 1, side.record_event()

    x, side = torch.zeros(4, device="npu"), npu.Stream()
    compiled = torch.compile(function, fullgraph=fullgraph)
    for _ in range(2):
        matrix = torch.randn(256, 256, device="npu")
        side.wait_stream(npu.current_stream())
        with npu.stream(side):
            x.copy_(_slowly(matrix)[0, :4])
        result, done = compiled(x, side)
        done.synchronize()
        assert torch.equal(result, x + 1)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_streams_and_events_made_in_compiled_code(fullgraph):
    def function(x):
        side, done = npu.Stream(), npu.Event()
        y = x * 2
        side.wait_stream(npu.current_stream())
        with npu.stream(side):
            z = y.sin()
            done.record()
        done.wait()
        npu.synchronize()
        return (z + y).sum()

    x, compiled = (
        torch.randn(50, device="npu", requires_grad=True),
        torch.compile(function, fullgraph=fullgraph),
    )
    for _ in range(2):
        gradients = [torch.autograd.grad(run(x), x) for run in (compiled, function)]
        torch.testing.assert_close(*gradients)
    assert npu.current_stream() == npu.default_stream()


def test_a_call_that_changes_the_device_state_runs_between_graphs():
    def function(x):
        npu.manual_seed(3)
        npu.set_device(0)
        npu.empty_cache()
        return x + 1

    assert torch.compile(function)(torch.zeros(1, device="npu")).item() == 1
    assert npu.initial_seed() == 3
