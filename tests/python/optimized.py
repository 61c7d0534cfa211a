"""What the tests of optimize() share."""

import contextlib
import copy
import warnings
from unittest import mock

import torch
from torch import nn

import torch_cairn


@contextlib.contextmanager
def module_calls():
    """A list that grows with each call of a module. A replay adds just the model itself."""
    calls, original = [], torch.nn.Module._call_impl

    def counting(self, *args, **kwargs):
        calls.append(type(self).__name__)
        return original(self, *args, **kwargs)

    with mock.patch.object(torch.nn.Module, "_call_impl", counting):
        yield calls


@contextlib.contextmanager
def reasons():
    """A list that ends up with optimize()'s warnings."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(own.message) for own in caught if "optimize" in str(own.message)]


def pair(model):
    """The model on the npu, and an optimised copy."""
    model = model.eval().to("npu")
    return model, torch_cairn.optimize(copy.deepcopy(model))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(8, 8), function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def sample(rows=4):
    return torch.randn(rows, 8).npu()


def agree(plain, fast, *args, **kwargs):
    """Through the eager call, the trace and a replay. Gives whether the last was a replay."""
    for _ in range(3):
        with module_calls() as calls:
            result = fast(*args, **kwargs)
        torch.testing.assert_close(result, plain(*args, **kwargs), rtol=0, atol=0)
    return len(calls) == 1
