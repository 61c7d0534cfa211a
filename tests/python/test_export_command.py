"""`python -m torch_cairn export` on small models in folders, and examples/generate.c."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_cairn
from torch_cairn.__main__ import main

ROOT = Path(__file__).parents[2]
TEXT = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT |= {"initializer_range": 0.2, "pad_token_id": 1, "bos_token_id": 1, "eos_token_id": None}
WIDE = TEXT | {"intermediate_size": 64}
GROUPED = WIDE | {"num_key_value_heads": 2, "num_hidden_layers": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 5}


@pytest.fixture
def save(transformers, tmp_path):
    def save(name, **settings):
        kind = getattr(transformers, name)
        model = kind(kind.config_class(**settings)).eval()
        model.save_pretrained(tmp_path / "model")
        return model

    return save


@pytest.fixture
def export(tmp_path, monkeypatch):
    def export(*flags, path=tmp_path / "model.cairn"):
        words = ["torch_cairn", "export", tmp_path / "model", path, *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        main()
        return path

    return export


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    program, folder = (
        tmp_path_factory.mktemp("c") / "generate",
        Path(torch_cairn._C.__file__).parent,
    )
    flags = [f"-I{ROOT}/include", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lcairn"]
    subprocess.run(["cc", ROOT / "examples/generate.c", *flags, "-o", program], check=True)

    def generate(path, count, prompt):
        words = list(map(str, [program, path, count, *prompt]))
        return subprocess.run(words, capture_output=True, text=True, timeout=120, check=False)

    return generate


def on_npu(inputs):
    return {name: own.npu() for name, own in inputs.items()}


def test_an_encoder_takes_padded_batches_with_or_without_token_types(save, export, capsys):
    model = save("BertModel", **WIDE)
    loaded = torch_cairn.load(export("--lengths", 12, 5, "--batch", 2))
    assert "[, token_type_ids]): each int64 [2, 5|12]" in capsys.readouterr().out
    for length in (5, 12):
        mask = (torch.arange(length) < torch.tensor([[length], [3]])).long()
        plain = {"input_ids": torch.randint(96, (2, length)), "attention_mask": mask}
        for inputs in (plain, plain | {"token_type_ids": torch.randint(2, (2, length))}):
            expected, found = model(**inputs), loaded(**on_npu(inputs))
            for name in ("last_hidden_state", "pooler_output"):
                torch.testing.assert_close(found[name].cpu(), expected[name], atol=1e-4, rtol=0)


def test_an_encoder_keeps_its_head_and_stays_within_its_positions(save, export, capsys):
    model = save("RobertaForSequenceClassification", **WIDE, max_position_embeddings=22)
    loaded = torch_cairn.load(export())
    assert "[1, 16|20]" in capsys.readouterr().out
    ids = torch.randint(2, 96, (1, 20))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    found = loaded(**on_npu(inputs))["logits"].cpu()
    torch.testing.assert_close(found, model(**inputs).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("processor", "flags", "size"),
    [
        ({"size": 32, "crop_pct": 0.875}, [], (32, 32)),
        ({"size": {"shortest_edge": 40}, "crop_size": {"height": 24, "width": 32}}, [], (24, 32)),
        ({"size": 64}, ["--image-size", 24, 32], (24, 32)),
    ],
)
def test_an_image_classifier_takes_its_processors_size(
    save, export, tmp_path, processor, flags, size
):
    model = save("ResNetForImageClassification", **RESNET)
    (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(processor))
    image = torch.randn(1, 3, *size)
    found = torch_cairn.load(export(*flags))(pixel_values=image.npu())["logits"].cpu()
    torch.testing.assert_close(found, model(image).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings", "flags", "lengths"),
    [
        ("LlamaForCausalLM", GROUPED, ["--context", 300], (1, 3, 16, 37, 293)),
        ("LlamaForCausalLM", GROUPED, ["--context", 32, "--quantize", "int4"], (1, 7, 25)),
        ("MistralForCausalLM", GROUPED | {"sliding_window": 6}, ["--context", 16], (2, 9)),
        ("GPT2LMHeadModel", TEXT | {"n_positions": 16}, [], (1, 9)),
    ],
    ids=["llama", "int4", "sliding window", "gpt2"],
)
def test_c_generates_the_tokens_of_optimize(save, export, generate, name, settings, flags, lengths):
    model = save(name, **settings).npu()
    if "int4" in flags:
        torch_cairn.quantize(model, "int4")
    path, model = export(*flags), torch_cairn.optimize(model)
    for length in lengths:  # the last one fills the context
        prompt = torch.randint(2, 96, (1, length))
        expected = model.generate(prompt.npu(), max_new_tokens=8)[0, length:].tolist()
        result = generate(path, 8, prompt[0].tolist())
        assert list(map(int, result.stdout.split())) == expected, result.stderr
    result = generate(path, 9, prompt[0].tolist())
    assert (result.returncode, list(map(int, result.stdout.split()))) == (1, expected)
    assert f"index {length + 7} is out of bounds" in result.stderr


def test_a_decoder_fails_on_bad_tokens_until_it_is_reset(save, export):
    model = save("LlamaForCausalLM", **GROUPED)
    loaded = torch_cairn.load(export("--context", 6))

    def read(*tokens):
        return loaded(torch.tensor([tokens]).npu())["logits"].cpu()

    expected = model(torch.tensor([[5, 6, 7, 8, 9, 10]])).logits[:, -1]
    for bad in ([5, 6, 7, 8], [5, -1, 7, -1], [-1] * 4, [96], [-2]):
        read(5, 6, 7, -1)
        with pytest.raises(IndexError, match="out of bounds"):
            read(*bad)
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            read(5)
        loaded.reset()
        read(5, 6, 7, 8)
        torch.testing.assert_close(read(9, 10, -1, -1), expected, atol=1e-4, rtol=0)
        loaded.reset()


HYBRID = GROUPED | {"layer_types": ["conv", "full_attention"]}
DYNAMIC = GROUPED | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
T5 = {"vocab_size": 96, "d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 1}


@pytest.mark.parametrize(
    ("name", "settings", "flags", "message"),
    [
        ("T5ForConditionalGeneration", T5, [], "only encoders, image classifiers and decoders"),
        ("Lfm2ForCausalLM", HYBRID, [], "it has recurrent layers"),
        ("LlamaForCausalLM", DYNAMIC, [], "depends on the tokens after it, or on their number"),
        ("GPT2LMHeadModel", TEXT, ["--context", 1025], "more than the model's 1024 positions"),
        ("GPT2LMHeadModel", TEXT, ["--batch", 2], "a decoder, which takes no --batch"),
        ("BertModel", WIDE, ["--lengths", 513], "more than the model's 512 positions"),
    ],
)
def test_a_refusal_gives_its_cause(save, export, tmp_path, name, settings, flags, message):
    save(name, **settings)
    with pytest.raises(SystemExit, match=f"^export: .*{message}"):
        export(*flags)
    assert not (tmp_path / "model.cairn").exists()


def test_a_missing_folder_is_named(export, tmp_path):
    with pytest.raises(SystemExit, match=r"there is no folder .*model$"):
        export()
    with pytest.raises(SystemExit, match=r"there is no folder .*absent$"):
        export(path=tmp_path / "absent/model.cairn")
