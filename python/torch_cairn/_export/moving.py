"""Puts a CPU model's tensors on the npu for as long as export runs."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


def _is_wrapper(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and hasattr(tensor, "__tensor_flatten__")


def plain_parts(name: str, tensor: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensors that have its memory. A wrapper's only part keeps the wrapper's name."""
    if not _is_wrapper(tensor):
        yield name, tensor
        return
    parts = tensor.__tensor_flatten__()[0]
    for part in parts:
        yield from plain_parts(name if len(parts) == 1 else f"{name}.{part}", getattr(tensor, part))


def _copies_of(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """They have one storage, and so do their copies."""
    if len(tensors) == 1:
        return [tensors[0].detach().to(device)]
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensors[0].untyped_storage())
    storage = whole.to(device).untyped_storage()
    return [
        torch.empty(0, dtype=own.dtype, device=device).set_(
            storage, own.storage_offset(), own.shape, own.stride()
        )
        for own in tensors
    ]


@contextlib.contextmanager
def tensors_moved(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Each tensor stays the same object, and gets its own memory back untouched."""
    by_storage = collections.defaultdict(list)
    for own in tensors:
        if own.is_cpu and own.layout == torch.strided and not _is_wrapper(own):
            by_storage[own.untyped_storage()._cdata].append(own)
    with contextlib.ExitStack() as undo:
        for sharers in by_storage.values():
            with torch.inference_mode(sharers[0].is_inference()), torch.no_grad():
                for own, twin in zip(sharers, _copies_of(sharers, device), strict=True):
                    undo.callback(setattr, own, "data", own.data)
                    own.data = twin
        yield


@contextlib.contextmanager
def wrappers_moved(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A tensor subclass, such as a quantised weight, cannot take another device's data."""
    twins: dict[int, Tensor] = {}
    tables: list[dict[str, Any]] = [
        table for own in model.modules() for table in (own._parameters, own._buffers, vars(own))
    ]
    with contextlib.ExitStack() as undo:
        for table in tables:
            for name, own in table.items():
                if _is_wrapper(own) and own.is_cpu:
                    if id(own) not in twins:
                        twin = own.detach().to(device)
                        is_parameter = isinstance(own, nn.Parameter)
                        twins[id(own)] = nn.Parameter(twin, False) if is_parameter else twin
                    undo.callback(table.__setitem__, name, own)
                    table[name] = twins[id(own)]
        yield
