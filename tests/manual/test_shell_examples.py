"""Each page's shell examples, as they are written, in a fresh clone of the last commit."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# What the examples call train.py.
TRAIN = """
import os, torch, torch_cairn

x = torch.ones(4, device="npu:" + os.environ.get("LOCAL_RANK", "0"))
if "RANK" in os.environ:
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    torch.distributed.init_process_group("hccl", f"file://{os.getcwd()}/ranks", **place)
    torch.distributed.all_reduce(x)
    torch.distributed.destroy_process_group()
assert x.sum().item() == 4 * int(os.environ.get("WORLD_SIZE", 1))
"""


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual") / "cairn"
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```sh" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_run(page, clone, tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    settings = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    folder = clone
    if "train.py" in script:
        folder = tmp_path
        (folder / "train.py").write_text(TRAIN)
        settings["PATH"] = f"{Path(sys.executable).parent}:{settings['PATH']}"
        # torchrun meets through a file, so that nothing listens beyond loopback.
        settings |= {
            "GLOO_SOCKET_IFNAME": "lo",
            "PET_RDZV_BACKEND": "c10d",
            "PET_RDZV_CONF": "store_type=file",
            "PET_RDZV_ENDPOINT": str(tmp_path / "agents"),
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        }
    elif "pip install" in script:
        script = f"python3 -m venv {tmp_path}/venv; . {tmp_path}/venv/bin/activate\n{script}"
    script = script.replace("/path/to/cairn", str(clone)).replace("$HOME", str(tmp_path))
    assert subprocess.run(["bash", "-ec", script], cwd=folder, env=settings).returncode == 0
