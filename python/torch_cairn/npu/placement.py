"""Keeps the device's tensors within a RAM budget, and the rest in other memory tiers.

A tensor stands for its whole storage here, so its views move with it.
"""

import enum
import os
import warnings
from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any, TypeAlias

from torch import Tensor

from torch_cairn import _C, _serialization
from torch_cairn.npu._device import _lazy_init

__all__ = [
    "PlacementError",
    "Tier",
    "Verdict",
    "configure",
    "demote",
    "pin",
    "promote",
    "stats",
    "summary",
    "tier_of",
    "unpin",
]

_NO_BUDGET = 2**64 - 1


class Tier(enum.IntEnum):
    """Hottest first."""

    VRAM_HOT = 0
    VRAM_WARM = 1
    RAM_HOT = 2
    RAM_WARM = 3
    NVME_MMAP = 4
    DISK = 5
    DISK_COMPRESSED = 6
    NETWORK_PEER = 7

    def __str__(self) -> str:
        return self.name

    def __format__(self, specification: str) -> str:
        return format(self.name, specification)


class Verdict(str, enum.Enum):
    """Each equals its name."""

    OK = "OK"
    PROMOTED = "PROMOTED"
    DEMOTED = "DEMOTED"
    NO_BUDGET = "NO_BUDGET"
    REFUSED_HOTLOCK = "REFUSED_HOTLOCK"
    INVALID = "INVALID"
    NULL = "NULL"


class PlacementError(RuntimeError):
    """A move or a pin was refused, and nothing changed."""

    def __init__(self, verdict: Verdict, reason: str) -> None:
        super().__init__(verdict, reason)
        self.verdict = verdict

    def __str__(self) -> str:
        return f"{self.verdict.name}: {self.args[1]}"


_Tier: TypeAlias = Tier | int | str
_Size: TypeAlias = int | float | str
_Folder: TypeAlias = str | os.PathLike[str]


def _tier(given: _Tier) -> Tier:
    try:
        return Tier[given.strip().upper()] if isinstance(given, str) else Tier(given)
    except (KeyError, ValueError):
        names = ", ".join(Tier.__members__)
        raise PlacementError(Verdict.INVALID, f"{given!r} is none of the tiers: {names}") from None


def _text(name: str, value: object) -> bytes:
    if name != "gpu" and isinstance(value, float) and 0 < value <= 1:
        raise ValueError(f'{name} counts bytes; for a share of the memory, write "{value:.0%}"')
    if isinstance(value, str | bytes | os.PathLike):
        if b"\0" in os.fsencode(value):
            raise ValueError(f"{name} cannot hold a null character")
        return os.fsencode(value)
    if isinstance(value, Mapping):
        return b",".join(_text(name, key) + b"=" + _text(name, size) for key, size in value.items())
    if isinstance(value, Iterable) and not isinstance(value, Tensor):
        return b",".join(_text(name, item) for item in value)
    return b"" if value is None else str(value).encode()


def configure(
    ram: _Size | EllipsisType | None = ...,
    *,
    spill_dir: _Folder | EllipsisType | None = ...,
    disk_dir: _Folder | EllipsisType | None = ...,
    peer: str | Iterable[str] | EllipsisType | None = ...,
    gpu: int | str | EllipsisType | None = ...,
    spill_to: Tier | str | Iterable[Tier | str] | EllipsisType | None = ...,
    budgets: Mapping[Any, _Size] | str | EllipsisType | None = ...,
) -> None:
    """Change the settings that are given, and evict what no longer fits. None is the default.

    Args:
        ram: the budget, as bytes or as "2G", "1.5 GiB" or "50%" of the machine's memory.
        spill_dir: the folder of NVME_MMAP.
        disk_dir: the folder of DISK and DISK_COMPRESSED.
        peer: one or more servers, as "redis://:password@host:6379".
        gpu: the number of the GPU that the VRAM tiers use, or "LOCAL_RANK" for that variable's.
        spill_to: the tiers that eviction fills, in order.
        budgets: a size for any of the other tiers.
    """
    given = {
        "ram": ram,
        "spill_dir": spill_dir,
        "disk_dir": disk_dir,
        "peer": peer,
        "gpu": gpu,
        "spill_to": spill_to,
        "budgets": budgets,
    }
    settings = {name: _text(name, value) for name, value in given.items() if value is not ...}
    _lazy_init()
    notes = _C.configure_placement(settings)
    _serialization.follow_budget()
    for warning in notes:
        warnings.warn(os.fsdecode(warning), RuntimeWarning, stacklevel=2)


def _verdict(outcome: tuple[str, str | None]) -> Verdict:
    name, refusal = outcome
    if refusal is not None:
        raise PlacementError(Verdict(name), refusal)
    return Verdict(name)


def _checked(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    return tensor


def tier_of(tensor: Tensor) -> Tier:
    """The coldest tier that any part must now be fetched from, or the one that it is pinned in."""
    return Tier(_C.tier_of(_checked(tensor)))


def promote(tensor: Tensor, tier: _Tier) -> Verdict:
    """Move the tensor to a hotter tier."""
    return _verdict(_C.move(_checked(tensor), _tier(tier), False))


def demote(tensor: Tensor, tier: _Tier) -> Verdict:
    """Move the tensor to a colder tier. The next op that needs it brings it back."""
    return _verdict(_C.move(_checked(tensor), _tier(tier), True))


def pin(tensor: Tensor) -> Verdict:
    """Keep the tensor in RAM, or in the tier that `promote` or `demote` has just put it in."""
    return _verdict(_C.pin(_checked(tensor)))


def unpin(tensor: Tensor) -> Verdict:
    return _verdict(_C.unpin(_checked(tensor)))


def stats() -> dict[str, Any]:
    """Running counts, and under "tiers" each tier's figures, by its name. No budget is None."""
    _lazy_init()
    tiers = {}
    for tier in Tier:
        budget, size, count, pressure = _C.tier_figures(tier)
        tiers[tier.name] = {
            "bytes": size,
            "count": count,
            "budget": None if budget == _NO_BUDGET else budget,
            "pressure_q10": pressure,
        }
    return {**_C.placement_counts(), "tiers": tiers}


def _size(size: float | None) -> str:
    if size is None:
        return "none"
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"


def _transfers(size: int, nanoseconds: int) -> str:
    if not size or not nanoseconds:
        return _size(size)
    seconds = nanoseconds / 1e9
    return f"{_size(size)} in {seconds:.2f} s ({_size(round(size / seconds))}/s)"


def summary() -> str:
    """`stats()`, as a table for people."""
    figures = stats()
    lines = [f"{'tier':16}{'holds':>12}{'budget':>12}{'full':>6}"]
    for name, tier in figures["tiers"].items():
        share = f"{tier['bytes'] / tier['budget']:.0%}" if tier["budget"] else ""
        lines.append(f"{name:16}{_size(tier['bytes']):>12}{_size(tier['budget']):>12}{share:>6}")
    loaded = figures["bytes_loaded"]
    ahead = f", {figures['bytes_prefetched'] / loaded:.0%} of it ahead of its op" if loaded else ""
    lines += [
        f"{'own files':16}{_size(figures['bytes_in_files']):>12}",
        f"Loaded {_transfers(loaded, figures['loading_ns'])}{ahead}.",
        f"Stored {_transfers(figures['bytes_stored'], figures['storing_ns'])}.",
        f"Ops waited {figures['waiting_ns'] / 1e9:.2f} s for their bytes.",
    ]
    return "\n".join(line.rstrip() for line in lines)
