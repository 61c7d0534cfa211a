"""A model file of each version of the format still opens, and gives what it gave."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import torch_cairn

VERSIONS = sorted(Path(__file__).parent.glob("model-v*"))


@pytest.mark.parametrize("folder", VERSIONS or [None], ids=lambda path: path.name)
def test_a_pinned_model_file_gives_its_outputs(folder):
    model = torch_cairn.load(folder / "model.safetensors")
    inputs = load_file(folder / "inputs.safetensors")
    found = {
        f"{number}.{method}.{name}": own
        for number, method in enumerate(["forward", "step", "step"])
        for name, own in getattr(model, method)(**inputs).items()
    }
    # Sums round differently from one instruction set to another.
    expected = load_file(folder / "outputs.safetensors")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
