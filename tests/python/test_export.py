"""torch_cairn.export and torch_cairn.load."""

import collections
import copy
import functools
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors
import torch
from torch import nn

import torch_cairn
import triton_cairn
from support import output_of

Pair = collections.namedtuple("Pair", "low high")


class Function(nn.Module):
    """Its forward method is `function(self, x)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        return self.total.add_(x)

    def noise(self):
        return torch.rand_like(self.total)

    def reset(self):
        self.total.zero_()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def exported(path):
    def export_and_load(model, examples, **options):
        torch_cairn.export(model, examples, path, **options)
        return torch_cairn.load(path)

    return export_and_load


def rand(*shape):
    return torch.randn(*shape).npu()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def optimized_result(model, *args, **kwargs):
    model = torch_cairn.optimize(copy.deepcopy(model).npu())
    with torch.no_grad():
        return [model(*args, **kwargs) for _ in range(3)][-1]


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 32)).eval()


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_file_gives_the_bits_of_optimize_and_leaves_the_model_alone(exported, device):
    layers = [nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(2), nn.Linear(256, 8)).eval().to(device)
    places = [(own.device, own.data_ptr()) for own in model.state_dict().values()]
    loaded = exported(model, torch.zeros(1, 32, 32, 32))
    assert [(own.device, own.data_ptr()) for own in model.state_dict().values()] == places
    x = rand(1, 32, 32, 32)
    expected = optimized_result(model, x)
    assert_same(loaded(x), expected)
    assert_same(loaded(input=x.cpu()), expected.cpu())
    assert_same(loaded(x.mT.contiguous().mT), expected)


def test_inputs_and_outputs_take_their_names(exported):
    class Named(nn.Module):
        def forward(self, x, pair, scale=1, **extra):
            total = x + pair["a"] + pair["b"][1] + extra["bias"]
            return {"sum": total * scale, "parts": (x * 2, None, Pair(x - 1, x + 1))}

    x, a, b, bias = rand(4, 2)
    inputs = {"pair": {"a": a, "b": (7, b)}}
    with pytest.raises(TypeError, match="does not fit forward"):
        exported(Named(), {"x": x})
    loaded = exported(Named(), {"x": x, **inputs, "scale": 3, "bias": bias})
    (entry,) = loaded.entry_points
    assert entry.name == "forward"
    assert entry.inputs == dict.fromkeys(["x", "pair.a", "pair.b.1", "bias"], (x.dtype, (2,)))
    assert list(entry.outputs) == ["sum", "parts.0", "parts.2.low", "parts.2.high"]
    found = loaded(bias, inputs["pair"], 3, bias=x)
    assert_same(found, Named()(bias, inputs["pair"], 3, bias=x))
    assert_same(found["parts"][2].high, bias + 1)
    with pytest.raises(ValueError, match="scale=3"):
        loaded(x, **inputs, scale=4, bias=bias)


def test_every_output_gets_memory_of_its_own_and_inputs_are_not_written(exported):
    def results(self, x):
        made = x + 1
        return x, self.weight, made, made, made.T, made[1:], made[0].expand(4, 3), x.mul_(2)

    model = Function(results, weight=nn.Parameter(rand(2)))
    x = rand(2, 3)
    before = x.clone()
    loaded = exported(model, x)
    assert list(loaded.entry_points[0].outputs) == [f"output.{i}" for i in range(8)]
    found = loaded(x)
    assert_same(x, before)
    assert isinstance(found, tuple)
    assert_same(found, model(x))
    assert len({own.data_ptr() for own in found}) == 8


def test_tensors_may_be_empty(exported):
    model = Function(lambda _, x: (torch.cat([x, x.new_ones(1, 2)]), x[:0], x * 2))
    examples = [rand(0, 2), rand(1, 2)]
    loaded = exported(model, examples)
    assert_same([loaded(x) for x in examples], [model(x) for x in examples])


def test_pytorchs_transformer_layers_export(exported):
    model, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval().npu(), rand(1, 3, 8)
    torch.testing.assert_close(exported(model, x)(x), model(x))
    assert torch.backends.mha.get_fastpath_enabled()


def test_shapes_share_weights_and_tied_ones_are_saved_once(exported, path):
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50, bias=False))
    model[1].weight = model[0].weight
    examples = [torch.randint(50, (1, length)) for length in (1, 4, 4, 9)]
    loaded = exported(model, examples)
    assert [own.outputs["output"][1][1] for own in loaded.entry_points] == [1, 4, 9]
    for ids in examples:
        torch.testing.assert_close(loaded(ids), model(ids))
    with safetensors.safe_open(path, "pt") as file:
        assert {*file.keys()} - {"cairn.table", "cairn.checksums"} == {"0.weight"}
        assert_same(file.get_tensor("0.weight"), model[0].weight.data)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_state_and_the_generator_last_between_calls_in_each_session(exported, device):
    model, x = Counter().to(device), torch.ones(3)
    generator = torch.npu.get_rng_state()
    first = exported(model, x, methods={"noise": (), "reset": ()})
    assert model.total.tolist() == [1, 1, 1]
    assert torch.equal(torch.npu.get_rng_state(), generator)
    assert [first(x)[0].item() for _ in range(3)] == [2, 3, 4]
    second = first.session()
    assert first.reset() is None
    assert (first(x)[0].item(), second(x)[0].item()) == (1, 2)
    draws = [torch.rand(3, device="npu") for _ in range(2)]
    assert_same([first.noise(), first.noise(), second.noise()], [*draws, draws[0]])
    torch.manual_seed(5)
    assert_same(first.session(seed=5).noise(), torch.rand(3, device="npu"))


def test_writes_that_autograd_does_not_see_are_undone_too(exported):
    model = nn.Sequential(nn.BatchNorm1d(4), Function(lambda self, x: x * self.w.data.mul_(2)))
    model[1].w = nn.Parameter(torch.ones(4))
    before = copy.deepcopy(model.npu().state_dict())
    x = rand(5, 4)
    loaded = exported(model, x)
    assert_same(model.state_dict(), before)
    assert_same([loaded(x), loaded(x)], [model(x), model(x)])


def test_state_that_runs_out_during_the_check_is_no_fault(exported):
    def append(self, x):
        self.log.index_copy_(0, self.at, x)
        self.at += 1
        return self.log.sum()

    model = Function(append, log=torch.zeros(1).npu(), at=torch.zeros(1).long().npu())
    assert exported(model, rand(1))(torch.ones(1)).item() == 1
    assert (model.log.item(), model.at.item()) == (0, 0)


def test_threads_share_a_loaded_model(exported):
    loaded = exported(Counter(), torch.ones(3))

    def count(_):
        with torch.npu.stream(torch.npu.Stream()):
            return [loaded(torch.ones(3))[0].item() for _ in range(25)]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(itertools.chain(*pool.map(count, range(4)))) == list(range(2, 102))


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_quantised_and_optimised_model_stays_packed(exported, path, device):
    model = torch_cairn.optimize(torch_cairn.quantize(mlp(), "int4")).to(device)
    x = rand(3, 64)
    assert_same(exported(model, x)(x), optimized_result(model, x))
    assert model[0].weight.device.type == model[0].weight.packed.device.type == device
    with safetensors.safe_open(path, "pt") as file:
        assert_same(file.get_tensor("0.weight"), model[0].weight.packed.cpu())


def test_code_for_the_cpu_and_constants_made_in_a_call_work(exported):
    def shift(self, x):
        return (x + self.table + torch.arange(3) + torch.tensor([1.0, 2, 3]))[[2, 0]]

    model, x = Function(shift, table=torch.randn(3), lock=threading.Lock()), torch.randn(3)
    assert_same(exported(model, torch.zeros(3))(x), model(x))
    assert model.table.is_cpu

    model = Function(lambda self, x: self.view.add_(x).sum() + self.whole)
    model.register_buffer("whole", torch.zeros(4))
    model.view = model.whole[1:]
    assert exported(model, x)(torch.ones(3)).tolist() == [3, 4, 4, 4]


def test_a_model_may_cache_constants_and_keep_results_that_it_never_reads(exported):
    @functools.cache
    def ramp():
        return torch.arange(3.0, device="npu")

    def keep(self, x):
        if self.table is None:
            self.table = torch.full((3,), 2.0, device=x.device)
        self.last = self.layer(x) * self.table + ramp()
        return self.last

    with pytest.warns(FutureWarning):
        model = Function(keep, table=None, layer=nn.utils.weight_norm(nn.Linear(3, 3).npu()))
    loaded, x = exported(model, rand(3)), rand(3)
    assert (model.table, hasattr(model, "last")) == (None, False)
    assert ramp().tolist() == [0, 1, 2]
    assert_same(loaded(x), model(x))


def test_a_cached_tensor_that_is_returned_gets_its_values(exported):
    ramp = functools.cache(lambda: torch.arange(3.0, device="npu") + 7)
    loaded = exported(Function(lambda _, x: ramp()), rand(1))
    assert loaded(rand(1)).tolist() == ramp().tolist() == [7, 8, 9]


def count_calls(self, x):
    self.n += 1
    return x * (self.n > 100)


def rebind(self, x):
    self.h = self.h + x
    return self.h


def start_from_none(self, x):
    self.none = x * 2 if self.none is None else self.none + x
    return self.none


def allocate_late(self, x):
    if self.none is None:
        self.none = torch.zeros_like(x)
    return self.none.add_(x)


def keep_the_first(self, x):
    if self.none is None:
        self.none = x.clone()
    return self.none + x


def append(self, x):
    self.seen.append(x)
    return x + 1


def catch(self, x):
    try:
        return x * x[0].item()
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x.polygamma(2), r"aten::polygamma.* is a host call.*test_export.py:\d+"),
        (lambda _, x: x * x[0].item(), r"item\(\).*test_export.py:\d+"),
        (lambda _, x: x if x.sum() > 0 else -x, r"item\(\).*test_export.py:\d+.*x.sum"),
        (lambda _, x: x[x > 0], r"aten::index.*depend on the data.*test_export.py:\d+"),
        (lambda _, x: x * x.tolist()[0], r"test_export.py:\d+"),
        (lambda _, x: x + torch.rand(3).npu(), "random numbers on the CPU"),
        (lambda _, x: x + torch.npu.is_current_stream_capturing(), "disagrees.*'output'"),
        (lambda _, x: x + torch.manual_seed(1).initial_seed(), "seeds a generator"),
        (catch, "catches the error"),
        (count_calls, "state in Python.*Function.n"),
        (rebind, "state in Python.*Function.h"),
        (start_from_none, "state in Python.*Function.none"),
        (append, "state in Python.*list"),
        (allocate_late, "only its first call makes"),
        (keep_the_first, "disagrees"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_and_nothing_is_lost(path, function, message):
    model = Function(function, n=0, h=torch.zeros(3).npu(), none=None, seen=[])
    path.write_bytes(b"old")
    with pytest.raises(RuntimeError, match=f"(?s)cannot export Function: .*{message}"):
        torch_cairn.export(model, torch.zeros(3), path)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"old")
    assert (model.n, model.h.tolist(), model.none, model.seen) == (0, [0, 0, 0], None, [])


@pytest.mark.skipif(not triton_cairn.is_supported(), reason="needs Triton")
def test_a_triton_kernel_is_refused(path):
    import triton

    @triton.jit
    def idle(x):
        pass

    with pytest.raises(RuntimeError, match=r"(?s)idle is a Triton kernel.*test_export.py:\d+"):
        torch_cairn.export(Function(lambda _, x: (idle[(1,)](x), x)[1]), rand(1), path)


def test_bad_arguments_get_clear_errors(exported, path):
    model, x = mlp(), rand(1, 64)
    for error, message, examples, methods in [
        (ValueError, "nothing to export", None, None),
        (ValueError, "is empty", [], None),
        (TypeError, "an example is", "text", None),
        (ValueError, "no method 'step'", x, {"step": x}),
        (ValueError, "complex64", x.to(torch.complex64), None),
        (RuntimeError, "shapes cannot be multiplied", rand(1, 5), None),
    ]:
        with pytest.raises(error, match=message):
            torch_cairn.export(model, examples, path, methods=methods)
    with pytest.raises(FileNotFoundError):
        torch_cairn.export(model, x, path / "missing")
    with pytest.raises(FileNotFoundError):
        torch_cairn.load(path)
    loaded = exported(model, x)
    for args, kwargs in [((x[0],), {}), ((x.double(),), {}), ((), {"y": x}), ((), {}), ((1,), {})]:
        with pytest.raises(ValueError, match="input"):
            loaded(*args, **kwargs)
    with pytest.raises(AttributeError, match="forward"):
        loaded.step(x)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=path.name):
        torch_cairn.load(str(path))


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_decoder_exports_with_a_static_cache_and_not_with_a_dynamic_one(exported, transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=40, num_hidden_layers=1, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval().npu(), torch.randint(40, (1, 3)).npu()
    with torch.no_grad():
        expected = model(ids).logits
    found = exported(model, ids)(ids)
    assert list(found) == ["logits"]
    torch.testing.assert_close(found.logits, expected)

    cache = transformers.StaticCache(config, max_cache_len=4)
    cache.early_initialization(1, 2, 16, torch.float32, ids.device)
    step = exported(model, {"input_ids": ids[:, :1], "past_key_values": cache})
    steps = [step(own).logits for own in ids.split(1, dim=1)]
    torch.testing.assert_close(torch.cat(steps, dim=1), expected)

    cache = transformers.DynamicCache(config=config)
    with pytest.raises(RuntimeError, match="state in Python"):
        exported(model, {"input_ids": ids[:, :1], "past_key_values": cache})
    assert cache.get_seq_length() == 0


def test_export_and_load_keep_to_a_ram_budget(exported, placement):
    model, x = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(6)]), rand(2, 1024)
    expected = optimized_result(model, x)
    placement.configure(ram="16M")
    assert_same(exported(model, x)(x), expected)


def test_the_interpreter_gives_the_same_bits(exported, path):
    x = torch.arange(128.0).view(2, 64) / 64
    source = f"""
        import torch, torch_cairn
        print(torch_cairn.load({str(path)!r})(torch.arange(128.0).view(2, 64) / 64).tolist())
        assert torch_cairn._C.runtime_counts()["compiled_launches"] == 0
    """
    expected = exported(mlp(), x)(x).tolist()
    assert output_of(source, CAIRN_CC="none").strip() == str(expected)
