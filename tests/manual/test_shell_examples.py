"""Each page's shell examples, as they are written, in a fresh clone of the last commit."""

import pytest

from pages import ACTIVATED, ROOT, blocks, loopback_ranks, shell

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if "```sh" in page.read_text() and page.name != "recipes.md"  # which has its own tests
]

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, clone, tmp_path):
    script, folder, settings = blocks("sh", page.read_text()), clone, {}
    if "train.py" in script:
        folder, settings = tmp_path, ACTIVATED | loopback_ranks(tmp_path)
        (folder / "train.py").write_text(TRAIN)
    elif "pip install" in script:
        script = f"python3 -m venv {tmp_path}/venv; . {tmp_path}/venv/bin/activate\n{script}"
    elif "python -m torch_cairn" in script:
        folder, settings = tmp_path, ACTIVATED
    script = script.replace("/path/to/cairn", str(clone)).replace("$HOME", str(tmp_path))
    shell(script, folder, **settings)
