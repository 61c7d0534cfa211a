"""Each device's default generator. Its state is 16 bytes: the seed, then the offset."""

import functools
from collections.abc import Iterable

import torch

from torch_cairn import _C
from torch_cairn.npu._device import DeviceLike, current_device, device_count, index_of

_generator = functools.cache(_C.default_generator)


def _all_generators() -> tuple[torch.Generator, ...]:
    return tuple(map(_generator, range(device_count())))


def get_rng_state(device: DeviceLike = "npu") -> torch.Tensor:
    return _generator(index_of(device)).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in _all_generators()]


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "npu") -> None:
    _generator(index_of(device)).set_state(new_state)


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    _generator(current_device()).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in _all_generators():
        generator.manual_seed(int(seed))


def seed() -> None:
    _generator(current_device()).seed()


def seed_all() -> None:
    manual_seed_all(_generator(current_device()).seed())


def initial_seed() -> int:
    return _generator(current_device()).initial_seed()
