"""Under a RAM budget, GGUF files and quantised checkpoints are read where they lie."""

import contextlib
import mmap
import struct
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import gguf_files
import torch_cairn
from gguf_files import WIDTH
from quantized_models import language_model
from support import assert_same_bits

MIB = 2**20
BUDGET = "12M"
INNER, EXPERTS = 4096, 16  # about 27 MiB of experts at 4 bits
IDS = torch.tensor([[3, 14, 15]])


@contextlib.contextmanager
def counting(placement):
    """Gives the MiB that are loaded and stored."""
    torch.npu.synchronize()
    moved, before = {}, placement.stats()
    yield moved
    torch.npu.synchronize()
    for key in ("loaded", "stored"):
        moved[key] = (placement.stats()[f"bytes_{key}"] - before[f"bytes_{key}"]) / MIB


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(ids.npu()).logits.cpu()


def mapped_mib(path):
    """What this process has in RAM through its mappings of a file."""
    total, is_own = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if not line.split()[0].endswith(":"):
            is_own = line.endswith(str(path))
        elif is_own and line.startswith("Rss:"):
            total += int(line.split()[1]) / 1024
    return total


@pytest.fixture
def load_gguf(transformers, tmp_path):
    def run(**sizes):
        where = {"pretrained_model_name_or_path": tmp_path, "gguf_file": "model.gguf"}
        config = transformers.AutoConfig.from_pretrained(**where, **sizes)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*widened")
            auto = transformers.AutoModelForCausalLM
            return auto.from_pretrained(**where, config=config, device_map="npu")

    return run


def write_llama(path, kind, inner):
    shapes = {f"blk.0.ffn_{own}.weight": (inner, WIDTH) for own in ("gate", "up")}
    shapes["blk.0.ffn_down.weight"] = (WIDTH, inner)
    gguf_files.write(path, "llama", lambda name: kind, shapes)


def assert_in_place(placement, load, path):
    """The model is larger than the budget, and outlives its file."""
    expected = logits(load())
    placement.configure(ram=BUDGET)
    with counting(placement) as loading:
        model = load()
    assert loading["loaded"] < 0.1
    path.unlink()
    with counting(placement) as running:
        for _ in range(2):
            assert_same_bits(logits(model), expected)
    assert running["loaded"] > 12
    assert loading["stored"] + running["stored"] < 1
    return model


def assert_reads_only_chosen_experts(placement, model):
    experts = model.model.layers[0].mlp.experts
    each = (experts.gate_up_proj.packed.nbytes + experts.down_proj.packed.nbytes) / EXPERTS / MIB
    placement.configure(ram=1)  # evicts everything
    placement.configure(ram=BUDGET)
    with counting(placement) as moved:
        logits(model, IDS[:, :1])
    assert 1.99 * each < moved["loaded"] < 2.3 * each + 1  # two experts, and the other layers


@pytest.mark.parametrize(("kind", "inner"), [("Q6_K", 32768), ("Q3_K", 6144), ("F16", 6144)])
def test_a_gguf_model_stays_in_its_file(placement, load_gguf, tmp_path, kind, inner):
    write_llama(tmp_path / "model.gguf", kind, inner)
    assert_in_place(placement, lambda: load_gguf(intermediate_size=inner), tmp_path / "model.gguf")


def test_gguf_experts_are_read_on_demand(placement, load_gguf, tmp_path):
    shapes = {f"blk.0.ffn_{own}_exps.weight": (EXPERTS, INNER, WIDTH) for own in ("gate", "up")}
    shapes["blk.0.ffn_down_exps.weight"] = (EXPERTS, WIDTH, INNER)
    shapes["blk.0.ffn_gate_inp.weight"] = (EXPERTS, WIDTH)
    gguf_files.write(tmp_path / "model.gguf", "qwen3moe", lambda name: "Q4_K", shapes)
    model = assert_in_place(
        placement,
        lambda: load_gguf(moe_intermediate_size=INNER, num_experts=EXPERTS),
        tmp_path / "model.gguf",
    )
    assert_reads_only_chosen_experts(placement, model)


@pytest.mark.parametrize("is_later", [False, True])
def test_a_damaged_gguf_file_fails_the_op_that_reads_it(placement, load_gguf, tmp_path, is_later):
    def damage():
        with open(tmp_path / "model.gguf", "r+b") as file:
            file.seek(-18, 2)
            file.write(struct.pack("<e", 1 if is_later else float("nan")))

    write_llama(tmp_path / "model.gguf", "Q4_0", 1024)
    placement.configure(ram=BUDGET)
    if not is_later:
        damage()
    model = load_gguf(intermediate_size=1024)
    if is_later:
        damage()
    with pytest.raises(RuntimeError, match="model.gguf" + ("" if is_later else ".*ffn_down.*NaN")):
        logits(model)
    for _ in range(2):
        with contextlib.suppress(RuntimeError):
            torch.npu.synchronize()


def test_a_checkpoint_is_quantised_and_opened_within_the_budget(placement, transformers, tmp_path):
    def load(name="int8", **options):
        auto = transformers.AutoModelForCausalLM
        return auto.from_pretrained(tmp_path / name, device_map="npu", **options)

    sizes = {"hidden_size": 128, "moe_intermediate_size": INNER, "num_local_experts": EXPERTS}
    original = language_model(transformers, "qwen3_moe", **sizes, num_experts=EXPERTS)
    original.bfloat16().save_pretrained(tmp_path / "float")
    placement.configure(ram=BUDGET)
    model = load("float", quantization_config=torch_cairn.QuantizationConfig("int8"))
    assert placement.stats()["peak_resident_bytes"] <= 12 * MIB
    expected = logits(model)
    model.save_pretrained(tmp_path / "int8")
    del model
    placement.configure(ram=None)
    model = assert_in_place(placement, load, tmp_path / "int8/model.safetensors")
    assert_same_bits(logits(model), expected)
    with counting(placement) as moved:
        model.state_dict()
    assert moved["loaded"] == 0
    assert_reads_only_chosen_experts(placement, model)


def test_a_checksum_is_still_checked_at_load(placement, transformers, tmp_path):
    model = torch_cairn.quantize(language_model(transformers, vocab_size=30_000), "int8")
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    last = stored[-1].numpy().tobytes()
    with open(tmp_path / "model.safetensors", "r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        data[data.find(last) + len(last) - 1] ^= 1
    placement.configure(ram=BUDGET)
    with pytest.raises(ValueError, match=r"embed_tokens\.weight: .*checksum"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="npu")


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_state_dict_from_a_file_stays_there(placement, tmp_path, device):
    def layers():
        return nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(5)))

    path, x = tmp_path / "model.safetensors", torch.randn(2, 2048)
    original = torch_cairn.quantize(layers(), "int8")
    save_file(original.state_dict(), path)
    placement.configure(ram=BUDGET)
    with torch.device("meta"):
        model = torch_cairn.quantize(layers(), "int8")
    with counting(placement) as moved:
        state = load_file(path, device=device)
        model.to_empty(device="npu").load_state_dict(state)
        assert_same_bits(model(x.npu()), original(x))
    assert moved["stored"] < 1
    assert mapped_mib(path) < 8
