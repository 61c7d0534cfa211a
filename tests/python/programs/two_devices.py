"""Tests that need ASCEND_RT_VISIBLE_DEVICES to list two devices before the first use."""

import io

import pytest
import torch

import torch_npu
from support import assert_replay_is_eager, no_host_calls

FIRST, SECOND = torch.device("npu:0"), torch.device("npu:1")


def test_the_current_device_is_where_new_tensors_go():
    assert torch.npu.device_count() == torch.accelerator.device_count() == 2
    with torch.npu.device(1):
        assert torch.ones(1, device="npu").device == torch.ones(1).npu().device == SECOND
        assert torch.npu.current_stream().device == SECOND
    assert torch.npu.current_device() == 0
    with pytest.raises(RuntimeError, match="Invalid device npu:2"):
        torch.ones(1, device="npu:2")


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x + 1,
        lambda x: x @ x,
        lambda x: x.i0(),
        lambda x: torch.cat([x, x]),
        lambda x: x[torch.tensor([1, 0])],
        lambda x: x.clone().resize_(8, 8)[:2],
        lambda x: torch.i0(x, out=x.new_empty(0)),
        lambda x: torch.from_dlpack(x),
        lambda x: x.to(torch.complex64).conj().resolve_conj(),
        lambda x: torch_npu.npu_swiglu(x),
    ],
)
def test_a_result_is_on_its_inputs_device(op):
    x = torch.rand(4, 4)
    result = op(x.to(1))
    assert (result.device, torch.npu.current_device()) == (SECOND, 0)
    assert torch.equal(result.cpu(), op(x.to(0)).cpu())


@pytest.mark.parametrize(
    "op",
    [
        torch.add,
        torch.mm,
        torch.igamma,
        lambda a, b: torch.cat([a, b]),
        lambda a, b: torch.neg(a, out=b),
        lambda a, b: a + b[0, 0],
        lambda a, b: a[b.long()],
        lambda a, b: torch_npu.npu_rms_norm(a, b[0]),
        lambda a, b: torch.nn.functional.scaled_dot_product_attention(
            *(t[None, None] for t in (a, b, b))
        ),
    ],
)
def test_mixing_devices_raises(op):
    with pytest.raises(RuntimeError, match="same device"):
        op(torch.ones(2, 2, device=FIRST), torch.ones(2, 2, device=SECOND))


def test_a_copy_is_in_order_on_both_devices():
    busy = [torch.ones(300, 300, device=device) for device in (FIRST, SECOND)]
    source, target = torch.zeros(1000, device=FIRST), torch.zeros(1000, device=SECOND)
    seen = []
    for step in range(40):
        busy[step % 2] @ busy[step % 2]
        source += 1
        seen.append(target.sum())
        target.copy_(source, non_blocking=True)
    assert torch.stack(seen).tolist() == [1000 * step for step in range(40)]


def test_a_model_trains_across_devices():
    layers = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)]
    x = torch.randn(3, 4)
    expected = torch.autograd.grad(layers[1](layers[0](x)).square().sum(), layers[0].weight)[0]
    with no_host_calls():
        layers[1].to(1)(layers[0].to(0)(x.to(0)).to(1)).square().sum().backward()
    torch.testing.assert_close(layers[0].weight.grad, expected.to(0))


def test_each_device_has_its_own_generator():
    torch.manual_seed(1)
    first = torch.rand(5, device=FIRST)
    assert torch.npu.default_generators[1].get_offset() == 0
    assert torch.equal(torch.rand(5, device=SECOND).cpu(), first.cpu())
    assert torch.Generator(SECOND).device == SECOND


def test_each_device_has_its_own_memory_figures_and_limit():
    before = [torch.npu.memory_allocated(index) for index in range(2)]
    kept = torch.empty(1 << 20, dtype=torch.uint8, device=SECOND)
    assert [torch.npu.memory_allocated(i) - before[i] for i in range(2)] == [0, kept.numel()]
    torch.npu.set_per_process_memory_fraction(0.0, 1)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 26, device=SECOND)
        assert torch.npu.mem_get_info(1)[0] == 0
        assert torch.empty(1 << 26, device=FIRST).is_npu
    finally:
        torch.npu.set_per_process_memory_fraction(1.0, 1)


def test_an_error_stays_with_its_device():
    torch.ones(2, device=SECOND)[torch.tensor([5], device=SECOND)]
    torch.npu.synchronize(0)
    with pytest.raises(IndexError):
        torch.npu.synchronize(1)


def test_a_stream_brings_its_device_and_takes_it_away():
    side = torch.npu.Stream(1)
    with torch.npu.stream(side):
        assert (torch.npu.current_device(), torch.npu.current_stream()) == (1, side)
    assert torch.npu.current_device() == 0
    assert torch.npu.current_stream(1) == torch.npu.default_stream(1)


def test_a_saved_tensor_comes_back_to_its_device():
    file = io.BytesIO()
    torch.save(torch.ones(2, device=SECOND), file)
    assert torch.load(io.BytesIO(file.getvalue())).device == SECOND
    assert torch.load(io.BytesIO(file.getvalue()), {"npu:1": "npu:0"}).device == FIRST


def test_a_graph_keeps_to_its_device():
    x = torch.ones(50, device=SECOND)
    graph = torch.npu.NPUGraph()
    with torch.npu.device(1):
        assert_replay_is_eager(lambda: torch.dropout(x, 0.5, True).i0())
        with torch.npu.graph(graph):
            x += 1
            with pytest.raises(RuntimeError, match="one device"):
                x.to(0)
    graph.replay()
    assert x[0].item() == 2


@pytest.mark.usefixtures("fresh_dynamo")
def test_compiled_functions_run_on_either_device_and_on_both():
    def function(x):
        return (x * 2).sin() + torch.rand_like(x) * 0

    def crossing(x):
        return (x + 1).to(0) * 2, torch.ones(2, device=FIRST)

    x = torch.randn(6, device=SECOND)
    torch.testing.assert_close(torch.compile(function)(x), function(x))
    torch.testing.assert_close(torch.compile(crossing)(x), crossing(x))
