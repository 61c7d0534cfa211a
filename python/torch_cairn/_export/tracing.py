"""Traces one example as optimize would, into a graph that a model file can hold."""

import contextlib
import dataclasses
import json
import traceback
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_cairn import _C, _packed_copies
from torch_cairn._export.checkpoint import Change, Checkpoint, DeviceState
from torch_cairn._export.examples import Example, check_tensor, dense_copy
from torch_cairn._optimize import effects, graphs
from torch_cairn._optimize.walk import Walk

_FRAMEWORKS = ("torch", "torch_cairn", "torch_npu", "triton", "triton_cairn", "contextlib")
_CALLER = "torch.nn.modules.module"


class Refusal(RuntimeError):
    """Its text finishes the sentence "The model cannot be exported, because ..."."""


@dataclasses.dataclass
class Traced:
    example: Example
    trace: _C.PortableTrace
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    nesting: Any = None
    changes: list[Change] = dataclasses.field(default_factory=list)  # which have been undone
    # The addresses of the buffers from before the call that it uses, and sizes of those it writes.
    used: set[int] = dataclasses.field(default_factory=set)
    written: dict[int, int] = dataclasses.field(default_factory=dict)

    def entry(self) -> tuple[str, str, _C.PortableTrace, "_C.NamedTensors", "_C.NamedTensors"]:
        example = self.example
        note = {"parameters": example.parameters, "rest": example.rest}
        text = json.dumps(note | {"constants": example.constants, "results": self.nesting})
        return example.name, text, self.trace, [*self.inputs.items()], [*self.outputs.items()]


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def fills_its_buffer(tensor: Tensor) -> bool:
    return (
        tensor.device.type == "npu"
        and not (tensor.is_neg() or tensor._is_zerotensor())
        and tensor.is_contiguous()
        and tensor.untyped_storage().nbytes() == tensor.nbytes
    )


def _is_sole_owner(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # this object counts too


def _users_line(error: BaseException) -> str:
    """The innermost line of the model's own code, or else of one of PyTorch's layers."""
    frames = [
        (frame.f_globals.get("__name__", ""), frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    users = [own for own in frames if own[0].partition(".")[0] not in _FRAMEWORKS]
    layers = [own for own in frames if own[0].startswith("torch.nn.") and own[0] != _CALLER]
    _, frame, line = (users or layers or frames)[-1]
    place = traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name)
    return f"{place.filename}:{line}, in {place.name}: {place.line or ''}".rstrip(": ")


@contextlib.contextmanager
def _opened() -> Iterator[_C.PortableTrace]:
    trace = _C.begin_portable_trace()
    try:
        yield trace
    except BaseException:
        trace.abandon()
        raise


class Tracer:
    """Each trace starts from the Python state that the model has now, and leaves it so."""

    def __init__(self, walk: Walk, device: torch.device) -> None:
        self._walk, self._device = walk, device
        self.checkpoint = Checkpoint(walk)
        self._follows_draws = walk.may_seed
        self._copies = _packed_copies.copies_of(walk.tensors)[1]

    def trace(self, example: Example) -> Traced:
        cloned: set[str] = set()
        has_leaked = False
        while True:
            inputs = example.copy_inputs(self._device)
            with graphs.tracing(), _packed_copies.tracing(self._copies), _opened() as trace:
                traced = Traced(example, trace, inputs)
                is_sure = self._record(traced, cloned)
                written = {key for key, own in inputs.items() if address_of(own) in traced.written}
                if self._leaks(traced):
                    self._run_once(traced)
                    if has_leaked:
                        raise Refusal("each call keeps a new tensor where export cannot see it")
                    has_leaked = True
                elif written or not is_sure:
                    trace.abandon()
                    cloned |= written
                else:
                    trace.end([*inputs.values(), *traced.outputs.values()])
                    return traced

    def _record(self, traced: Traced, cloned: Collection[str]) -> bool:
        """Gives False if the random numbers that were drawn on the CPU may be another thread's."""
        refusals = _C.capture_refusal_count()
        draws = effects.Draws(self._follows_draws)
        try:
            with draws:
                self._call(traced, cloned)
        except Exception as error:
            if draws.effect:
                traceback.clear_frames(error.__traceback__)
                self._fail(traced, Refusal(draws.effect))
            seeds = "set_current_seed" in str(error)  # in a library, whose code is not watched
            self._fail(traced, error, seeds or _C.capture_refusal_count() != refusals)
        finally:
            traced.changes = self.checkpoint.roll_back()
        if _C.capture_refusal_count() != refusals:
            self._fail(traced, Refusal("it catches the error of an op that a file cannot hold"))
        if draws.effect:
            self._fail(traced, Refusal(draws.effect))
        self._note_uses(traced)
        is_unsure = draws.is_unsure and not self._follows_draws
        self._follows_draws |= is_unsure
        return not is_unsure

    def _call(self, traced: Traced, cloned: Collection[str]) -> None:
        """Each output gets a buffer of its own, which it fills."""
        given = {
            k: own.clone() if k in cloned else own.detach() for k, own in traced.inputs.items()
        }
        results, traced.nesting = traced.example.call(given)
        unclaimed = {at for at, _, is_new, is_written in _C.trace_uses() if is_new & is_written}
        for name, own in results.items():
            check_tensor(f"the output {name!r}", own)
            if type(own) is Tensor and fills_its_buffer(own) and address_of(own) in unclaimed:
                unclaimed.remove(address_of(own))
                traced.outputs[name] = own.detach()
            else:
                traced.outputs[name] = dense_copy(own, self._device)

    def _fail(self, traced: Traced, error: Exception, is_refused: bool = False) -> NoReturn:
        self.checkpoint.roll_back()
        traceback.clear_frames(error.__traceback__)
        if self._leaks(traced):
            self._note_uses(traced)
            with contextlib.suppress(RuntimeError, IndexError):
                self._run_once(traced)
        if is_refused:
            reason = str(error).partition("\n")[0].partition(" during NPU graph capture")[0]
            if reason.startswith(("Cannot read", "Cannot copy to")):
                reason += ": a model file cannot depend on values that Python reads"
            raise Refusal(f"{reason}\n  at {_users_line(error)}") from error
        raise error

    def _note_uses(self, traced: Traced) -> None:
        uses = [own for own in _C.trace_uses() if not own[2]]
        traced.used = {address for address, *_ in uses}
        traced.written = {address: size for address, size, _, is_written in uses if is_written}

    def _leaks(self, traced: Traced) -> bool:
        """Whether a tensor that the call made is still held, as by `functools.cache`."""

        def any_is_live() -> bool:
            outputs = {address_of(own) for own in traced.outputs.values() if _is_sole_owner(own)}
            return any(is_new and at not in outputs for at, _, is_new, _ in _C.trace_uses())

        return effects.outlasts_garbage(any_is_live)

    def _run_once(self, traced: Traced) -> None:
        """Gives such tensors their values, since a trace runs nothing."""
        traced.trace.end([])
        state = DeviceState(self._device, self._walk)
        state.add(traced.written)
        try:
            traced.trace.replay()
            torch.accelerator.current_stream().synchronize()
        finally:
            state.restore()
