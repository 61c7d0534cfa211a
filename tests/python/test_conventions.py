"""What PyTorch's own features expect of a device."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy
import pytest
import torch
from torch.utils import dlpack

from support import assert_replay_is_eager, no_host_calls, on_cpu, on_npu


@pytest.mark.parametrize(
    "make", [lambda **o: torch.amp.GradScaler("npu", **o), torch.npu.amp.GradScaler]
)
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_step_that_overflows(make, fused):
    weight = torch.nn.Parameter(torch.ones(1, 4, device="npu"))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.5, fused=fused), make(init_scale=2.0**16)
    seen = []
    for _ in range(2):
        with torch.npu.amp.autocast():
            out = torch.nn.functional.linear(torch.ones(1, 4, device="npu"), weight)
        assert out.dtype == torch.float16
        optimizer.zero_grad()
        scaler.scale(out.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append((weight[0, 0].item(), scaler.get_scale()))
    assert seen == [(1.0, 2.0**15), (0.5, 2.0**15)]


def test_a_static_scaler_keeps_its_scale():
    weight = torch.nn.Parameter(torch.ones(2, device="npu"))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.npu.amp.GradScaler(8, dynamic=False)
    scaler.scale((weight * torch.inf).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([1, 1], 8)


def test_torch_accelerator_is_the_npu():
    accelerator = torch.accelerator
    assert (accelerator.current_accelerator().type, accelerator.device_count()) == ("npu", 1)
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    tensor = torch.zeros(1 << 20, dtype=torch.uint8).to(0)
    assert tensor.device == torch.device("npu:0")
    del tensor
    assert accelerator.max_memory_allocated() - before == 1 << 20
    accelerator.empty_cache()
    free, total = accelerator.get_memory_info()
    assert 0 < free <= total - accelerator.memory_reserved()


@pytest.mark.parametrize("export", [lambda tensor: tensor, dlpack.to_dlpack])
def test_a_dlpack_round_trip_shares_memory_and_stays_native(export):
    whole = torch.arange(24.0, device="npu").view(4, 6)
    shared = torch.from_dlpack(export(whole[1:, ::2]))
    assert (shared.device, shared.stride()) == (whole.device, (6, 2))
    with no_host_calls():
        shared.neg_()
    assert whole[1].tolist() == [-6, 7, -8, 9, -10, 11]
    del whole
    torch.full((4, 6), 99.0, device="npu")
    assert shared[2].tolist() == [-18, -20, -22]
    assert_replay_is_eager(lambda: shared.i0() + shared)


def test_dlpack_copies_to_and_from_numpy():
    array = numpy.arange(6, dtype=numpy.float32)
    tensor = torch.from_dlpack(array, device="npu")
    assert tensor.is_npu
    assert numpy.from_dlpack(tensor * 2, device="cpu").tolist() == (array * 2).tolist()
    apart = torch.from_dlpack(tensor, copy=True).zero_()
    assert (apart.sum().item(), tensor.sum().item()) == (0, 15)
    with pytest.raises((BufferError, RuntimeError), match="device"):
        numpy.from_dlpack(tensor)
    with pytest.raises(BufferError, match="gradient"):
        torch.from_dlpack(tensor.requires_grad_())


def test_an_exported_tensor_is_written_and_stays_in_ram(placement):
    tensor = torch.ones(1 << 20, device="npu")
    placement.demote(tensor, placement.Tier.DISK)
    capsule = tensor.__dlpack__()
    assert placement.tier_of(tensor) == placement.Tier.RAM_HOT
    with pytest.raises(RuntimeError, match="using the tensor"):
        placement.demote(tensor, placement.Tier.DISK)
    del capsule
    placement.demote(tensor, placement.Tier.DISK)


@pytest.mark.parametrize("clone", [lambda tree: pickle.loads(pickle.dumps(tree)), copy.deepcopy])
def test_tensors_modules_and_generators_are_pickled(clone):
    generator = torch.Generator("npu").manual_seed(5)
    torch.rand(3, generator=generator, device="npu")
    view = torch.arange(12, device="npu").bfloat16().view(3, 4)[1:, 1]
    layer = torch.nn.Linear(2, 3).npu()
    own_view, own_layer, own_generator = clone([view, layer, generator])
    torch.testing.assert_close([own_view, own_layer.weight], [view, layer.weight])
    assert own_layer.weight.requires_grad
    draws = [torch.rand(3, generator=own, device="npu") for own in (generator, own_generator)]
    assert torch.equal(*draws)


def test_another_process_cannot_be_sent_a_tensor():
    with pytest.raises(NotImplementedError, match="between processes"):
        ForkingPickler.dumps(torch.ones(2, device="npu"))


def test_pytorchs_profiler_has_device_times():
    x = torch.randn(200, 200, device="npu")
    with torch.autograd.profiler.profile(use_device="npu") as recorded:
        x @ x
    (product,) = (row for row in recorded.key_averages() if row.key == "aten::mm")
    assert product.device_time_total > 0


def loss(weight, x):
    return torch.nn.functional.layer_norm((x @ weight).tanh(), [3]).i0().softmax(-1)[..., 0].sum()


@pytest.mark.parametrize(
    "function",
    [
        torch.func.grad(loss),
        torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0)),
        torch.func.jacfwd(loss),
        torch.func.hessian(loss),
        torch.func.functionalize(lambda weight, x: x.clone()[0].mul_(2) @ weight),
        lambda weight, x: torch.func.jvp(loss, (weight, x), (weight, x)),
    ],
)
def test_function_transforms_match_the_cpu(function):
    arguments = torch.randn(4, 3, dtype=torch.float64), torch.randn(5, 4, dtype=torch.float64)
    torch.testing.assert_close(on_cpu(function(*on_npu(arguments))), function(*arguments))


def test_a_cards_switches_are_taken_or_named():
    torch.npu.config.allow_internal_format = False
    torch.npu.set_compile_mode(jit_compile=False)
    with pytest.warns(UserWarning, match="no jit_compile"):
        torch.npu.set_compile_mode(jit_compile=True)
    with pytest.raises(AttributeError):
        torch.npu.config.allow_everything = True
    with pytest.raises(AttributeError, match="Cairn does not provide"):
        torch.npu.set_aoe("dumps")
