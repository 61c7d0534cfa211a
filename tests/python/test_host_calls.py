"""Ops with no native kernel, and tensors' life outside ops."""

import copy
import gc
import io
import pickle
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support import DTYPES, captured, no_host_calls, on_cpu, output_of, sample, with_gradients


def test_a_host_call_is_counted_listed_and_ordered(mode):
    x = torch.rand(200, 200)
    placed = x.npu()
    torch.npu.synchronize()
    before, listed = torch.npu.runtime_stats(), torch.npu.host_call_stats()
    result = (placed * 2).i0() + 1
    torch.npu.synchronize()
    after = torch.npu.runtime_stats()
    changes = {key: after[key] - before[key] for key in after}
    assert changes == {"launches": 2, "compiled_launches": 0, "host_calls": 1, "compilations": 0}
    assert torch.npu.host_call_stats()["aten::i0"] == listed.get("aten::i0", 0) + 1
    torch.testing.assert_close(result.cpu(), (x * 2).i0() + 1)


def test_the_detailed_list_gives_each_ops_time_and_reasons():
    def record(op):
        return torch.npu.host_call_stats(detailed=True).get(op, {"seconds": 0, "reasons": {}})

    x = torch.ones(2, 2, device="npu")
    graph, _ = captured(torch.mm, x.double(), x.double())
    for op, reason, call in [
        ("aten::i0", "no native kernel", x.i0),
        ("aten::exp", "dtype", x.cfloat().exp),
        ("aten::mm", "dtype", graph.replay),
        ("aten::exp", "layout", x.view(4, *[1] * 12).exp),
        ("aten::rrelu_with_noise", "arguments", lambda: F.rrelu(x, training=True)),
    ]:
        before = record(op)
        call()
        torch.npu.synchronize()
        after = record(op)
        assert Counter(after["reasons"]) - Counter(before["reasons"]) == {reason: 1}
        assert after["seconds"] > before["seconds"]
        assert after["calls"] == sum(after["reasons"].values()) == torch.npu.host_call_stats()[op]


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
    made = x.unique()
    assert torch.take(x, x[1 << 15 :], out=out) is out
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


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", [*MODULES, "others"])
@torch.no_grad()
def test_a_traced_module_follows_its_input(name):
    layers = [nn.Softplus(), nn.Upsample(scale_factor=2), nn.Flatten(2), nn.Conv1d(4, 2, 3)]
    module = (nn.Sequential(*layers) if name == "others" else MODULES[name]()).npu().eval()
    first, second = sample((2, 3, 4, 6, 5)).npu()
    torch.testing.assert_close(torch.jit.trace(module, first)(second), module(second))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("loss", [F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss])
def test_a_loss_adds_no_warning(loss, reduction, capfd):
    def function(x, y):
        out = loss(x := x.detach().requires_grad_(), y, reduction=reduction)
        return out.detach(), torch.autograd.grad(out.sum(), x)

    pair = sample((2, 4, 4))
    graph, replayed = captured(function, *pair.npu())
    graph.replay()
    torch.testing.assert_close(on_cpu([function(*pair.npu()), replayed]), [function(*pair)] * 2)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("replayed", [False, True])
def test_a_host_call_takes_a_long_list(replayed):
    """In quadratic time, this would outlast the test run."""
    parts = list(torch.arange(100_000, device="npu").cfloat().split(1))
    if replayed:
        graph, joined = captured(torch.cat, parts)
        graph.replay()
    else:
        joined = torch.cat(parts)
    assert torch.equal(joined.real.cpu(), torch.arange(100_000.0))


def test_a_custom_ops_kernel_may_make_its_result_on_the_device():
    @torch.library.custom_op("cairn_test::threes", mutates_args=(), device_types="cpu")
    def threes(x: torch.Tensor) -> torch.Tensor:
        return torch.full((1 << 20,), 3, device="npu")

    assert threes(torch.ones(1, device="npu")).sum().item() == 3 << 20


def test_deterministic_mode_fills_what_resizing_adds():
    torch.use_deterministic_algorithms(True)
    try:
        floats = torch.ones(2, device="npu").resize_(4)
        whole = torch.ones(1, dtype=torch.int8, device="npu").resize_as_(floats)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (str(floats.tolist()), whole.tolist()) == ("[1.0, 1.0, nan, nan]", [1, 127, 127, 127])


def test_no_call_keeps_the_gil_from_a_replayed_python_op():
    source = """
        import faulthandler, time, torch, torch_cairn
        faulthandler.dump_traceback_later(100, exit=True)

        @torch.library.custom_op("cairn_test::nap", mutates_args=["x"], device_types="cpu")
        def nap(x: torch.Tensor) -> None:
            time.sleep(0.1)

        x, graph = torch.ones(1 << 12, device="npu"), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            nap(x)
        storage = x.clone().untyped_storage()
        calls = [
            lambda: torch.UntypedStorage(2 << 30, device="npu"),
            lambda: storage.resize_(storage.nbytes() + 4),
            lambda: storage.fill_(1),
            lambda: storage.__setitem__(0, 1),
            lambda: torch.tensor([1.0], device="npu"),
        ]
        for call in calls:
            torch.npu.empty_cache()
            torch.empty(1 << 30, dtype=torch.uint8, device="npu")  # an idle segment to give back
            torch.npu.set_per_process_memory_fraction((5 << 29) / torch.npu.mem_get_info()[1])
            torch.npu.set_task_queue_enable(1)
            graph.replay()
            time.sleep(0.02)
            torch.npu.set_task_queue_enable(0)
            call()
        print("done")
    """
    assert output_of(source) == "done\n"
