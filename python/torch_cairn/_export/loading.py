"""`torch_cairn.load`, and the object that it gives."""

import dataclasses
import errno
import functools
import json
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_cairn import _C, npu
from torch_cairn._export import names

Layouts = dict[str, tuple[torch.dtype, tuple[int, ...]]]


class EntryPoint(NamedTuple):
    """A method for one set of input shapes. Each tensor has a dtype and a shape."""

    name: str
    inputs: Layouts
    outputs: Layouts


@dataclasses.dataclass
class _Entry:
    """With what its note says about the Python call that it was made from."""

    point: EntryPoint
    parameters: list[str]
    rest: str | None
    constants: dict[str, str]
    nesting: Any


def signature_of(name: str, inputs: Mapping[str, Tensor]) -> Hashable:
    return name, frozenset([(key, (own.dtype, tuple(own.shape))) for key, own in inputs.items()])


def _entry_of(name: str, note: bytes, inputs: "_C.Layouts", outputs: "_C.Layouts") -> _Entry:
    layouts = [
        {key: (dtype, tuple(shape)) for key, dtype, shape in own} for own in (inputs, outputs)
    ]
    point = EntryPoint(name, *layouts)
    if not note:
        nesting = ["dict", [[key, ["tensor", key]] for key in point.outputs]]
        return _Entry(point, list(point.inputs), None, {}, nesting)
    try:
        facts = json.loads(note)
        names.join_results(facts["results"], point.outputs)
        parameters = [str(own) for own in facts["parameters"]]
        return _Entry(point, parameters, facts["rest"], dict(facts["constants"]), facts["results"])
    except (ValueError, TypeError, KeyError, RecursionError, SyntaxError) as error:
        raise ValueError(f"the note of the entry point {name!r} is damaged: {error!r}") from None


class _File:
    """What the sessions of one file share."""

    def __init__(self, path: bytes) -> None:
        self.device = torch.device("npu", npu.current_device())
        self.opened = _C.open_model(path)
        entries = [_entry_of(*own) for own in self.opened.entries()]
        self.by_signature: dict[Hashable, _Entry] = {
            (own.point.name, frozenset(own.point.inputs.items())): own for own in entries
        }
        self.by_name = {own.point.name: own for own in entries}
        npu.current_stream().synchronize()  # any stream may use the weights next


class Model:
    """A model file, with one session's state. Any thread may call it, and calls take turns."""

    def __init__(self, file: _File, seed: int | None = None) -> None:
        self._file, self._lock = file, threading.Lock()
        with npu.device(file.device):
            self._session = _C.new_session(file.opened, seed)
            self._stream = _C.current_stream_id(file.device.index), npu.current_stream()

    @property
    def entry_points(self) -> list[EntryPoint]:
        return [own.point for own in self._file.by_signature.values()]

    def session(self, seed: int | None = None) -> "Model":
        """The same weights with state of its own, which starts as it was exported."""
        if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**64):
            raise ValueError(f"a seed is an integer from 0 to 2**64 - 1, not {seed!r}")
        return Model(self._file, seed)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `forward`, or the first entry point if there is none of that name."""
        methods = self._file.by_name
        return self._call(
            "forward" if "forward" in methods else next(iter(methods)), *args, **kwargs
        )

    def __getattr__(self, name: str) -> Callable[..., Any]:
        methods = list(self._file.by_name) if "_file" in vars(self) else []
        if name not in methods:
            raise AttributeError(f"the model has no entry point {name!r}; it has {methods}")
        return functools.partial(self._call, name)

    def __repr__(self) -> str:
        return f"<Cairn model with the entry points {', '.join(self._file.by_name)}>"

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        method = self._file.by_name[name]
        positional = names.name_positions(method.parameters, method.rest, args)
        leaves = names.leaves_of([*positional, *kwargs.items()])
        inputs = {key: own for key, own in leaves.items() if isinstance(own, Tensor)}
        entry = self._file.by_signature.get(signature_of(name, inputs))
        if len(inputs) < len(leaves):
            _check_constants(entry or method, leaves, is_known=entry is not None)
        outputs = self._call_flat(name, inputs)
        if inputs and all(own.is_cpu for own in inputs.values()):
            outputs = {key: own.cpu() for key, own in outputs.items()}
        assert entry is not None
        return names.join_results(entry.nesting, outputs)

    def _call_flat(self, name: str, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        device = self._file.device
        for key, own in inputs.items():
            if own.layout != torch.strided or own.is_nested or own.is_meta:
                raise ValueError(f"the input {key!r} should be a strided tensor that has data")
        with self._lock, torch.accelerator.device_index(device.index):
            if (number := _C.current_stream_id(device.index)) != self._stream[0]:
                stream = npu.current_stream()
                stream.wait_stream(self._stream[1])
                self._stream = number, stream
            given = [(key, own.to(device).resolve_neg()) for key, own in inputs.items()]
            results = self._session.call(name, given)
        entry = self._file.by_signature[signature_of(name, inputs)]
        return dict(zip(entry.point.outputs, results, strict=True))


def _check_constants(entry: _Entry, leaves: Mapping[str, Any], is_known: bool) -> None:
    """If the tensors fit no variant, `entry` is another one, whose constants may differ."""
    for key, own in leaves.items():
        if isinstance(own, Tensor) or (own is None and key not in entry.constants):
            continue
        if key in entry.point.inputs:
            raise ValueError(f"the input {key!r} should be a tensor, not {type(own).__name__}")
        if is_known and key not in entry.constants:
            raise ValueError(f"{entry.point.name} was exported with no argument {key!r}")
        if is_known and names.text_of(own) != entry.constants[key]:
            raise ValueError(
                f"{entry.point.name} was exported with {key}={entry.constants[key]}, "
                f"which is a constant of the file and cannot be {names.text_of(own)}"
            )


def load(path: str | os.PathLike[str]) -> Model:
    """Open a file that `export` wrote, on the current npu.

    The result is called like the model, and its other entry points are its methods. A file that is
    damaged or too new raises ValueError, and so does a wrong input name, shape or dtype.
    """
    encoded = os.fsencode(path)
    os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # for the usual kinds of OSError
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    return Model(_File(encoded))
