"""`torch_cairn.quantize`, against float models that hold the same values."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from quantized_models import (
    OPTIONS,
    assert_state_is,
    float_twin,
    language_model,
    logits,
    quantized_names,
    snapshot,
    tokens,
    values_of,
)
from quantized_reference import relative_error
from support import assert_replay_is_eager, assert_same_bits, no_host_calls
from torch_cairn import quantize
from torch_cairn._quantization import QuantizedWeight, packing

ROUNDING = 0.02  # of the activations, through a few layers


def mlp():
    return nn.Sequential(nn.Linear(70, 33), nn.Tanh(), nn.Linear(33, 5))


def with_twin(model, format="int4", **options):
    quantized = quantize(copy.deepcopy(model).npu(), format, **options)
    return quantized, float_twin(quantized, model)


@pytest.fixture
def no_widening(monkeypatch):
    monkeypatch.setattr(QuantizedWeight, "dequantize", lambda _: pytest.fail("a weight is widened"))


@pytest.mark.parametrize(("format", "bits", "error"), [("int4", 4.625, 0.09), ("int8", 8.5, 0.007)])
def test_a_weight_shrinks_and_stays_close(format, bits, error):
    layer = nn.Linear(256, 64)
    before = nn.init.normal_(layer.weight).detach()
    assert quantize(layer, format) is layer
    assert layer.state_dict()["weight"].nbytes * 8 == bits * before.numel()
    assert 0 < relative_error(values_of(layer.weight), before) < error
    assert (type(layer), layer.weight.shape, layer.weight.dtype) == (
        nn.Linear,
        before.shape,
        before.dtype,
    )


@pytest.mark.parametrize("width", [1, 31, 33, 576])
def test_any_width_works_before_or_after_the_move(width, no_widening):
    model, x = nn.Sequential(nn.Linear(width, 17), nn.Linear(17, 1)), torch.randn(2, 9, width)
    after, twin = with_twin(model, "int8")
    before = quantize(model, "int8")
    on_cpu = before(x)
    assert relative_error(on_cpu, twin(x)) < ROUNDING
    assert_same_bits([before.npu()(x.npu()), after(x.npu())], [on_cpu, on_cpu])


def test_bands_give_the_same_bytes_as_the_whole(monkeypatch):
    monkeypatch.setattr(packing, "BAND", 32 * 70)
    layer = nn.Linear(70, 100)
    values = layer.weight.detach()
    weight = quantize(layer, "int4").weight
    assert torch.equal(weight.packed, torch.ops.cairn.quantize(values, weight.format))


@pytest.mark.parametrize("kind", OPTIONS)
def test_language_models_run_on_the_kernels(transformers, kind, no_widening):
    model, twin = with_twin(language_model(transformers, kind))
    left = {name for name, own in model.named_parameters() if own.dim() > 1}
    left -= quantized_names(model)
    assert all(any(word in name for word in ("wpe", "router", "gate.", "bias")) for name in left)
    assert relative_error(logits(model), logits(twin)) < ROUNDING


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_give_results_and_gradients_in_each_implementation(
    transformers, kind, implementation
):
    def run(model):
        model.set_experts_implementation(implementation)
        x = hidden.to(model.device, copy=True).requires_grad_()
        out = model.model.layers[0].mlp.experts(x, ids.to(x.device), shares.to(x.device))
        return out, torch.autograd.grad(out.square().sum(), x)[0]

    hidden, shares = torch.randn(5, 72), torch.rand(5, 2)
    ids = torch.tensor([[0, 3], [3, 1], [0, 1], [1, 0], [3, 0]])
    model, twin = with_twin(language_model(transformers, kind))
    for actual, expected in zip(run(model), run(twin), strict=True):
        assert relative_error(actual, expected) < ROUNDING


def test_encoder_decoders_generate(transformers):
    t5 = transformers.T5Config(
        vocab_size=90, d_model=40, d_kv=8, d_ff=50, num_layers=1, decoder_start_token_id=0
    )
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 50, "decoder_ffn_dim": 50}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 0)
    whisper = transformers.WhisperConfig(
        vocab_size=90, d_model=48, max_source_positions=8, eos_token_id=1, **sizes, **ids
    )
    for original, source in [
        (transformers.T5ForConditionalGeneration(t5), tokens("cpu")),
        (transformers.WhisperForConditionalGeneration(whisper), torch.randn(2, 80, 16)),
    ]:
        model, twin = with_twin(original.eval())
        assert not any("position" in name or "relative" in name for name in quantized_names(model))
        actual = model(source.npu(), decoder_input_ids=tokens()).logits
        expected = twin(source, decoder_input_ids=tokens("cpu")).logits
        assert relative_error(actual, expected) < ROUNDING
        assert len(model.generate(source.npu(), max_new_tokens=2)) == 2


def test_a_tied_head_shares_six_bits_through_moves_casts_and_copies(transformers):
    model = quantize(language_model(transformers), "int4")
    model.tie_weights()
    file = io.BytesIO()
    torch.save(model.npu().half(), file)
    file.seek(0)
    for own in (model, copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert own.lm_head.weight is own.model.embed_tokens.weight
        assert (own.lm_head.weight.format.bits, own.dtype) == (6, torch.float16)
        assert own.model.layers[0].mlp.up_proj.weight.format.bits == 4
        assert_same_bits(logits(own), logits(model))
        assert_state_is(own, snapshot(model))
    assert copy.deepcopy(model).lm_head.weight.packed is not model.lm_head.weight.packed


def test_an_untied_head_takes_six_bits_and_its_embedding_four(transformers):
    model = quantize(language_model(transformers, tie_word_embeddings=False), "int4")
    assert [own.weight.format.bits for own in (model.lm_head, model.model.embed_tokens)] == [6, 4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_keeps_the_bytes(dtype):
    model, twin = with_twin(mlp())
    packed, x = model[0].weight.packed.clone(), torch.randn(4, 70)
    out = model.to(dtype)(x.to("npu", dtype))
    assert (out.dtype, model[0].weight.dtype) == (dtype, dtype)
    assert relative_error(out, twin(x)) < ROUNDING
    assert torch.equal(model.float()[0].weight.packed, packed)


def test_autocast_sets_the_dtype_of_the_result():
    model, twin = with_twin(mlp())
    x = torch.randn(4, 70)
    with torch.autocast("npu", torch.bfloat16):
        out = model(x.npu())
    assert out.dtype == torch.bfloat16
    assert relative_error(out, twin(x)) < ROUNDING


def test_embeddings_keep_their_padding_and_refuse_a_bad_index():
    model, twin = with_twin(nn.Embedding(50, 40, padding_idx=3))
    ids = torch.tensor([[3, 49], [0, 7]])
    torch.testing.assert_close(model(ids.npu()).cpu(), twin(ids))
    assert not model(ids.npu())[0, 0].any()
    with pytest.raises(IndexError):
        model(torch.tensor([50], device="npu")).cpu()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_pytorchs_transformer_reads_weights_directly(mode, no_widening):
    model, twin = with_twin(nn.Transformer(48, 4, 1, 1, 50, batch_first=True).eval())
    source, target = torch.randn(2, 5, 48), torch.randn(2, 3, 48)
    assert "decoder.layers.0.multihead_attn.in_proj_weight" in quantized_names(model)
    with mode():
        assert relative_error(model(source.npu(), target.npu()), twin(source, target)) < ROUNDING


READS = {
    "arithmetic": lambda w: 2 * w + w.sum(0),
    "norm": lambda w: F.normalize(w),
    "rows": lambda w: torch.cat([w[3:7], w[16:19], w[-1][None], w[::5], w[9:2]]),
    "columns": lambda w: w[:, 5:9] + w.T[3:7].T + w.T[:, 2:6].sum(),
    "picks": lambda w: w[torch.tensor([-1, 4], device=w.device)] + w[[0, 2]],
    "splits": lambda w: torch.cat([*w.chunk(3), *w.split([16, 17])]),
    "reshapes": lambda w: w.view(-1) + w.T.reshape(-1) + w.T.contiguous().view(-1),
    "left factor": lambda w: w @ torch.ones(70, 2, device=w.device),
    "both factors": lambda w: F.linear(w, w),
    "einsum": lambda w: torch.einsum("nk,mk->nm", w, w),
    "copies": lambda w: torch.zeros_like(w).copy_(w) + w.clone() + w.data + w.to(torch.int32),
    "text": lambda w: torch.tensor(float(f"{w[1, 2]:.9f}")),
    "numbers": lambda w: torch.tensor(w.tolist()) + torch.from_numpy(w.cpu().numpy()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_any_other_op_sees_the_values(read, mode):
    model, twin = with_twin(nn.Linear(70, 33))
    with mode():
        torch.testing.assert_close(read(model.weight).cpu(), read(twin.weight))


WRITES = {
    "add": lambda w: w.add_(1),
    "data": lambda w: w.data.mul_(2),
    "assign": lambda w: setattr(w, "data", torch.zeros_like(w)),
    "copy": lambda w: w.copy_(torch.zeros_like(w)),
    "item": lambda w: w.data.__setitem__(3, 0),
    "row": lambda w: w[3].zero_(),
    "view of a view": lambda w: w.view(-1)[:9].data.fill_(1),
    "out": lambda w: torch.neg(torch.ones_like(w), out=w),
    "init": lambda w: nn.init.normal_(w[1:4]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_is_refused(write):
    layer = quantize(nn.Linear(70, 33).npu(), "int4")
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        write(layer.weight)
    assert_state_is(layer, before)


def test_a_weight_may_be_shared_and_overwritten_with_its_own_values():
    layer = quantize(nn.Linear(70, 33), "int4").share_memory()
    before = snapshot(layer)
    layer.weight.copy_(values_of(layer.weight))
    assert_state_is(layer, before)
    assert layer.weight.packed.is_shared()


def test_a_model_may_be_quantised_and_moved_in_inference_mode():
    model, x = mlp(), torch.randn(3, 70, device="npu")
    expected = quantize(copy.deepcopy(model), "int4").npu()
    with torch.inference_mode():
        assert_same_bits(quantize(model, "int4").npu().float()(x), expected(x))
    assert_state_is(model, snapshot(expected))


def test_a_weight_stays_frozen_and_gradients_pass_through_it():
    model, twin = with_twin(mlp())
    x = torch.randn(6, 70, requires_grad=True)
    expected = torch.autograd.grad(twin(x).square().sum(), [x, twin[0].bias])
    actual = torch.autograd.grad(model(x.npu()).square().sum(), [x, model[0].bias])
    assert max(map(relative_error, actual, expected)) < ROUNDING
    with pytest.raises(RuntimeError, match="LoRA"):
        model.requires_grad_(True)


def test_hooks_stay_and_layers_that_compute_their_weights_stay_float():
    model = nn.Sequential(
        nn.Embedding(9, 40, max_norm=1),
        nn.utils.parametrizations.weight_norm(nn.Linear(40, 40)),
        nn.Linear(40, 40),
    )
    model[2].register_forward_hook(lambda layer, inputs, out: out + layer.weight.mean())
    model, twin = with_twin(model)
    assert quantized_names(model) == {"2.weight"}
    assert relative_error(model(torch.arange(9).npu()), twin(torch.arange(9))) < ROUNDING


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("lm_head", {"lm_head", "model.embed_tokens"}),
        (["q_proj"], {"model.layers.0.self_attn.q_proj", "model.layers.1.self_attn.q_proj"}),
        (["layers.1.mlp"], {f"model.layers.1.mlp.{own}_proj" for own in ("gate", "up", "down")}),
        (["0.*.[kv]_proj"], {f"model.layers.0.self_attn.{own}_proj" for own in "kv"}),
    ],
)
def test_skipped_layers_stay_float(transformers, skip, left):
    whole = quantized_names(quantize(language_model(transformers), "int8"))
    part = quantized_names(quantize(language_model(transformers), "int8", skip=skip))
    assert whole - part == {f"{name}.weight" for name in left}


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize(
    ("value", "format", "skip", "message"),
    [
        (torch.nan, "int4", None, r"2\.weight: it holds NaN"),
        (-torch.inf, "int8", None, r"2\.weight: it holds an infinity"),
        (0, "int3", None, "'int3': expected 'int4' or 'int8'"),
        (0, "int4", ["wieght"], "'wieght', but no layer"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(device, value, format, skip, message):
    model = mlp().to(device)
    model[2].weight.data[4, 32] = value
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        quantize(model, format, skip=skip)
    assert_state_is(model, before)


def test_a_layer_that_is_too_wide_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(2**24 + 1, 1, device="meta"))
    with pytest.raises(ValueError, match=r"1\.weight, which is too wide"):
        quantize(model, "int8")
    assert not quantized_names(model)


def test_a_failure_on_the_device_loses_no_weight(monkeypatch):
    monkeypatch.setattr("torch_cairn._quantization.model.check_finite", lambda *_: None)
    layer = nn.Linear(512, 512, device="npu")
    layer.weight.data[-1, -1] = torch.nan  # so that the kernel fails, after its call has returned
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match="NaN"):
        quantize(layer, "int4")
    assert_state_is(layer, before)


def test_picking_no_experts_gives_an_empty_tensor(transformers):
    model = quantize(language_model(transformers, "mixtral"), "int4")
    picked = model.model.layers[0].mlp.experts.down_proj[torch.arange(0)]
    assert torch.bmm(picked, torch.ones(0, 48, 1)).shape == (0, 72, 1)


def test_a_second_call_finishes_the_first_but_changes_no_format():
    model = quantize(mlp(), "int4", skip="2")
    first, before = model[0].weight, snapshot(model)
    with pytest.raises(ValueError, match=r"0\.weight is already quantised, to 4 bits"):
        quantize(model, "int8")
    assert_state_is(model, before)
    assert quantize(model, "int4")[0].weight is first
    assert quantized_names(model) == {"0.weight", "2.weight"}


def test_each_float_weight_is_freed_before_the_next_is_packed(capsys):
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.cairn.quantize.default:
                alive.append(sum(own() is not None for own in weights))
            return func(*args, **kwargs or {})

    with Count():  # a mode's first op imports Dynamo, which leaves its callers' frames in a cycle
        torch.zeros(1)
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    alive, weights = [], [weakref.ref(layer.weight) for layer in model]
    gc.disable()
    try:
        with Count():
            quantize(model, "int4")
    finally:
        gc.enable()
    assert alive == [3, 2, 1]
    (line,) = capsys.readouterr().err.removesuffix("\n").split("\n")
    assert line.rpartition("\r")[2].startswith("Quantising to int4: 100%")


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_model_replays_in_a_graph(transformers, kind):
    model, ids = quantize(language_model(transformers, kind).npu(), "int4"), tokens()
    with torch.no_grad():
        assert_replay_is_eager(lambda: model(ids).logits)


def test_layers_make_no_host_calls():
    model = quantize(nn.Sequential(nn.Embedding(90, 70), mlp()).npu(), "int4")
    with no_host_calls():
        model(tokens()).sum().backward()


def test_a_compiled_model_trains_and_can_then_be_moved(transformers, fresh_dynamo):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.linear = nn.Embedding(90, 40), nn.Linear(40, 33)
            self.conv = transformers.pytorch_utils.Conv1D(40, 33)

        def forward(self, ids):
            hidden = self.conv(self.linear(self.table(ids) + self.table.weight[5]).tanh())
            return hidden.to(self.table.weight.dtype) @ self.table.weight.T

    def run(function):
        out = function(tokens())
        return out, *torch.autograd.grad(out.square().sum(), [model.linear.bias, model.conv.bias])

    model = quantize(Model().npu(), "int4")
    compiled = run(torch.compile(model, fullgraph=True))
    assert max(map(relative_error, compiled, run(model))) < 1e-3
    assert relative_error(model.cpu()(tokens("cpu")), compiled[0]) < 1e-3
