"""Packed copies of weights that belong to the caller, who may write or free them at any time.

A copy is made again once a source's stamp has changed, and is dropped with any source's storage.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from torch_cairn import _C
from torch_cairn.npu import graphs, streams

Packer = Callable[..., Tensor]  # equal ones make the same from the same tensors

_copies: dict[Hashable, "_Copy"] = {}
_traced: ContextVar[frozenset[int]] = ContextVar("traced", default=frozenset())


class _Copy:
    def __init__(self, key: Hashable, pack: Packer, sources: tuple[Tensor, ...]) -> None:
        def drop(_: object, copies: dict[Hashable, _Copy] = _copies) -> None:
            copies.pop(key, None)

        self.pack = pack
        self.storages = [weakref.ref(own.untyped_storage(), drop) for own in sources]
        self.views = tuple(map(_view_of, sources))
        self.stamps: list[int] | None = None
        self.packed: Tensor | None = None

    def is_current(self) -> bool:
        """A graph can keep a copy beyond its sources, and it then stays as it is."""
        storages = [own() for own in self.storages]
        stamps = [_C.stamp(own) for own in storages if own is not None]
        return len(stamps) < len(storages) or stamps == self.stamps

    def refresh(self) -> None:
        """In place, as graphs read this memory."""
        if self.is_current():
            return
        storages = [storage for own in self.storages if (storage := own()) is not None]
        stamps = [_C.stamp(own) for own in storages]
        with torch.inference_mode(False), torch.no_grad():
            sources = [
                torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
                for storage, (dtype, *layout) in zip(storages, self.views, strict=True)
            ]
            packed = self.pack(*sources)
            self.packed = packed if self.packed is None else self.packed.copy_(packed)
        streams.current_stream(packed.device).synchronize()  # any stream may read it next
        self.stamps = stamps


def _view_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def packed(pack: Packer, *sources: Tensor) -> Tensor:
    """`pack(*sources)`, which runs again only where the last result may not be used."""
    if not all(own.device.type == "npu" and own.numel() for own in sources):
        return pack(*sources)
    key = pack, *((id(own.untyped_storage()), _view_of(own)) for own in sources)
    copy = _copies.get(key) or _copies.setdefault(key, _Copy(key, pack, sources))
    if not _C.is_capturing():
        copy.refresh()
    elif not copy.is_current() or not (
        id(copy.packed) in _traced.get() or graphs._call_before_replays(copy.refresh)
    ):
        return pack(*sources)  # the graph itself may write the sources, so it packs at each replay
    assert copy.packed is not None
    return copy.packed


def copies_of(weights: Sequence[Tensor]) -> tuple[Hashable, list[Tensor]]:
    """The copies that were made from these weights alone, up to date, for a trace to take as
    arguments. With them comes a key that says which weights each was made from, and how."""
    if not _copies or _C.is_capturing():
        return (), []
    places = {id(own.untyped_storage()): place for place, own in enumerate(weights)}
    found = []
    for copy in list(_copies.values()):
        sources = tuple(places.get(id(own()), -1) for own in copy.storages)
        if -1 not in sources:
            copy.refresh()
            assert copy.packed is not None
            found.append(((sources, copy.pack, copy.views), copy.packed))
    return tuple(key for key, _ in found), [own for _, own in found]


@contextlib.contextmanager
def tracing(arguments: Sequence[Tensor]) -> Iterator[None]:
    """A trace may use a copy that is among its arguments."""
    token = _traced.set(frozenset(map(id, arguments)))
    try:
        yield
    finally:
        _traced.reset(token)
