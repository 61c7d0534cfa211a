"""GGUF files on npu, against the gguf package's values and transformers' own loading to the CPU."""

import itertools
import struct

import gguf
import pytest
import torch

import gguf_files
from gguf_files import KEPT, WIDTH
from support import assert_same_bits
from torch_cairn._quantization import QuantizedWeight

IDS = torch.tensor([[3, 14, 15, 9, 26, 5]])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def load(transformers, path):
    def run(architecture="llama", **options):
        auto = "AutoModelForSeq2SeqLM" if architecture == "t5" else "AutoModelForCausalLM"
        if architecture == "qwen3moe":  # transformers does not read this from the file
            options["config"] = transformers.AutoConfig.from_pretrained(
                path.parent, gguf_file=path.name, moe_intermediate_size=WIDTH
            )
        model, report = getattr(transformers, auto).from_pretrained(
            path.parent, gguf_file=path.name, output_loading_info=True, **options
        )
        assert not report["missing_keys"]
        return model

    return run


def mixed(kinds):
    """The types in turn, but one for both halves of a fused tensor."""
    turns = itertools.cycle(kinds)
    return lambda name: "Q5_K" if "gate_exps" in name or "up_exps" in name else next(turns)


def packed_names(model):
    return {name for name, own in model.named_parameters() if isinstance(own, QuantizedWeight)}


def assert_same_weights(model, reference):
    expected = dict(reference.named_parameters())
    assert dict(model.named_parameters()).keys() == expected.keys()
    for name, own in model.named_parameters():
        values = own.dequantize() if isinstance(own, QuantizedWeight) else own
        torch.testing.assert_close(values.cpu(), expected[name], rtol=0, atol=0, msg=name)


def logits(model):
    ids = IDS.to(model.device)
    options = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(ids, use_cache=False, **options).logits.float().cpu()


def assert_near(actual, expected):
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("kind", KEPT)
def test_a_weight_has_the_files_bits_and_size(load, path, kind):
    values = gguf_files.write(path, "llama", lambda name: kind)
    model = load(device_map="npu")
    assert_same_bits(model.lm_head.weight.dequantize(), torch.from_numpy(values["output.weight"]))
    weight = model.model.layers[0].mlp.up_proj.weight
    assert_same_bits(weight.dequantize(), torch.from_numpy(values["blk.0.ffn_up.weight"]))
    columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    assert weight.packed.is_npu
    assert weight.packed.nbytes <= 1.03 * weight.numel() / columns * size


@pytest.mark.parametrize("architecture", gguf_files.SHAPES)
def test_a_model_has_the_weights_that_the_cpu_loads(load, path, architecture):
    # transformers' reader for Qwen3.5 lacks Q5_0 and Q5_1.
    kinds = ["Q4_K", "Q6_K", "Q4_0", "Q8_0"] if architecture == "qwen35moe" else KEPT
    gguf_files.write(path, architecture, mixed(kinds))
    model, reference = load(architecture, device_map="npu"), load(architecture)
    assert not packed_names(reference)
    assert_same_weights(model, reference)
    floats = {name for name, own in model.named_parameters() if own.numel() > 10_000}
    assert floats - packed_names(model) <= {"transformer.wpe.weight"}
    assert_near(logits(model), logits(reference))


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_K", "Q6_K"])
def test_reordered_columns_stay_packed(load, path, kind):
    gguf_files.write(path, "qwen35moe", lambda name: kind if "ssm_out" in name else "F16")
    model = load("qwen35moe", device_map="npu")
    assert packed_names(model) == {"model.layers.0.linear_attn.out_proj.weight"}
    assert_same_weights(model, load("qwen35moe"))


def test_loading_needs_no_room_for_float_weights(load, path):
    gguf_files.write(path, "llama", lambda name: "Q4_0")
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    float_size = sum(4 * own.numel() for own in load(device_map="npu").parameters())
    assert torch.npu.max_memory_allocated() - before < float_size / 2


def test_other_types_are_widened_with_one_warning(load, path):
    gguf_files.write(path, "llama", mixed(["Q2_K", "Q4_0", "IQ4_NL", "F16"]))
    with pytest.warns(UserWarning, match="bfloat16.*3 of Q2_K, 2 of IQ4_NL") as caught:
        model = load(device_map="npu", dtype=torch.bfloat16)
    assert len(caught) == 1
    assert len(packed_names(model)) == 2
    assert_same_weights(model, load(dtype=torch.bfloat16))


@pytest.mark.parametrize("other", ["Q8_0", "IQ2_XXS"])
def test_halves_of_two_types_are_widened(load, path, other, monkeypatch):
    monkeypatch.setattr("torch_cairn._quantization.gguf.weights._BAND", 80 * WIDTH)
    gguf_files.write(path, "qwen3moe", lambda name: other if "up_exps" in name else "Q4_0")
    with pytest.warns(UserWarning, match="1 of Q4_0.* as their layers"):
        model = load("qwen3moe", device_map="npu")
    assert_same_weights(model, load("qwen3moe"))


@pytest.mark.parametrize("kind", [*gguf_files.SCALES, "F32", "F16", "BF16"])
def test_a_widened_tensor_has_the_gguf_packages_bits(path, kind):
    from torch_cairn._quantization.gguf.conversions import Conversion
    from torch_cairn._quantization.gguf.file import read_table
    from torch_cairn._quantization.gguf.weights import PendingTensor

    name, shape = "output.weight", (2, 9, 3 * WIDTH)
    values = gguf_files.write(
        path, "llama", lambda own: kind if own == name else "F16", {name: shape}
    )
    sources = [own for own in read_table(str(path))[1] if own.name == name]
    for move in (
        lambda own: own,
        lambda own: own[::-1, [8, 0, 2, 4, 6, 7, 5, 3, 1]],
        lambda own: own[..., ::-1].swapaxes(1, 2),
    ):
        pending = PendingTensor(Conversion(sources, lambda a, move=move: move(a[0])), None, True)
        assert pending.arrangement is not None
        expected = torch.from_numpy(move(values[name]).copy())
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            assert_same_bits(pending.to("npu", dtype).contiguous(), expected.to(dtype))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen35moe"])
def test_a_file_of_floats_loads_as_on_the_cpu(load, path, architecture):
    gguf_files.write(path, architecture, lambda name: "F16")
    path.write_bytes(overwrite(bytearray(path.read_bytes()), -4, "<I", 0x7F800000 | 0x7C00))
    model, reference = load(architecture, device_map="npu"), load(architecture)
    assert not hasattr(model.config, "quantization_config")
    torch.testing.assert_close(
        model.cpu().state_dict(), reference.state_dict(), rtol=0, atol=0, equal_nan=True
    )


def test_dequantize_still_gives_a_float_model(transformers, load, path):
    gguf_files.write(path, "llama", mixed(KEPT))
    model = load(device_map="npu", quantization_config=transformers.GgufConfig(dequantize=True))
    assert not packed_names(model)
    assert_same_weights(model, load())


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3moe"])
def test_it_generates_the_same_after_saving(load, path, architecture, tmp_path):
    gguf_files.write(path, architecture, mixed(KEPT))
    model = load(architecture, device_map="npu")
    model.save_pretrained(tmp_path / "saved")
    again = type(model).from_pretrained(tmp_path / "saved", device_map="npu")
    assert packed_names(again) == packed_names(model)
    assert_same_bits(logits(again), logits(model))
    first, second = (own.generate(IDS.npu(), max_new_tokens=3) for own in (model, again))
    assert first.shape == (1, 9)
    assert first.tolist() == second.tolist()


def test_lora_has_the_float_models_gradients(load, path):
    import peft

    gguf_files.write(path, "llama", mixed(KEPT))
    config = peft.LoraConfig(r=4, init_lora_weights=False)
    model, reference = (
        peft.get_peft_model(own, config) for own in (load(device_map="npu"), load())
    )
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(reference))

    def gradients(own):
        own(IDS.to(own.device), labels=IDS.to(own.device)).loss.backward()
        return torch.cat([p.grad.flatten().cpu() for p in own.parameters() if p.requires_grad])

    assert_near(gradients(model), gradients(reference))


def overwrite(data, place, layout, value):
    struct.pack_into(layout, data, place, value)
    return data


def entry(data):
    """Where the head's entry goes on after its name: rank, two sizes, type and offset."""
    return data.index(struct.pack("<Q", 13) + b"output.weight") + 21


DAMAGE = {
    "it starts with b''": lambda data: b"",
    "it starts with b'<htm'": lambda data: b"<html>" + data,
    "version 7": lambda data: overwrite(data, 4, "<I", 7),
    "header runs past its end": lambda data: data[:700],
    "blk.0.ffn_down.weight ends at byte": lambda data: data[:-100],
    "is not UTF-8": lambda data: data.replace(b"general.architecture", b"\xff" * 20),
    "output.weight has the unknown type 99": lambda d: overwrite(d, entry(d) + 20, "<I", 99),
    "which Q4_0 cannot have": lambda data: overwrite(data, entry(data) + 4, "<Q", 250),
    "overlap": lambda data: overwrite(data, entry(data) + 24, "<Q", 32),
    "ffn_down.weight is NaN": lambda data: overwrite(data, len(data) - 18, "<e", float("nan")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_is_refused_with_the_cause(load, path, cause):
    gguf_files.write(path, "llama", lambda name: "Q4_0")
    path.write_bytes(DAMAGE[cause](bytearray(path.read_bytes())))
    with pytest.raises(ValueError, match=f"model.gguf.*{cause}"):
        load(device_map="npu")


def test_a_tensor_that_does_not_fit_the_model_is_named(load, path):
    gguf_files.write(path, "llama", lambda name: "Q4_0", {"blk.0.attn_q.weight": (250, WIDTH)})
    with pytest.raises(ValueError, match=r"attn_q.weight has the shape \(250, 256\)"):
        load(device_map="npu")
