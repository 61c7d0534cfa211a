"""Puts a CPU model's tensors on the npu for as long as export runs."""

import collections
import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def is_wrapper(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and hasattr(tensor, "__tensor_flatten__")


def plain_parts(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The tensors that have its memory. A wrapper's only part keeps the wrapper's name."""
    if not is_wrapper(tensor):
        yield name, tensor
        return
    parts = tensor.__tensor_flatten__()[0]  # type: ignore[attr-defined]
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


def _set_data(tensor: Tensor, data: Tensor, attributes: dict[str, object]) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.data = data
    vars(tensor).update(attributes)


@contextlib.contextmanager
def moved(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Each tensor stays the same object, and gets its own memory back untouched."""
    on_cpu = {id(own): own for own in tensors if own.is_cpu and own.layout == torch.strided}
    plain = {id(part): part for own in on_cpu.values() for _, part in plain_parts("", own)}
    by_storage = collections.defaultdict(list)
    for own in plain.values():
        by_storage[own.untyped_storage()._cdata].append(own)
    with contextlib.ExitStack() as undo:
        wrappers = [own for own in on_cpu.values() if is_wrapper(own)]
        for own in (*wrappers, *plain.values()):
            undo.callback(_set_data, own, own.data, dict(vars(own)))
        for sharers in by_storage.values():
            for own, twin in zip(sharers, _copies_of(sharers, device), strict=True):
                _set_data(own, twin, {})
        for own in wrappers:
            _set_data(own, own.to(device), dict(vars(own)))
        yield
