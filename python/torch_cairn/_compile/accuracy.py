"""Compares a region's results with PyTorch's CPU kernels', and a Triton kernel's with its ops'."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_cairn import _C, npu
from torch_cairn.npu._runtime import uncounted

aten = torch.ops.aten

_MAX_SAVED = 16
_saved = itertools.count()

Ops = Callable[..., Sequence[Any]]


def _to_npu(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to("npu"), tree)


def _to_cpu(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, tree)


class _OnCpu(TorchDispatchMode):
    """Random ops must give the device's numbers, and its attention ops have no CPU kernel."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if op.namespace != "cairn" and not (
            torch.Tag.nondeterministic_seeded in op.tags or "overrideable" in op.__name__
        ):
            args, kwargs = tree_map_only(
                torch.device, lambda _: torch.device("cpu"), (args, kwargs)
            )
            return op(*args, **kwargs)
        result = _to_cpu(op(*_to_npu(args), **_to_npu(kwargs)))
        return args[0].copy_(result) if op._schema.is_mutable else result


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _copies_on(device: str, arguments: Any) -> Any:
    """With the same strides, and the same sharing of storages."""
    storages: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in storages:
            storages[storage._cdata] = _bytes_of(tensor).to(device, copy=True)
        own = storages[storage._cdata].untyped_storage()
        place = int(tensor.storage_offset()), tensor.shape, tensor.stride()
        made = torch.empty(0, dtype=tensor.dtype, device=device).set_(own, *place)
        made = made.conj() if tensor.is_conj() else made
        return made._neg_view() if tensor.is_neg() else made

    return tree_map_only(Tensor, copy, arguments)


def _difference(actual: Tensor, expected: Tensor, tolerances: "_C.Tolerances") -> str | None:
    rtols, atol, _ = tolerances
    rtol = rtols[{torch.float16: 1, torch.bfloat16: 2}.get(actual.dtype, 0)]
    if not (actual.is_floating_point() or actual.is_complex()):
        rtol = atol = 0
    try:
        torch.testing.assert_close(
            actual, expected, rtol=rtol, atol=atol, equal_nan=True, check_dtype=False
        )
    except AssertionError as error:
        return ". ".join(line for line in str(error).splitlines()[1:] if line) or str(error)
    return None


def _save(kind: str, inputs: Sequence[Any], tolerances: "_C.Tolerances") -> str:
    folder, number = Path(tolerances[2]), next(_saved)
    path = folder / f"{kind}-{os.getpid()}-{number}.pt"
    try:
        if number < _MAX_SAVED and tolerances[2]:
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(tree_map_only(Tensor, Tensor.clone, tree_leaves(_to_cpu(inputs))), path)
            return f"Its inputs are in {path}"
    except OSError as error:
        return f"Its inputs were not saved: {error}"
    return "Its inputs were not saved."


def _report(kernel: str, what: str, difference: str, saved: str) -> None:
    print(
        f"CHECK ACCURACY FAILED! Kernel: {kernel}, whose {what}. {difference}. {saved}", flush=True
    )


class Reference:
    """Made before the region runs, because that may change its arguments."""

    def __init__(self, ops: Ops, arguments: Sequence[Any], tolerances: "_C.Tolerances") -> None:
        self.name = f"{ops.__name__.removesuffix('_ops')} of {ops.__code__.co_filename}"
        self.arguments = arguments
        self.tolerances = tolerances
        self.expected: Sequence[Any] = ()
        with uncounted(), torch.no_grad(), no_python_dispatcher():
            self.inputs = _copies_on("cpu", list(arguments))
            self.changed = _copies_on("cpu", list(arguments))
            state, token = npu.get_rng_state(), _running.set(self)
            try:
                with _OnCpu():
                    self.expected = [*ops(*self.changed), *self.changed]
            except (RuntimeError, IndexError) as error:
                print(f"The accuracy of {self.name} was not checked: {error}", flush=True)
            finally:
                _running.reset(token)
                npu.set_rng_state(state)

    def compare(self, results: Sequence[Any]) -> None:
        labels = [f"result {i}" for i in range(len(results))]
        labels += [f"argument {i}" for i in range(len(self.arguments))]
        with uncounted(), torch.no_grad():
            actual = _to_cpu([*results, *self.arguments])
        for label, own, expected in zip(labels, actual, self.expected, strict=False):
            are_tensors = isinstance(own, Tensor) and isinstance(expected, Tensor)
            if are_tensors and (difference := _difference(own, expected, self.tolerances)):
                saved = _save("region", self.inputs, self.tolerances)
                _report(self.name, f"{label} differs from the CPU's", difference, saved)


# Set while a region's ops run on the CPU. Triton kernels cannot, and take the turns below.
_running: ContextVar[Reference | None] = ContextVar("reference", default=None)


def checked_against(graph: Ops) -> Callable[[Ops], Ops]:
    """For a function that launches Inductor's kernels. `graph` is the ops that they stand for."""

    def run(launches: Ops, *arguments: Any) -> Sequence[Any]:
        if _running.get() is None:
            return launches(*arguments)
        with _disable_current_modes():
            launches(*_to_npu(arguments))
        return graph(*arguments[: graph.__code__.co_argcount])

    return lambda launches: functools.partial(run, launches)


def check_kernel(name: str, graph: Ops, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    """Runs the kernel's ops one by one on the device, and compares."""
    if (reference := _running.get()) is None:
        return
    for index, (own, expected) in enumerate(zip(outputs, graph(*inputs), strict=True)):
        if difference := _difference(own.cpu(), expected.cpu(), reference.tolerances):
            saved = _save("kernel", inputs, reference.tolerances)
            _report(name, f"result {index} differs from its ops'", difference, saved)


def run_on_device(launch: Callable[[Any], None], arguments: dict[str, Any]) -> None:
    """A user's kernel has nothing to be compared with, so it runs on the device for both sides."""
    if _running.get() is None:
        launch(arguments)
        return
    with _disable_current_modes():
        placed = _copies_on("npu", arguments)
        launch(placed)
        for own, copy in zip(arguments.values(), placed.values(), strict=True):
            if isinstance(own, Tensor):
                _bytes_of(own).copy_(_bytes_of(copy))
