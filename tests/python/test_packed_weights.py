"""optimize() packs weights where they lie, which nothing but their raw memory may show."""

import copy
import ctypes
import io

import pytest
import safetensors.torch
import torch
from torch import nn

import torch_cairn
from optimized import pair, reasons


def is_packed(weight, plain):
    torch.npu.synchronize()
    raw = ctypes.string_at(weight.data_ptr(), weight.nbytes)
    return raw != ctypes.string_at(plain.data_ptr(), plain.nbytes)


def run_alike(plain, fast, x, times=3):
    with torch.no_grad():
        expected = plain(x).cpu()
        for _ in range(times):
            assert torch.equal(fast(x).cpu(), expected)


def packed_pair(dtype=torch.float32):
    plain, fast = pair(nn.Linear(40, 100, dtype=dtype))
    x = torch.randn(2, 15, 40).to("npu", dtype)
    run_alike(plain, fast, x)
    assert is_packed(fast.weight, plain.weight)
    return plain, fast, x


def through_torch_save(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["weight"]


READS = {
    "cpu": lambda model: model.weight.cpu(),
    "item": lambda model: torch.tensor(model.weight[3, 5].item()),
    "short op": lambda model: model.weight[70] + 1,
    "host call": lambda model: model.weight.i0(),
    "embedding": lambda model: model.weight[torch.tensor([1, 99], device="npu")],
    "one row": lambda model: model(torch.ones(1, 40, device="npu")),
    "torch.save": through_torch_save,
    "safetensors": lambda model: safetensors.torch.load(safetensors.torch.save(model.state_dict()))[
        "weight"
    ],
    "storage": lambda model: torch.tensor(model.weight.untyped_storage().cpu().tolist()),
    "deepcopy": lambda model: copy.deepcopy(model).weight,
    "cast": lambda model: model.half().weight,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_sees_the_plain_weight(read):
    plain, fast, _ = packed_pair()
    with torch.no_grad():
        assert torch.equal(read(fast).cpu(), read(plain).cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_write_changes_just_its_elements_and_the_weight_is_packed_again(dtype):
    plain, fast, x = packed_pair(dtype)
    for model in (plain, fast):
        model.weight.data[3:70, 1] = 2
    run_alike(plain, fast, x, times=10)
    assert is_packed(fast.weight, plain.weight)
    assert torch.equal(fast.weight.cpu(), plain.weight.cpu())


def test_new_memory_under_the_same_graph_is_packed():
    plain, fast, x = packed_pair()
    for model in (plain, fast):
        model.weight.data = model.weight.data * 2
    run_alike(plain, fast, x, times=70)
    assert is_packed(fast.weight, plain.weight)


def test_a_weight_stays_plain_while_it_is_lent_out():
    plain, fast, x = packed_pair()
    capsule = fast.weight.detach().__dlpack__()
    run_alike(plain, fast, x, times=10)
    assert not is_packed(fast.weight, plain.weight)
    del capsule
    run_alike(plain, fast, x)
    assert is_packed(fast.weight, plain.weight)


def test_training_after_inference_takes_the_same_steps():
    plain, fast, x = packed_pair()
    for model in (plain, fast):
        with reasons():
            for _ in range(3):
                given = x.clone().requires_grad_()
                model(given).square().mean().backward()
                torch.optim.SGD(model.parameters(), lr=given.grad.abs().sum().item()).step()
    assert torch.equal(fast.weight.cpu(), plain.weight.cpu())


@pytest.mark.parametrize("is_in_function", [False, True])
def test_few_rows_pack_a_large_weight_and_give_the_same_bits_at_every_call(is_in_function):
    plain, fast = pair(nn.Linear(500, 300))
    run = torch_cairn.optimize(lambda x: fast(x)) if is_in_function else fast
    x = torch.randn(5, 500, device="npu")
    with torch.no_grad():
        first, *others = (run(x) for _ in range(4))
        torch.testing.assert_close(first, plain(x))
    assert all(torch.equal(own, first) for own in others)
    assert is_packed(fast.weight, plain.weight)


def test_a_tied_embedding_is_left_alone():
    model = nn.Sequential(nn.Embedding(100, 40), nn.Linear(40, 40), nn.Linear(40, 100))
    model[2].weight = model[0].weight
    plain, fast = pair(model)
    run_alike(plain, fast, torch.arange(30, device="npu"))
    assert is_packed(fast[1].weight, plain[1].weight)
    assert not is_packed(fast[2].weight, plain[2].weight)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolutions_give_the_same_bits_at_every_call(memory_format):
    layers = [nn.Conv2d(3, 64, 5, 2), nn.Conv2d(64, 150, 3, padding=1), nn.Conv2d(150, 208, 1)]
    layers += [nn.Conv2d(208, 16, 3, groups=2), nn.ConvTranspose2d(16, 8, 2, 2)]
    model = nn.Sequential(*layers).to(memory_format=memory_format).eval()
    x = torch.randn(1, 3, 60, 60)
    with torch.no_grad():
        expected = copy.deepcopy(model).double()(x.double())
        plain, fast = pair(model)
        results = [fast(x.npu()).cpu() for _ in range(4)]
    assert all(is_packed(fast[i].weight, plain[i].weight) for i in range(3))
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0].double(), expected, rtol=1e-4, atol=1e-5)
    assert all(map(torch.equal, fast.parameters(), plain.parameters()))
    assert not torch_cairn._C.set_optimizing(False)


def test_the_accuracy_checker_reads_the_plain_weight(monkeypatch, capfd):
    plain, fast = pair(nn.Sequential(nn.Linear(40, 100), nn.ReLU()))
    run_alike(plain, fast, torch.randn(30, 40, device="npu"))
    assert is_packed(fast[0].weight, plain[0].weight)
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY", "1")
    run_alike(plain, fast, torch.randn(32, 40, device="npu"), times=12)
    assert not is_packed(fast[0].weight, plain[0].weight)
    assert "FAILED" not in capfd.readouterr().out
