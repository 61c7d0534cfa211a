"""Settings as people type them, through `cairn info`."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import torch_cairn

COMMAND = Path(torch_cairn._C.__file__).with_name("cairn")


def info(home, **settings):
    """The facts, or the error."""
    result = subprocess.run(
        [COMMAND, "info"],
        env=os.environ | {"HOME": str(home)} | settings,
        cwd=home,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        return result.stderr
    return dict(re.split(r"  +", line, maxsplit=1) for line in result.stdout.splitlines())


@pytest.mark.parametrize(
    ("name", "typed", "fact", "shown"),
    [
        ("TASK_QUEUE_ENABLE", " '2' ", "task queue mode", "2"),
        ("TASK_QUEUE_ENABLE", '""', "task queue mode", "1"),
        ("PER_STREAM_QUEUE", "On", "queue per stream", "yes"),
        ("ASCEND_LAUNCH_BLOCKING", '" TRUE "\r', "launch blocking", "yes"),
        ("ASCEND_LAUNCH_BLOCKING", "no", "launch blocking", "no"),
        ("ASCEND_RT_VISIBLE_DEVICES", '"0, 3"', "devices", "2"),
        ("CAIRN_NUM_THREADS", "\t3", "threads", "3"),
        ("CAIRN_RAM_BUDGET", "'1.5 gib'", "ram budget", "1536 MiB"),
        ("CAIRN_RAM_BUDGET", "", "ram budget", "none"),
        ("CAIRN_RAM_BUDGET", "Off", "ram budget", "none"),
        ("CAIRN_SPILL_TO", "disk, Nvme_Mmap", "spill to", "DISK, NVME_MMAP"),
        ("CAIRN_GPU", " '0' ", "gpu", "0"),
        ("CAIRN_SPILL_DIR", '"~/my földer"', "spill folder", "{}/my földer"),
        ("CAIRN_SPILL_DIR", "the kids'", "spill folder", "{}/the kids'"),
    ],
)
def test_it_works(tmp_path, name, typed, fact, shown):
    assert info(tmp_path, **{name: typed})[fact] == shown.format(tmp_path)


@pytest.mark.parametrize(
    ("name", "typed", "cause"),
    [
        ("TASK_QUEUE_ENABLE", "true", 'should be 0, 1 or 2, not "true"'),
        ("CAIRN_NUM_THREADS", "two", "a whole number"),
        ("ASCEND_RT_VISIBLE_DEVICES", "all", "such as 0,1"),
        ("CAIRN_RAM_BUDGET", "12 gigs", "a size such as"),
        ("CAIRN_RAM_BUDGET", "1,5G", "a size such as"),
        ("CAIRN_RAM_BUDGET", "on", "a size such as"),
        ("CAIRN_RAM_BUDGET", "0", "or none"),
        ("CAIRN_SPILL_TO", "ssd", "not a tier"),
        ("CAIRN_TIER_BUDGETS", "DISK:2G", "like DISK=20G"),
        ("CAIRN_GPU", "0,1", "a GPU's number"),
        ("CAIRN_SPILL_DIR", "~root/spill", "only ~/"),
        ("CAIRN_DISK_DIR", "true", "should be a path"),
        ("CAIRN_TRACE", "1", "should be a path"),
        ("CAIRN_TRACE", "~/absent/trace.json", "No such file"),
    ],
)
def test_it_names_the_cause_and_makes_no_file(tmp_path, name, typed, cause):
    error = info(tmp_path, **{name: typed})
    assert name in error
    assert cause in error
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("typed", "files"), [("'~/my träce.json'", ["my träce.json"]), ("0", [])])
def test_a_trace_goes_where_it_is_told(tmp_path, typed, files):
    assert "version" in info(tmp_path, CAIRN_TRACE=typed)
    assert [path.name for path in tmp_path.iterdir()] == files
