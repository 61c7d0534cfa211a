"""Where optimize() finds the Python state that a model depends on."""

import collections
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import torch_cairn
from optimized import Apply, agree, pair, reasons, sample


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def on_a_parameter(model, _):
    model.layer.weight.gain = 1.0
    return lambda: model.layer.weight.gain, vars(model.layer.weight)


def new_on_a_parameter(model, _):
    return lambda: getattr(model.layer.bias, "gain", 1.0), vars(model.layer.bias)


def on_a_subclass(base):
    def hide(*_):
        own = type("Settings", (base,), {})()
        own.gain = 1.0
        return lambda: own.gain, vars(own)

    return hide


def on_a_function(*_):
    @torch.no_grad()
    def read():
        return read.gain

    read.gain = 1.0
    return read, vars(read)


def behind(hold, read):
    def hide(*_):
        holder = hold(table := {"gain": 1.0})
        return lambda: read(holder), table

    return hide


def in_a_special_method(*_):
    table = {"gain": 1.0}
    own = type("Settings", (), {"__getitem__": lambda _, name: table[name]})()
    return lambda: own["gain"], table


def in_a_module(read):
    def hide(model, monkeypatch):
        package, settings = types.ModuleType("mine"), types.ModuleType("mine.settings")
        package.settings, settings.gain = settings, 1.0
        monkeypatch.setitem(sys.modules, "mine", package)
        monkeypatch.setitem(sys.modules, "mine.settings", settings)
        return read(model, package), vars(settings)

    return hide


def import_inside():
    import mine.settings

    return mine.settings.gain


def import_relatively():
    from .settings import gain

    return gain


def as_an_attribute(model, package):
    model.settings = package.settings
    return lambda: getattr(model.settings, "gain", None)


HIDING_PLACES = {
    "a parameter's attribute": on_a_parameter,
    "a parameter's new attribute": new_on_a_parameter,
    "a dict's attribute": on_a_subclass(dict),
    "a list's attribute": on_a_subclass(list),
    "a tuple's attribute": on_a_subclass(tuple),
    "a function's attribute": on_a_function,
    "a deque's item": behind(lambda own: collections.deque([own]), lambda own: own[0]["gain"]),
    "a built-in method": behind(lambda own: own.get, lambda get: get("gain")),
    "a view": behind(dict.values, sum),
    "a proxy": behind(types.MappingProxyType, lambda own: own["gain"]),
    "a special method": in_a_special_method,
    "an import": in_a_module(lambda *_: import_inside),
    "a relative import": in_a_module(
        lambda *_: types.FunctionType(import_relatively.__code__, {"__package__": "mine"})
    ),
    "a submodule": in_a_module(lambda _, package: lambda: package.settings.gain),
    "a module that is an attribute": in_a_module(as_an_attribute),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_setting_is_followed_wherever_it_is_kept(place, monkeypatch):
    model = Apply(lambda self, x: self.layer(x) * self.read()).npu()
    model.read, table = HIDING_PLACES[place](model, monkeypatch)
    fast, x = torch_cairn.optimize(model), sample()
    assert agree(model.layer, fast, x)
    table["gain"] = 2.0
    assert agree(lambda x: model.layer(x) * 2, fast, x)


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_the_longest_array_that_is_compared_by_value(make):
    gains, x = make(4096), sample()
    plain, fast = pair(Apply(lambda self, x: self.layer(x) * float(gains[-1])))
    assert agree(plain, fast, x)
    np.asarray(gains)[-1] = 2
    assert agree(plain, fast, x)


class Growing(dict):
    __slots__ = ()

    def __getattr__(self, name):
        return self.setdefault(name, Growing())


@pytest.mark.parametrize(
    "make", [Growing, lambda: np.random.rand, lambda: torch.empty(8, dtype=torch.uint4)]
)
def test_an_odd_attribute_is_no_obstacle(make):
    plain, fast = pair(Apply(lambda self, x: self.layer(x)))
    fast.odd = [make()]
    assert agree(plain, fast, sample())


class PerThread(threading.local):
    def __init__(self):
        self.gains = [1.0]


class Proxy:
    def __init__(self):
        self.target = types.SimpleNamespace(gains=[1.0])

    __dict__ = property(lambda self: vars(self.target))
    gains = property(lambda self: self.target.gains)


class Gain(nn.Module):
    def forward(self, x):
        return x * self.settings.gains[0]


@pytest.mark.parametrize("kind", [PerThread, Proxy])
def test_settings_whose_attributes_lie_elsewhere_are_followed(kind):
    model, x = torch_cairn.optimize(Gain()), torch.ones(2, device="npu")
    model.settings = kind()
    with reasons() as found:
        for gain in (2.0, 3.0):
            model.settings.gains[0] = gain
            assert [model(x).tolist() for _ in range(3)] == [[gain, gain]] * 3
    assert not found


INSTALLED = """
import itertools
import torch

GAIN, UPLOADS = 2.0, itertools.count()

class Model(torch.nn.Module):
    def forward(self, x):
        return self.scaled(x)

    def scaled(self, x):
        return x * GAIN

    def upload(self):
        return next(UPLOADS)
"""


def installed(monkeypatch, source):
    package = types.ModuleType("installed")
    package.__file__ = "/lib/site-packages/installed.py"
    monkeypatch.setitem(sys.modules, "installed", package)
    exec(source, vars(package))
    return package


def test_an_installed_model_depends_only_on_the_methods_that_it_calls(monkeypatch):
    package = installed(monkeypatch, INSTALLED)
    model, x = torch_cairn.optimize(package.Model()), torch.ones(2, device="npu")
    with reasons() as found:
        for package.GAIN in (2.0, 3.0):
            assert [model(x).tolist() for _ in range(3)] == [[package.GAIN] * 2] * 3
    assert not found


class Processed(nn.Module):
    def forward(self, x):
        return self.processor(x)


def test_a_patch_to_a_librarys_callable_class_is_seen():
    processor = type("Processor", (), {"__module__": "diffusers.models"})
    model, x = torch_cairn.optimize(Processed()), torch.ones(2, device="npu")
    model.processor = processor()
    with reasons() as found:
        for gain in (2.0, 3.0):
            processor.__call__ = lambda _, x, gain=gain: x * gain
            assert [model(x).tolist() for _ in range(3)] == [[gain, gain]] * 3
    assert not found


CALLED_UNNAMED = """
import torch

GAIN = 2.0

class Overriding(torch.nn.Conv1d):
    def __init__(self):
        super().__init__(1, 1, 1)

    def _conv_forward(self, x, weight, bias):
        return x * GAIN

class Dispatching(torch.nn.Module):
    mode = "scaled"

    def forward(self, x):
        return getattr(self, f"forward_{self.mode}")(x)

    def forward_scaled(self, x):
        return x * GAIN
"""


@pytest.mark.parametrize("kind", ["Overriding", "Dispatching"])
def test_an_installed_model_depends_on_methods_that_its_code_does_not_name(monkeypatch, kind):
    package = installed(monkeypatch, CALLED_UNNAMED)
    model, x = torch_cairn.optimize(getattr(package, kind)().npu()), torch.ones(2, device="npu")
    with reasons() as found, torch.no_grad():
        for package.GAIN in (2.0, 3.0):
            assert [model(x).tolist() for _ in range(3)] == [[package.GAIN] * 2] * 3
    assert not found
