"""Compares a job with what it gives in a process that has no Cairn.

Run as a program, this file is that process. So a module of jobs must not import Cairn.
"""

import functools
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only


def _run(job, device):
    from accelerate.state import AcceleratorState, GradientState

    torch.manual_seed(0)
    # Accelerate keeps its device and precision in singletons, and in the environment.
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        try:
            results = job(device, Path(folder))
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), results)


@functools.cache
def _stock_results(module):
    with tempfile.NamedTemporaryFile() as file:
        ended = subprocess.run([sys.executable, __file__, module, file.name], check=False)
        return None if ended.returncode else torch.load(file.name)


def compared(tolerance=1e-4):
    """Makes tests of `job(device, folder)`. On the CPU, no bit of its results may change."""

    def decorate(job):
        @pytest.mark.parametrize("device", ["cpu", "npu"])
        def test(device):
            stock = _stock_results(job.__module__)
            assert stock, "this module's jobs fail even without Cairn"
            actual, expected = _run(job, device), stock[job.__name__]
            bound = tolerance if device == "npu" else 0
            torch.testing.assert_close(actual, expected, atol=bound, rtol=bound)

        test.job = job
        return test

    return decorate


def assert_on(device, model):
    assert {parameter.device.type for parameter in model.parameters()} == {device}


if __name__ == "__main__":
    sys.modules["torch_npu"] = sys.modules["torch_cairn"] = None
    tests = vars(importlib.import_module(sys.argv[1]))
    jobs = {
        name: test.job
        for name, test in tests.items()
        if name[:5] == "test_" and vars(test).get("job")
    }
    torch.save({name: _run(job, "cpu") for name, job in jobs.items()}, sys.argv[2])
