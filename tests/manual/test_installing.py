"""A wheel and a git URL each install outside the checkout, and run the demo there.

Each builds Cairn, which takes minutes. They borrow this environment's PyTorch and transformers;
docs/pytorch.md's shell examples download their own.
"""

import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from pages import ROOT, shell

# Each package's folder in the checkout, and where it is installed.
PACKAGES = {
    "python/torch_cairn": "torch_cairn",
    "python/triton_cairn": "triton_cairn",
    "python/compat/torch_npu": "torch_npu_cairn/torch_npu",
    "python/compat/tbe": "torch_npu_cairn/tbe",
}
# The borrowed environment has a Cairn of the same version.
INSTALL = "venv/bin/pip install --ignore-installed --no-deps"
FROM = {
    "wheel": f"""
        make -C cairn wheels PYTHON={sys.executable}
        {INSTALL} cairn/dist/*.whl
    """,
    "git": f"""
        {INSTALL} --no-build-isolation "git+file://$PWD/cairn"
        {INSTALL} --no-build-isolation "git+file://$PWD/cairn#subdirectory=python/compat"
    """,
}
ASCEND_PROGRAM = """
import torch, torch_cairn, torch_npu

x = torch.tensor([[3.0, -3.0]]).npu()
print(torch_npu.npu_rms_norm(x, torch.ones(2).npu(), 0.0)[0].round().tolist())
print(torch_cairn.__file__, torch_cairn._C.__file__, torch_npu.__file__, sep="\\n")
"""


@pytest.mark.parametrize("source", FROM)
def test_an_installed_package_works_with_no_checkout(source, tmp_path):
    shell(f"git clone --quiet {ROOT} cairn; {sys.executable} -m venv venv", tmp_path)
    home = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "venv"}))
    lenders = sysconfig.get_path("purelib"), Path(torch.__file__).parents[1]
    (home / "borrowed.pth").write_text("".join(f"{folder}\n" for folder in lenders))
    wanted = [
        home / installed / file
        for folder, installed in PACKAGES.items()
        for file in shell("git ls-files", tmp_path / "cairn" / folder).splitlines()
    ]
    shell(FROM[source], tmp_path)
    shutil.rmtree(tmp_path / "cairn")
    assert [file for file in wanted if not file.exists()] == []

    (tmp_path / "ascend.py").write_text(ASCEND_PROGRAM)
    result, *modules = shell("venv/bin/python ascend.py", tmp_path).splitlines()
    assert result == "[[1.0, -1.0]]"
    assert [Path(module).is_relative_to(home) for module in modules] == [True] * 3
    assert "instruction set" in shell("venv/bin/cairn info", tmp_path)

    output = shell("venv/bin/python -m torch_cairn demo", tmp_path)
    assert len(re.findall(r"---\nGravity is ", output)) == 3
    assert re.search(r"cpu +npu +npu int4\ntokens/s( +[\d.]+){3}\n", output)
