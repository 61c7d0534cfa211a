"""What a model file takes for a constant must really be one."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import torch_cairn


@dataclasses.dataclass
class Options:
    scale: float


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, option):
        return self.function(x, option)


class KeepsTheFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = None

    def forward(self, x):
        if self.first is None:
            self.first = x.clone()
        return self.first ^ x


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (lambda x, own: x * float(own), np.float32),
        (lambda x, own: x * float(own[1000]), lambda n: np.eye(1, 2000, 1000)[0] * n),
        (lambda x, own: x * own.scale, Options),
        (lambda x, own: x * max(own), lambda n: {n, 0}),
        (lambda x, own: own(x), {2: torch.relu, 3: torch.abs}.get),
    ],
)
def test_another_value_for_a_constant_is_refused(tmp_path, function, make):
    x = torch.tensor([-1.0, 2.0])
    torch_cairn.export(Applies(function), (x, make(2)), tmp_path / "model")
    loaded = torch_cairn.load(tmp_path / "model")
    assert loaded(x, make(2)).tolist() == function(x, make(2)).tolist()
    with pytest.raises(ValueError, match="constant of the file"):
        loaded(x, make(3))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
def test_an_integer_input_that_the_first_call_keeps_is_noticed(tmp_path, dtype):
    with pytest.raises(RuntimeError, match="disagrees"):
        torch_cairn.export(KeepsTheFirst(), torch.zeros(3, dtype=dtype), tmp_path / "model")
