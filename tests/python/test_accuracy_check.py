"""The accuracy checker. Wrong kernels are planted by a compiler that edits their source."""

import re

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from support import captured, counting, output_of

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

FAILED = "CHECK ACCURACY FAILED!"

SOURCE = """
    import os, torch, torch_cairn
    x = torch.arange(1.0, 7.0, device="npu")
    function = lambda x: (x * 3).cumsum(0).sqrt() - x
    if os.environ["WAY"] == "compile":
        y = torch.compile(function)(x)
    else:
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            y = function(x)
        graph.replay()
    print("went on to", y.cpu().shape)
"""


@pytest.fixture
def run_with_wrong_kernel(tmp_path):
    compiler = tmp_path / "wrong-cc"
    compiler.write_text(
        "#!/bin/sh\n"
        'for word; do case "$word" in *.c) sed -i "s/(F32)(a - b)/(F32)(a - b + 0.01F)/" "$word";; '
        'esac; done\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    usual = {"CAIRN_CC": str(compiler), "CAIRN_CACHE_DIR": str(tmp_path)}
    usual["TORCHINDUCTOR_NPU_BACKEND"] = "cairn"  # the edit is to that backend's C
    return lambda **more: output_of(SOURCE, INDUCTOR_ASCEND_CHECK_ACCURACY="1", **usual, **more)


@pytest.mark.parametrize("way", ["compile", "capture"])
def test_a_wrong_kernel_is_named_and_its_inputs_are_saved(run_with_wrong_kernel, way):
    kernel, *regions, last = run_with_wrong_kernel(WAY=way).splitlines()
    assert kernel.startswith(f"{FAILED} Kernel: launch 2 (aten::sqrt, aten::sub)")
    assert float(re.search(r"absolute difference: (\S+)\. ", kernel)[1]) == pytest.approx(
        0.01, 1e-3
    )
    inputs = load_file(kernel.partition("Its inputs are in ")[2])
    assert [1, 2, 3, 4, 5, 6] in [tensor.tolist() for tensor in inputs.values()]
    assert last == "went on to torch.Size([6])"
    assert len(regions) == (way == "compile")
    for region in regions:
        assert re.match(f"{FAILED} Kernel: region_1 .* result 0 differs from the CPU's", region)
        assert torch.load(region.partition("are in ")[2])[0].tolist() == [1, 2, 3, 4, 5, 6]


def test_the_tolerances_can_be_widened(run_with_wrong_kernel):
    wide = {"INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL": "rtol=0, atol = 2e-2"}
    assert FAILED not in run_with_wrong_kernel(WAY="compile", **wide)


def test_bad_tolerances_are_named(monkeypatch):
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY", "on")
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY_RTOL_ATOL", "rtol=-1")
    with pytest.raises(RuntimeError, match=r'RTOL_ATOL should be like .*, not "rtol=-1"'):
        captured(lambda: None)


def test_right_kernels_pass_and_the_check_changes_nothing(monkeypatch, capfd):
    def function(x, weight):
        hidden = functional.dropout(functional.gelu(x.mul_(0.5) @ weight), 0.3)
        heads = hidden.view(1, 2, 4, 32)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2)
        return mixed.softmax(-1), x[1:].log()

    def run():
        torch.compiler.reset()
        torch.manual_seed(0)
        compiled = torch.compile(function, fullgraph=True)
        x, weight = torch.randn(9, 8, device="npu")[1:], torch.randn(8, 32, device="npu")
        compiled(x, weight)
        with counting() as moved:
            results = compiled(x, weight)
        return [tensor.nan_to_num().tolist() for tensor in (*results, x)], moved

    unchecked = run()
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY", "1")
    assert run() == unchecked
    assert capfd.readouterr().out == ""


def test_a_conjugate_argument_raises_no_false_alarm(monkeypatch, capfd):
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY", "1")
    x = torch.randn(5, dtype=torch.complex64).npu().conj()
    torch.testing.assert_close(torch.compile(lambda x: x * 2)(x).cpu(), x.cpu() * 2)
    assert capfd.readouterr().out == ""
