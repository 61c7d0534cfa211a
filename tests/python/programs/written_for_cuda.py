"""Tests of transfer_to_npu, which changes the process for good."""

import io
import pickle

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from torch_npu.contrib import transfer_to_npu  # noqa: F401


def saved(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return io.BytesIO(file.getvalue())


def under_a_default_device():
    with torch.device("cuda"):
        return torch.nn.Linear(2, 2).weight


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).cuda(0, non_blocking=True),
        lambda: torch.ones(2).to("cuda:0", torch.float16),
        lambda: torch.ones(2).to(device=torch.device("cuda")),
        lambda: torch.ones(2).new_zeros(3, device="cuda"),
        lambda: torch.tensor([1.0], device="cuda"),
        lambda: torch.randn_like(torch.ones(2), device="cuda"),
        lambda: torch.rand(2, device="cuda", generator=torch.Generator("cuda")),
        lambda: torch.nn.Linear(2, 2).cuda().weight,
        lambda: torch.nn.Linear(2, 2).to("cuda").weight,
        lambda: torch.nn.Linear(2, 2, device="cuda").weight,
        lambda: torch.load(saved(torch.ones(2)), map_location="cuda"),
        lambda: torch.load(saved(torch.ones(2)), map_location=lambda storage, _: storage.cuda(0)),
        under_a_default_device,
        lambda: torch.cuda.FloatTensor([1, 2]),
        lambda: torch.ones(2).type(torch.cuda.HalfTensor),
        lambda: torch.ones(2).type("torch.cuda.LongTensor"),
        lambda: torch.nn.LazyLinear(2).to("cuda").weight,
    ],
)
def test_cuda_means_npu(make):
    assert make().device == torch.device("npu:0")
    assert make().is_cuda


def test_the_cpu_is_left_alone():
    assert not torch.ones(2).is_cuda
    assert isinstance(torch.Generator(), torch.Generator)
    assert torch.ones(2).to(torch.int64).device.type == "cpu"


def test_submodules_and_saved_names_are_redirected_too():
    assert torch.equal(torch.cuda.random.get_rng_state(), torch.npu.get_rng_state())
    kept = torch.ones(9, device="cuda")
    assert torch.cuda.memory.memory_allocated() == torch.npu.memory_allocated() > 0
    assert torch.load(saved(kept), map_location={"cuda:0": "cpu"}).device.type == "cpu"
    assert torch.cuda.get_device_capability() < (1, 0)
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros


@pytest.mark.parametrize(
    "call", [lambda: torch.cuda.list_gpu_processes(), lambda: torch.cuda.current_blas_handle()]
)
def test_what_has_no_twin_says_so(call):
    with pytest.raises(NotImplementedError, match="no twin"):
        call()


def test_the_modules_calls_reach_the_npu():
    assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 1)
    torch.cuda.set_device("cuda:0")
    torch.cuda.manual_seed(4)
    assert torch.npu.initial_seed() == 4
    side = torch.cuda.Stream(torch.device("cuda"))
    with torch.cuda.device("cuda:0"), torch.cuda.stream(side):
        assert torch.npu.current_stream() == side
        kept = torch.ones(1000, device="cuda")
    torch.cuda.synchronize("cuda")
    assert torch.cuda.memory_allocated() == torch.npu.memory_allocated() >= kept.nbytes


def test_events_and_ranges_reach_the_npu():
    start, end = torch.Event("cuda", enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.current_stream().record_event(start)
    kinds = torch.profiler.ProfilerActivity
    with (
        torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as recorded,
        torch.cuda.nvtx.range("step {}", 1),
    ):
        end.record()
    assert start.elapsed_time(end) > 0
    assert isinstance(end, torch.Event)
    made = (
        torch.Event(device=torch.device("cuda")),
        torch.Stream("cuda"),
        torch.UntypedStorage(4, device="cuda"),
    )
    assert {own.device.type for own in made} == {"npu"}
    assert kinds.PrivateUse1 in recorded.activities
    assert "step 1" in {event.key for event in recorded.key_averages()}


def test_a_training_step_with_mixed_precision_and_a_graph():
    model, x = torch.nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda")
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cuda", 4.0)
    before = model.weight.detach().clone()
    for context in (torch.autocast("cuda"), torch.cuda.amp.autocast()):
        with context:
            out = model(x)
        assert out.dtype == torch.float16
        scaler.scale(out.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert not torch.equal(model.weight, before)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
    graph.replay()
    assert x[0, 0].item() == 2


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_compiled_function_may_name_cuda():
    def function(x):
        x = x + torch.cuda.get_device_capability()[0]
        return (x + torch.ones(3, device="cuda")).to("cuda").sin() * torch.cuda.is_available()

    x = torch.randn(3).cuda()
    torch.testing.assert_close(torch.compile(function)(x), function(x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript_still_knows_the_factories():
    def function(x):
        return x + torch.ones_like(x)

    assert torch.jit.script(function)(torch.ones(1).cuda()).item() == 2


def test_nccl_means_hccl(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert torch.distributed.get_backend() == "hccl"
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda(), [0])
        model(torch.ones(1, 2).cuda()).sum().backward()
        assert model.module.bias.grad.tolist() == [1, 1]
        assert init_device_mesh("cuda", (1,)).device_type == "npu"
        from torch.distributed.fsdp import FullyShardedDataParallel

        sharded = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("cuda", 0))
        assert sharded(torch.ones(1, 2).cuda()).is_npu
        assert torch.npu.amp.sharded_grad_scaler.ShardedGradScaler(4.0).scale(
            torch.ones(1).cuda()
        ).tolist() == [4]
    finally:
        torch.distributed.destroy_process_group()
