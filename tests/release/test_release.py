"""What was written or stored with a release still works. Each folder here pins one release."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/python_api.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES or [None], ids=lambda path: path.name)


def as_before(parameter, old):
    """An op's argument may come to take None as well."""
    name, *rest = parameter
    narrow = [re.sub(r"^Optional\[(.*)\] ", r"\1 ", name), *rest]
    return narrow if narrow in old else parameter


def takes_the_same_calls(old, new):
    """Parameters may be added, with defaults, after the positional ones that there were."""
    new = [as_before(p, old) for p in new]
    positional = [p for p in old if "POSITIONAL" in p[1]]
    added = [p for p in new if p not in old]
    return (
        new[: len(positional)] == positional
        and all(p in new for p in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_python_names_keep_their_parameters_and_values(release):
    # In a new process, since other tests hide torch_npu from this one.
    code = "import json, surface; print(json.dumps(surface.python_api()))"
    now = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=release.parent))
    broken = {
        name: (old, now.get(name))
        for name, old in json.loads((release / "python_api.json").read_text()).items()
        if old != now.get(name)
        and not (isinstance(now.get(name), list) and takes_the_same_calls(old, now[name]))
    }
    assert broken == {}


def test_a_seed_gives_the_same_numbers(release):
    pinned, now = json.loads((release / "numbers.json").read_text()), surface.numbers()
    assert {name: now[name] for name in pinned} == pinned


def test_saved_tensors_and_generator_states_load(release):
    loaded = torch.load(release / "saved.pt")
    torch.testing.assert_close(loaded, surface.things_to_save(), rtol=0, atol=0, check_stride=True)
    assert loaded["view"].untyped_storage().data_ptr() == loaded["whole"].data_ptr()
    generator = torch.Generator("npu").set_state(loaded["state"])
    assert torch.equal(torch.rand(5, device="npu", generator=generator), loaded["next draw"])
