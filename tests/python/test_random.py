"""Generators, and random ops as PyTorch reaches them."""

import copy
import struct

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from support import FLOATS, no_host_calls


def ones(size=500):
    return torch.ones(size, device="npu")


NATIVE = {
    "rand": lambda g: torch.rand(500, device="npu", generator=g),
    "randn": lambda g: torch.randn(500, device="npu", dtype=torch.bfloat16, generator=g),
    "normal": lambda g: torch.normal(2.0, 3.0, (500,), device="npu", generator=g),
    "randint": lambda g: torch.randint(-5, 99, (500,), device="npu", generator=g),
    "random_": lambda g: ones().int().random_(generator=g),
    "bernoulli": lambda g: torch.bernoulli(ones() / 3, generator=g),
    "bernoulli_": lambda g: ones().bernoulli_(0.5, generator=g),
    "exponential": lambda g: ones().exponential_(2, generator=g),
    "randperm": lambda g: torch.randperm(500, device="npu", generator=g),
    "multinomial": lambda g: ones().multinomial(50, generator=g),
    "replacement": lambda g: ones().multinomial(900, True, generator=g),
}
ON_HOST = {
    "poisson": lambda g: torch.poisson(ones() * 4, generator=g),
    "cauchy": lambda g: ones().cauchy_(generator=g),
    "gamma": lambda g: torch._standard_gamma(ones(), generator=g),
    "complex": lambda g: torch.randn(500, device="npu", dtype=torch.cfloat, generator=g),
}
WITHOUT_GENERATOR = {
    "dropout": lambda _: F.dropout(ones()),
    "complex_dropout": lambda _: torch.native_dropout(ones().cfloat(), 0.5, True)[0],
    "rrelu": lambda _: F.rrelu(-ones(), training=True),
    "rand_like": lambda _: torch.rand_like(ones()),
}
ALL = NATIVE | ON_HOST | WITHOUT_GENERATOR


@pytest.mark.parametrize("name", ALL)
def test_the_seed_decides_and_the_cpu_generator_is_untouched(name):
    draws = []
    for mode in (0, 1, 2):
        torch.npu.set_task_queue_enable(mode)
        torch.npu.manual_seed(3)
        state = torch.get_rng_state()
        draws.append(ALL[name](None).cpu())
        assert not torch.equal(ALL[name](None).cpu(), draws[0])
        assert torch.equal(torch.get_rng_state(), state)
        assert torch.equal(draws[-1], draws[0])
        torch.rand(1)


@pytest.mark.parametrize("name", NATIVE | ON_HOST)
def test_a_users_generator_stands_alone(name):
    state = torch.npu.get_rng_state()
    own = ALL[name](torch.Generator("npu").manual_seed(8))
    assert torch.equal(torch.npu.get_rng_state(), state)
    torch.manual_seed(8)
    assert torch.equal(own, ALL[name](None))
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator"):
        ALL[name](torch.Generator())


def test_the_common_distributions_are_native():
    with no_host_calls():
        for draw in NATIVE.values():
            draw(None)


def test_the_state_is_the_seed_and_then_the_offset():
    generator = torch.Generator("npu").manual_seed(2**63 + 5)
    NATIVE["rand"](generator)
    state = generator.get_state()
    assert (state.dtype, state.device.type) == (torch.uint8, "cpu")
    assert struct.unpack("<Qq", bytes(state.tolist())) == (2**63 + 5, 4)
    second = NATIVE["rand"](generator)
    generator.set_state(state)
    assert torch.equal(NATIVE["rand"](generator), second)
    generator.set_state(state[:8])
    assert (generator.initial_seed(), generator.get_offset()) == (2**63 + 5, 0)


def test_a_bad_state_is_refused_and_changes_nothing():
    before = torch.npu.get_rng_state()
    with pytest.raises(RuntimeError, match="RNG state is wrong size"):
        torch.npu.set_rng_state(before[:9])
    with pytest.raises(RuntimeError, match="offset must be a multiple of 4"):
        torch.npu.set_rng_state(before + 1)
    with pytest.raises(RuntimeError, match="offset must be a multiple of 4"):
        torch.npu.default_generators[0].set_offset(2)
    assert torch.equal(torch.npu.get_rng_state(), before)


def test_states_are_shared_or_copied():
    generator = torch.Generator("npu").manual_seed(1)
    other = torch.Generator("npu")
    other.graphsafe_set_state(generator.graphsafe_get_state())
    copies = [generator.clone_state(), copy.deepcopy(generator)]
    first = NATIVE["rand"](other)
    assert generator.get_offset() == other.get_offset() == 4
    assert all(torch.equal(NATIVE["rand"](each), first) for each in copies)


def test_a_stored_seed_keeps_its_numbers():
    torch.manual_seed(0)
    # The top 24 bits of the first word of Philox4x32-10's answer for a zero counter and key.
    assert torch.rand(1, device="npu").item() == 0x6627E8 / 2**24


@pytest.mark.parametrize("dtype", FLOATS)
def test_ranges_and_dropout(dtype):
    uniform = torch.rand(100_000, device="npu", dtype=dtype)
    assert uniform.min() >= 0
    assert uniform.max() < 1
    x = torch.ones(100_000, device="npu", dtype=dtype, requires_grad=True)
    y = F.dropout(x, 0.75)
    y.backward(torch.ones_like(y))
    assert set(y.tolist()) == {0, 4}
    assert abs(y.float().mean().item() - 1) < 0.03
    assert torch.equal(x.grad, y)


def test_checkpointing_repeats_the_mask():
    x = ones().requires_grad_()
    for reentrant in (False, True):
        x.grad = None
        y = checkpoint(F.dropout, x, use_reentrant=reentrant)
        y.sum().backward()
        assert torch.equal(x.grad, y)
