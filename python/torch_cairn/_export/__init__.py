"""`torch_cairn.export`, which writes a model as one file that C can run."""

import contextlib
import errno
import itertools
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_cairn import _C, _packed_copies, npu
from torch_cairn._export import moving
from torch_cairn._export.checking import Reference, other_floats, other_integers
from torch_cairn._export.checkpoint import DeviceState, walk_of
from torch_cairn._export.examples import Example, examples_of, is_portable
from torch_cairn._export.loading import load
from torch_cairn._export.tracing import Refusal, Traced, Tracer, address_of, fills_its_buffer
from torch_cairn._optimize import effects, graphs
from torch_cairn._optimize.walk import Walk


def export(
    model: nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    methods: Mapping[str, Any] | None = None,
) -> None:
    """Write the model as one file, and check that file against it.

    An example is a tensor, a tuple of positional arguments or a dict of keyword ones, and a list of
    examples gives several shapes. `methods` has examples for the model's other methods. The model
    is left as it was, and so is an existing file if this raises.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("export cannot take a TorchScript module; give it the original one")
    if (compiled := model._modules.get("_orig_mod")) is not None:  # by torch.compile
        model = compiled
    examples = examples_of(model, example_inputs, methods)
    try:
        with _replacing(path) as temporary:
            _export_from_any_device(model, examples, temporary)
    except Refusal as refusal:
        message = f"cannot export {type(model).__name__}: {refusal}"
        raise RuntimeError(message) from refusal.__cause__


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Gives the name of a new file, which takes the place of `path` if all goes well."""
    target = os.path.realpath(os.fsdecode(path))
    if os.path.isdir(target):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"{os.fspath(path)!r} is not a regular file")
    temporary = os.path.join(os.path.dirname(target), f".cairn-{secrets.token_hex(8)}.tmp")
    try:
        open(temporary, "xb").close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        yield temporary
        with open(temporary, "rb") as written:
            os.fsync(written.fileno())
        if os.path.exists(target):
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def _members(model: nn.Module) -> dict[str, Tensor]:
    """A tied weight has the first of its names."""
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def _walk(model: nn.Module, examples: Sequence[Example]) -> Walk:
    return walk_of(model, [own for one in examples for own in (one.function, *one.objects)])


def _export_from_any_device(model: nn.Module, examples: list[Example], path: str) -> None:
    members = _members(model)
    for name, own in members.items():
        if nn.parameter.is_lazy(own):
            raise Refusal(f"{name} has no shape yet; call the model once first")
        if own.is_meta:
            raise Refusal(f"{name} is on the meta device")
    walk = _walk(model, examples)
    given = [own for example in examples for own in example.inputs.values()]
    placed = [own.device for own in (*members.values(), *walk.tensors, *given)]
    devices = [own for own in placed if own.type == "npu"]
    device = devices[0] if devices else torch.device("npu", npu.current_device())
    is_on_cpu = not walk.tensors or any(own.is_cpu for own in members.values())
    tensors = (*walk.tensors, *walk.other_tensors)
    with (
        npu.device(device),
        _running_plainly(any(own.is_inference() for own in tensors)),
        moving.wrappers_moved(model, device),
    ):
        try:
            with moving.tensors_moved(members.values(), device):
                return _export(model, examples, device, path)
        except RuntimeError as error:
            if not is_on_cpu or isinstance(error, torch.OutOfMemoryError):
                raise
        # Code that has only run on the CPU may keep or make tensors that `to` would not move.
        with moving.tensors_moved(_walk(model, examples).other_tensors, device), device:
            _export(model, examples, device, path)


@contextlib.contextmanager
def _running_plainly(in_inference_mode: bool) -> Iterator[None]:
    """With the settings of optimize's calls, and with no graphs of the model's own."""
    with contextlib.ExitStack() as stack:
        if in_inference_mode:
            stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(effects.runs_plainly.reset, effects.runs_plainly.set(True))
        stack.enter_context(effects.optimizing())
        # The fast path of PyTorch's transformer layers is one host call.
        fast_path = torch.backends.mha
        stack.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
        fast_path.set_fastpath_enabled(False)
        yield


def _export(model: nn.Module, examples: list[Example], device: torch.device, path: str) -> None:
    npu.synchronize()  # other streams' writes, and errors that are not this model's
    walk = _walk(model, examples)
    graphs.allow_packing(walk.tensors)
    distinct = list({own.signature(): own for own in examples}.values())
    tracer, state = Tracer(walk, device), DeviceState(device, walk)

    def start_again() -> None:
        tracer.checkpoint.roll_back()
        state.restore()

    reference = Reference(device, start_again)
    try:
        # Tracing runs no op, and shows which buffers must be saved before the model really runs.
        traces = [tracer.trace(own) for own in distinct]
        for traced in traces:
            state.add(traced.written)
        reference.run(examples)
        sets_itself_up = any(own.changes for own in traces)
        if sets_itself_up:
            later = Tracer(_walk(model, examples), device)
            _refuse_python_state([later.trace(own) for own in distinct], state)
        reference.run(examples)
        if sets_itself_up:
            reference.run(examples, other_floats)
            reference.run(examples, other_integers)
    finally:
        start_again()
    if _packed_copies.copies_of(walk.tensors)[1]:  # which only real calls make
        packed = Tracer(walk, device)
        traces = [packed.trace(own) for own in distinct]
    _C.save_model(os.fsencode(path), [own.entry() for own in traces], _named_weights(model))
    reference.compare(load(path))


def _refuse_python_state(traces: list[Traced], state: DeviceState) -> None:
    """These calls came after the model's first ones. They may store tensors that none reads."""
    advice = "A file's state is the tensors that its calls write in place, such as with copy_()"
    used = {address for traced in traces for address in traced.used}
    for traced in traces:
        name = traced.example.name
        for change in traced.changes:
            if change.replaced is None or not used.isdisjoint(map(address_of, change.replaced)):
                raise Refusal(f"{name} keeps state in Python, by changing {change.name}. {advice}")
        if not all(address in state for address in traced.written):
            raise Refusal(
                f"{name} writes a tensor that only its first call makes; "
                "make that before the export, or call the model once first"
            )


def _named_weights(model: nn.Module) -> list[tuple[str, Tensor]]:
    by_address: dict[int, tuple[str, Tensor]] = {}
    for name, member in _members(model).items():
        for key, own in moving.plain_parts(name, member):
            if is_portable(own) and fills_its_buffer(own):
                by_address.setdefault(address_of(own), (key, own))
    return list(by_address.values())
