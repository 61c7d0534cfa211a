"""The demo, the `cairn` command and the docs' examples, as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import import_triton, output_of_file

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def demo(*options):
    return run(sys.executable, "-m", "torch_cairn", "demo", *options)


def test_the_demo_learns_and_compares():
    result = demo("--text", ROOT / "LICENSE", "--steps", "40")
    first, last = re.search(r"Loss: (\S+) at first, (\S+) at the end", result.stdout).groups()
    assert float(last) < float(first) - 2
    assert re.search(r"Sample:\n +The ", result.stdout)
    assert re.search(r"cpu +npu +graph +compile\nms a step( +[\d.]+){4}\n", result.stdout)
    assert " 0 host calls" in result.stdout
    assert "torch_cairn.optimize" not in result.stderr  # its warning that the step runs eagerly


def test_the_demo_names_a_missing_file(tmp_path):
    result = demo("--text", tmp_path / "absent.txt")
    assert result.returncode == 1
    assert result.stderr.startswith("demo: ")
    assert "absent.txt" in result.stderr


def test_cairn_info_shows_the_settings(monkeypatch):
    command = Path(sys.executable).with_name("cairn")
    monkeypatch.setenv("CAIRN_NUM_THREADS", "3")
    monkeypatch.setenv("CAIRN_ISA", "baseline")
    facts = dict(re.split(r"  +", line) for line in run(command, "info").stdout.splitlines())
    assert facts["threads"] == "3"
    assert facts["instruction set"].startswith("baseline")
    monkeypatch.setenv("CAIRN_ISA", "z80")
    assert "CAIRN_ISA should be" in run(command, "info").stderr
    assert run(command, "frobnicate").returncode == 2


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_docs_examples_run(page, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    program = "\n".join([*examples, "print('done')"])
    if "import triton" in program:
        import_triton()
    assert output_of_file(tmp_path, program).endswith("done\n")


def test_the_demo_runs_a_model_within_a_budget():
    result = demo("--model", "openai-community/gpt2", "--budget", "256M", "--tokens", "3")
    if "huggingface.co" in result.stderr:
        pytest.skip(f"cannot fetch the model: {result.stderr}")
    assert re.search(r"weights take 475 MiB, and at most 256 MiB", result.stdout)
    assert re.search(r"npu +graph\ntokens/s( +[\d.]+){2}\nMiB loaded a token", result.stdout)
    assert result.stdout.count("A cairn is a pile of stones that") == 1
