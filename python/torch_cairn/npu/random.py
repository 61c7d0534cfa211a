"""The default generator. Its state is 16 bytes: the seed, then the offset."""

from collections.abc import Iterable

import torch

from torch_cairn import _C
from torch_cairn.npu._device import DeviceLike, current_device, index_of

default_generators: tuple[torch.Generator, ...] = (_C.default_generator(),)


def get_rng_state(device: DeviceLike = "npu") -> torch.Tensor:
    return default_generators[index_of(device)].get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in default_generators]


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "npu") -> None:
    default_generators[index_of(device)].set_state(new_state)


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    default_generators[current_device()].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in default_generators:
        generator.manual_seed(int(seed))


def seed() -> None:
    default_generators[current_device()].seed()


def seed_all() -> None:
    manual_seed_all(default_generators[0].seed())


def initial_seed() -> int:
    return default_generators[current_device()].initial_seed()
