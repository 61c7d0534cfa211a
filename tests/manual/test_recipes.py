"""docs/recipes.md and the README's three lines, as they are written, with real models."""

import re
import textwrap

import numpy
import pytest
import torch
from PIL import Image

from pages import ACTIVATED, ROOT, blocks, loopback_ranks, shell

PAGE = (ROOT / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"^## ([^\n]+)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def falling_back_to_eager_fails(monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error:torch_cairn.optimize")


def run(folder, *parts, name="recipe.py", command=None, **settings):
    (folder / name).write_text("\n".join(map(textwrap.dedent, parts)))
    return shell(command or f"python {name}", folder, **ACTIVATED, **settings)


def code_of(title):
    return blocks("py", RECIPES[title])


def test_the_readmes_three_lines_keep_a_models_tokens(tmp_path):
    before = f"""
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = AutoModelForCausalLM.from_pretrained("{SMOL}", dtype="float32")
        model.generation_config.max_new_tokens = 8
        inputs = AutoTokenizer.from_pretrained("{SMOL}")("A cairn is", return_tensors="pt")
        expected = model.generate(**inputs).tolist()
    """
    lines = blocks("py", (ROOT / "README.md").read_text())
    after = "print(output.device, output.tolist() == expected)"
    assert run(tmp_path, before, lines, after) == "npu:0 True\n"


def test_chat_in_4_bits(tmp_path):
    check = "assert model.get_memory_footprint() < 100 * 2**20"
    assert "Paris" in run(tmp_path, code_of("Chat in 4 bits"), check)


def test_embeddings(tmp_path):
    check = """
        plain = AutoModel.from_pretrained(name)
        means = [plain(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in texts]
        expected = torch.stack([mean / mean.norm() for mean in means])
        for _ in range(2):
            torch.testing.assert_close(embed(texts).cpu(), expected, atol=1e-5, rtol=0)
    """
    assert run(tmp_path, code_of("Embeddings"), check) == "A pile of stones marks the trail.\n"


def test_an_image_model(tmp_path):
    rows, columns = numpy.mgrid[:300, :400]
    squares = (rows // 25 + columns // 25) % 2 * 255
    Image.fromarray(squares.astype(numpy.uint8)).save(tmp_path / "photo.jpg")
    check = """
        with torch.no_grad():
            replayed = model(**inputs).logits
            expected = AutoModelForImageClassification.from_pretrained(name)(**inputs.to("cpu"))[0]
        for own in (logits, replayed):
            torch.testing.assert_close(own.cpu(), expected, atol=1e-2, rtol=0)
        print(model.config.id2label[expected.argmax().item()])
    """
    label, expected = run(tmp_path, code_of("An image model"), check).splitlines()
    assert label == expected


def test_lora_under_a_budget(tmp_path):
    check = """
        assert torch.npu.placement.stats()["peak_resident_bytes"] <= 128 * 2**20
        plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tuned = peft.PeftModel.from_pretrained(plain, "adapter", torch_device="cpu")
        print(f"loss {tuned(ids.cpu(), labels=ids.cpu()).loss.item():.2f}")
    """
    output = run(tmp_path, code_of("LoRA under a budget"), check)
    first, *_, last, on_cpu = map(float, re.findall(r"^loss (.*)", output, re.MULTILINE))
    assert max(last, on_cpu) < first / 3
    assert "\nThe cairn on Ben Hope was built by Ada Quill.\n" in output


def test_a_triton_kernel(tmp_path):
    check = """
        g, u = gate.cpu().double(), up.cpu().double()
        torch.testing.assert_close(out.cpu(), (g / (1 + (-g).exp()) * u).float())
    """
    assert run(tmp_path, code_of("A Triton kernel"), check) == "True\n"


def test_shipping_to_c(clone, tmp_path):
    script = blocks("sh", RECIPES["Shipping to C"]).replace("$HOME", str(tmp_path))
    ids = shell(script, clone, **ACTIVATED).splitlines()[-1].split()
    decode = f"""
        from transformers import AutoTokenizer

        ids = 504, 3575, 282, 4649, 314, {", ".join(ids)}
        print(AutoTokenizer.from_pretrained("{SMOL}").decode(list(ids)))
    """
    assert len(ids) == 8
    assert run(tmp_path, decode).startswith("The capital of France is Paris")


@pytest.mark.parametrize("missing", ["", "side.wait_stream(main)", "main.wait_stream(side)"])
def test_ascend_code_in_ci(tmp_path, missing):
    recipe = RECIPES["Ascend code in CI"]
    code = blocks("py", recipe).replace(missing, "")
    command, status = blocks("sh", recipe), int(bool(missing))
    output = run(tmp_path, code, name="test_norm.py", command=command, status=status)
    assert ("NPU sanitizer: a data race" if missing else "1 passed") in output


def test_two_ranks_with_fsdp2(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    x = torch.randn(2, 32, 64)
    for _ in range(20):
        losses = (model(x) - x[..., :1]).square().mean((1, 2))
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()

    recipe = RECIPES["Two ranks with FSDP2"]
    options = {"name": "shard.py", "command": blocks("sh", recipe), **loopback_ranks(tmp_path)}
    output = run(tmp_path, blocks("py", recipe), **options)
    ranks = sorted(re.findall(r"rank (\d) holds 128 of 256 rows; loss ([\d.]+)", output))
    assert [float(loss) for _, loss in ranks] == pytest.approx(losses.tolist(), abs=2e-4)
