"""Quantising as a model loads, and saving and loading a quantised one."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

import quantized_reference as reference
import torch_cairn
from quantized_models import (
    assert_state_is,
    float_twin,
    language_model,
    logits,
    quantized_names,
    snapshot,
)
from quantized_reference import relative_error
from support import assert_same_bits, output_of
from torch_cairn import quantize
from torch_cairn._quantization import Format, QuantizedWeight, packing

VERSION_1 = Path(__file__).parent / "checkpoints/quantized_v1"
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def load(transformers):
    def load(folder, format=None, skip=None, **options):
        if format is not None:
            options["quantization_config"] = torch_cairn.QuantizationConfig(format, skip=skip)
        options.setdefault("device_map", "npu")
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)

    return load


def mlp():
    return nn.Sequential(nn.Linear(70, 33), nn.LayerNorm(33), nn.Linear(33, 5))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "qwen3_moe", "gpt_oss"])
def test_loading_gives_what_quantize_does_and_survives_a_save(
    transformers, load, tmp_path, monkeypatch, kind
):
    language_model(transformers, kind).save_pretrained(tmp_path / "float")
    expected = quantize(load(tmp_path / "float", dtype=torch.bfloat16), "int4")
    monkeypatch.setattr(packing, "BAND", 32 * 72)
    model = load(tmp_path / "float", "int4", dtype=torch.bfloat16)
    assert_state_is(model, snapshot(expected))
    for name, own in {"loaded": model, "in place": expected}.items():
        own.save_pretrained(tmp_path / name, max_shard_size="20KB")
        again, report = load(tmp_path / name, output_loading_info=True)
        assert not any(report.values())
        assert_state_is(again, snapshot(expected))
        assert_same_bits(logits(again), logits(expected))
        is_tied = again.lm_head.weight is again.get_input_embeddings().weight
        assert is_tied == again.config.tie_word_embeddings


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_no_float_weight_reaches_the_device(transformers, load, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(packing, "BAND", 1 << 14)
    sizes = {"vocab_size": 4096, "hidden_size": 128, "intermediate_size": 512}
    language_model(transformers, kind, **sizes).save_pretrained(tmp_path)
    torch.npu.reset_peak_memory_stats()
    model = load(tmp_path, "int4")
    above = torch.npu.max_memory_allocated() - torch.npu.memory_allocated()
    # Less than one float matrix of a layer; but a layer's packed experts are copied to join them.
    assert above < 512 * 128 * 4 * (2 if kind == "mixtral" else 1)
    assert model.lm_head.weight.is_npu
    stored = {own.data_ptr(): own.nbytes for own in model.state_dict().values() if own.is_npu}
    assert model.get_memory_footprint(return_buffers=False) == sum(stored.values())


def test_loading_skips_layers_on_the_cpu_and_from_pickled_weights(transformers, load, tmp_path):
    original = language_model(transformers)
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    model = load(tmp_path, "int8", skip="q_proj", device_map=None)
    assert_state_is(model, snapshot(quantize(original, "int8", skip="q_proj")))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with pytest.raises(ValueError, match="did you mean 'q_proj'"):
        load(tmp_path, "int8", skip="qproj")


def test_a_new_head_stays_float_and_trainable(transformers, load, tmp_path):
    language_model(transformers).save_pretrained(tmp_path / "float")
    load(tmp_path / "float", "int4").save_pretrained(tmp_path / "int4")
    auto = transformers.AutoModelForSequenceClassification
    config = torch_cairn.QuantizationConfig("int4")
    for model in (
        auto.from_pretrained(tmp_path / "float", quantization_config=config),
        auto.from_pretrained(tmp_path / "int4"),
    ):
        assert model.score.weight.requires_grad
        assert UP in quantized_names(model)


@pytest.mark.parametrize(
    ("kind", "key"),
    [("llama", UP), ("qwen3_moe", "model.layers.0.mlp.experts.2.up_proj.weight")],
)
def test_loading_names_a_weight_with_nan(transformers, load, tmp_path, kind, key):
    language_model(transformers, kind).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[key][7, 9] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"layers\.0\.mlp.*up_proj.*: it holds NaN"):
        load(tmp_path, "int4")


def test_loading_refuses_bad_options_and_shapes(transformers, load, tmp_path):
    language_model(transformers).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'nf4': expected"):
        torch_cairn.QuantizationConfig("nf4")
    with pytest.raises(ValueError, match="RAM budget"):
        load(tmp_path, "int4", device_map={"model": "npu", "lm_head": "disk"})
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(tmp_path, "int4", intermediate_size=101)


def test_formats_may_differ_by_layer(transformers, load, tmp_path):
    model, format = quantize(language_model(transformers).npu(), "int8"), Format(5, 256, 32, 1, 1)
    packed = reference.pack(reference.random_parts(format, 100, 72), format)
    weight = QuantizedWeight(packed.npu(), format, 100, 72, torch.float32)
    model.model.layers[0].mlp.up_proj.weight = weight.as_parameter()
    model.save_pretrained(tmp_path)
    other = quantize(language_model(transformers).npu(), "int4")
    other.load_state_dict(model.state_dict())
    for own in (load(tmp_path), other):
        assert own.get_parameter(UP).format == format
        assert_same_bits(logits(own), logits(model))


def test_dequantize_gives_a_float_model_with_the_same_values(transformers, load, tmp_path):
    original = language_model(transformers, "mixtral")
    original.save_pretrained(tmp_path / "float")
    model = load(tmp_path / "float", "int4")
    expected = snapshot(float_twin(model, original))
    model.dequantize().save_pretrained(tmp_path / "widened")
    assert_state_is(load(tmp_path / "widened"), expected)


def test_any_model_goes_through_safetensors(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(50, 40), nn.Linear(40, 50))
        model[1].weight = model[0].weight
        return model.npu()

    model, ids = quantize(tied(), "int4"), torch.arange(9, device="npu")
    save_model(model, tmp_path / "model.safetensors")
    again = quantize(tied(), "int4")
    load_model(again, tmp_path / "model.safetensors")
    assert_same_bits(again(ids), model(ids))
    assert again[0].weight is again[1].weight


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_on_meta_takes_a_checkpoint(assign):
    model, x = quantize(mlp().npu(), "int4"), torch.randn(3, 70, device="npu")
    with torch.device("meta"):
        empty = quantize(mlp(), "int4")
    if not assign:
        empty.to_empty(device="npu")
    empty.load_state_dict(model.state_dict(), assign=assign)
    assert_same_bits(empty(x), model(x))


def test_a_layer_saves_and_loads_under_another_owner():
    one, other = (nn.ModuleList([quantize(mlp(), "int8")[2]]) for _ in range(2))
    address = other[0].weight.packed.data_ptr()
    other.load_state_dict(one.state_dict())
    assert_state_is(other, snapshot(one))
    assert other[0].weight.packed.data_ptr() == address


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_checksum_follows_each_load(device):
    model, other = (quantize(mlp().to(device), "int4") for _ in range(2))
    first = snapshot(model)
    model.load_state_dict(other.state_dict())
    assert_state_is(model, snapshot(other))
    model.load_state_dict(first | {"0.weight": first["0.weight"].repeat_interleave(2, 1)[:, ::2]})
    assert_state_is(model, first)


def test_a_load_before_backward_is_noticed():
    model = quantize(mlp().npu(), "int4")
    out = model[0](torch.randn(3, 70, device="npu", requires_grad=True))
    model.load_state_dict(mlp().state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


def test_float_and_packed_values_take_the_form_of_the_layer_they_load_into():
    original, model = mlp(), quantize(mlp().npu(), "int4", skip="2")
    model.load_state_dict(original.state_dict())
    whole = quantize(float_twin(mlp(), original), "int4")
    assert torch.equal(model[0].weight.packed.cpu(), whole[0].weight.packed)
    model.load_state_dict(whole.state_dict())
    assert quantized_names(model) == {"0.weight"}
    assert torch.equal(model[2].weight.cpu(), float_twin(whole, original)[2].weight)
    with pytest.raises(RuntimeError, match="size mismatch"):
        original.load_state_dict(whole.state_dict(), strict=False)


def test_the_record_is_as_documented():
    state = quantize(nn.Linear(70, 33, bias=False), "int4").state_dict()
    *numbers, checksum = state.pop("weight_format").tolist()
    assert numbers == [1, 4, 4096, 32, 2, 1, 1, 33, 70, 0]
    assert checksum == zlib.crc32(state["weight"].numpy().tobytes() + struct.pack("<10q", *numbers))
    assert {key: own.shape for key, own in state.items()} == {"weight": (3, 64 + 3 * (32 + 256))}


def set_field(place, value):
    return lambda state, key: state[key + "_format"].__setitem__(place, value)


DAMAGE = {
    "version 2": set_field(0, 2),
    "bits": set_field(1, 3),
    "group": set_field(2, 48),
    "group size of 32 pack into": set_field(2, 32),
    "checksum": lambda state, key: state[key][0, 40:41].bitwise_xor_(1),
    "but these are torch.uint8 of shape": lambda state, key: state.update(
        {key: state[key][:, :-2].clone()}
    ),
    "but these are torch.float16": lambda state, key: state.update({key: state[key].half()}),
    "has 10 numbers": lambda state, key: state.update(
        {key + "_format": state[key + "_format"][:-1].clone()}
    ),
    "_format is missing": lambda state, key: state.pop(key + "_format"),
    "not its bytes": dict.pop,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_state_dict_changes_nothing(cause):
    state, model = snapshot(quantize(mlp(), "int4")), quantize(mlp().npu(), "int8")
    before = snapshot(model)
    DAMAGE[cause](state, "2.weight")
    with pytest.raises(ValueError, match=rf"cannot load 2\.weight: .*{cause}"):
        model.load_state_dict(state)
    assert_state_is(model, before)


def test_another_models_state_dict_changes_nothing():
    model = quantize(mlp(), "int4")
    before, wider = snapshot(model), mlp()
    wider[2] = nn.Linear(34, 5)
    with pytest.raises(ValueError, match=r"shape is \[5, 34\], and the model's is \[5, 33\]"):
        model.load_state_dict(quantize(wider, "int4").state_dict())
    assert_state_is(model, before)


@pytest.fixture
def saved(tmp_path):
    return Path(shutil.copytree(VERSION_1, tmp_path / "model"))


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_checkpoint_names_the_cause(load, saved, cause):
    state = {key: own.clone() for key, own in load_file(saved / "model.safetensors").items()}
    DAMAGE[cause](state, UP)
    save_file(state, saved / "model.safetensors")
    with pytest.raises(ValueError, match=f"cannot load {UP}: .*{cause}"):
        load(saved)


@pytest.mark.parametrize("kept", [3, 100, -1])
def test_a_cut_file_is_named(load, saved, kept):
    file = saved / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged or cut short"):
        load(saved)


@pytest.mark.parametrize(("key", "value"), [("version", 2), ("format", "int2")])
def test_a_configuration_from_the_future_is_refused(load, saved, key, value):
    config = json.loads((saved / "config.json").read_text())
    config["quantization_config"][key] = value
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"{key} {value!r}"):
        load(saved)


def test_a_checkpoint_of_version_1_opens(load):
    """Never write these files again: users have ones like them."""
    model, expected = load(VERSION_1), load_file(VERSION_1 / "expected.safetensors")
    assert len({model.get_parameter(name).format for name in quantized_names(model)}) == 5
    assert relative_error(logits(model), expected["logits"]) < 0.02
    for name in quantized_names(model):
        total = model.get_parameter(name).cpu().double().abs().sum()
        torch.testing.assert_close(total, expected[name])


def test_a_checkpoint_opens_with_no_import_of_cairn():
    source = f"""
        import transformers.quantizers  # which imports PyTorch half way through
        model = transformers.LlamaForCausalLM.from_pretrained({str(VERSION_1)!r})
        print(model.lm_head.weight.format.bits)
    """
    assert output_of(source) == "6\n"
