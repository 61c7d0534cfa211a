"""Ops with no native kernel, and tensors' life outside ops."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn

from support import DTYPES, no_host_calls, on_cpu, sample, with_gradients


def test_a_host_call_is_counted_listed_and_ordered(mode):
    x = torch.rand(200, 200)
    placed = x.npu()
    torch.npu.synchronize()
    before, listed = torch.npu.runtime_stats(), torch.npu.host_call_stats()
    result = (placed * 2).atan() + 1
    torch.npu.synchronize()
    after = torch.npu.runtime_stats()
    changes = {key: after[key] - before[key] for key in after}
    assert changes == {"launches": 2, "compiled_launches": 0, "host_calls": 1, "compilations": 0}
    assert torch.npu.host_call_stats()["aten::atan"] == listed.get("aten::atan", 0) + 1
    torch.testing.assert_close(result.cpu(), (x * 2).atan() + 1)


def test_a_cpu_kernel_works_on_the_devices_own_memory():
    seen = []

    @torch.library.custom_op("cairn_test::double_", mutates_args=["x"], device_types="cpu")
    def double_(x: torch.Tensor) -> None:
        seen.append((x.device.type, x.data_ptr(), x.stride()))
        x.mul_(2)

    whole = torch.ones(4, 6, device="npu")
    double_(whole[1:, ::2])
    assert seen == [("cpu", whole[1:].data_ptr(), (6, 2))]
    assert whole.sum().item() == 24 + 9


def test_outputs_end_up_in_the_devices_blocks():
    x = torch.arange(1 << 16, device="npu")
    out = x.new_empty(0)
    gc.collect()
    before = torch.npu.memory_allocated()
    made = x.nonzero()
    assert torch.masked_select(x, x >= 1 << 15, out=out) is out
    assert torch.npu.memory_allocated() - before == (1 << 19) + (1 << 18)
    assert (made.sum().item(), out[0].item()) == (x.sum().item(), 1 << 15)


def test_what_cairn_cannot_express_still_works():
    def run(x, deep):
        z = torch.view_as_complex(x)
        return (
            (z * z.conj()).imag,
            z.conj().imag + 1,
            torch.fft.fft(z),
            deep * 2,
            x.double() @ x.double().t(),
        )

    arguments = sample((5, 2)), sample((2,) + (1,) * 13 + (3,))
    torch.testing.assert_close(on_cpu(run(*(a.npu() for a in arguments))), run(*arguments))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(5, 7, num_layers=2, bidirectional=True)

    def forward(self, x):
        return self.layer(x[0])[0]


MODULES = {
    "conv": lambda: nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.MaxPool2d(2)),
    "transposed": lambda: nn.Sequential(nn.ConvTranspose2d(4, 4, 2), nn.GroupNorm(2, 4)),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "rnn": lambda: Recurrent(nn.RNN),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules_train(name):
    module, x = MODULES[name](), sample((3, 4, 6, 5))
    placed = copy.deepcopy(module).npu()
    actual, expected = with_gradients(placed)(x.npu()), with_gradients(module)(x)
    torch.testing.assert_close(on_cpu(actual), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(on_cpu(dict(placed.state_dict())), dict(module.state_dict()))
    with torch.inference_mode():
        torch.testing.assert_close(
            placed.eval()(x.npu()).cpu(), module.eval()(x), atol=1e-4, rtol=1e-4
        )


@torch.no_grad()
def test_a_transformer_encoder_evaluates_a_padded_batch():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    expected = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    placed = nn.TransformerEncoder(layer, 2).npu().eval()
    x, padding = sample((2, 5, 16)), torch.arange(5) >= torch.tensor([[3], [4]])
    actual = placed(x.npu(), src_key_padding_mask=padding.npu())
    torch.testing.assert_close(actual.cpu(), expected(x, src_key_padding_mask=padding))


def test_moving_a_model_keeps_weights_tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    weight = model[1].weight = model[0].weight
    for device in ("npu", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert weight.device.type == device


def test_resizing_keeps_the_contents():
    x = torch.arange(6, device="npu")
    view = x[2:]
    x.resize_(100_000)
    assert x[:6].tolist() == list(range(6))
    assert view.tolist() == [2, 3, 4, 5]
    x.untyped_storage().resize_(16)
    assert x.new_empty(0).set_(x.untyped_storage()).tolist() == [0, 1]


def test_weights_at_odd_addresses_move_natively():
    odd = torch.frombuffer(bytearray(range(41)), dtype=torch.int32, offset=1)
    with no_host_calls():
        assert odd.npu().tolist() == odd.tolist()


def test_save_and_load_keep_values_devices_and_sharing():
    whole = torch.randn(4, 5, device="npu")
    tensors = [
        whole,
        whole[1:, ::2],
        *(sample((7,), dtype).npu() for dtype in DTYPES),
        whole.cfloat(),
    ]
    file = io.BytesIO()
    torch.save(tensors, file)
    for location, device in [(None, "npu:0"), ("cpu", "cpu"), ("npu", "npu:0")]:
        file.seek(0)
        loaded = torch.load(file, map_location=location)
        assert {str(tensor.device) for tensor in loaded} == {device}
        assert loaded[0].untyped_storage().data_ptr() == loaded[1].untyped_storage().data_ptr()
        torch.testing.assert_close(on_cpu(loaded), on_cpu(tensors), rtol=0, atol=0)
    assert torch.equal(pickle.loads(pickle.dumps(whole)), whole)
