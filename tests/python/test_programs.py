"""Runs the tests in programs/, each of which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import output_of, run_python

PROGRAMS = Path(__file__).with_name("programs")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def start(*arguments, **settings):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize(
    ("name", "devices"), [("two_devices", " 4, 6"), ("libraries", "0"), ("written_for_cuda", "0")]
)
def test_program(name, devices):
    finish(start("-m", "pytest", PROGRAMS / f"{name}.py", ASCEND_RT_VISIBLE_DEVICES=devices))


def test_two_ranks_under_torchrun(tmp_path):
    """They meet through files, because PyTorch's TCP store listens on every interface."""
    meeting = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={tmp_path}/agents",
    ]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
        *meeting,
    ]
    job = [PROGRAMS / "rank.py", "work_together", tmp_path]
    process = start(*launcher, *job, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", **LOOPBACK)
    assert finish(process).count("rank done") == 2


def test_a_rank_that_dies_gives_the_other_an_error(tmp_path):
    job = [PROGRAMS / "rank.py", "lose_a_rank", tmp_path]
    ranks = [start(*job, RANK=str(rank), **LOOPBACK) for rank in range(2)]
    assert ["rank done" in finish(process) for process in ranks] == [True, False]


def start_ordered_ranks(job, folder):
    program = PROGRAMS / "ordered_rank.py"
    return [start(program, job, folder, RANK=str(rank), **LOOPBACK) for rank in range(2)]


def test_collectives_keep_the_order_of_their_calls(tmp_path):
    first, second = start_ordered_ranks("keep_order", tmp_path)
    try:
        assert "rank done" in finish(first)
        finish(second)
    finally:
        second.kill()


def test_exit_waits_for_no_receive_and_no_interrupted_collective(tmp_path):
    first, second = start_ordered_ranks("leave_work_behind", tmp_path)
    try:
        assert "rank done" in finish(first)
    finally:
        (tmp_path / "ended").touch()
        finish(second)


def test_the_list_of_devices_is_read_until_the_first_use():
    source = """
        import os, pytest, torch, torch_cairn
        for value in ("", "-1", "3", "'0, 1,2'"):
            os.environ["ASCEND_RT_VISIBLE_DEVICES"] = value
            print(torch.npu.device_count(), torch.npu.is_available())
        for value in ("0,0", "one", "0;1", ",".join(map(str, range(17))), ""):
            os.environ["ASCEND_RT_VISIBLE_DEVICES"] = value
            if value:
                with pytest.raises(RuntimeError, match="ASCEND_RT_VISIBLE_DEVICES should"):
                    torch.ones(1, device="npu")
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0,1"
        torch.ones(1, device="npu:1")
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"
        print(torch.npu.device_count())
    """
    assert output_of(source) == "0 False\n0 False\n1 True\n3 True\n2\n"


def test_a_real_torch_npu_is_not_replaced(tmp_path):
    (tmp_path / "torch_npu").mkdir()
    (tmp_path / "torch_npu/__init__.py").write_text("maker = 'Huawei'")
    source = f"""
        import importlib.metadata, sys
        names = {{own.name for own in importlib.metadata.distributions()}}
        print("torch-npu" in names, importlib.metadata.version("torch_npu").endswith("+cairn"))
        sys.path.append({str(tmp_path)!r})
        import torch_npu
        print(torch_npu.maker)
    """
    assert output_of(source) == "False True\nHuawei\n"


def test_a_build_for_another_pytorch_says_so():
    result = run_python("import torch; torch.__version__ = '1.0.0'; import torch_cairn")
    assert "ImportError: torch_cairn was built for PyTorch" in result.stderr
