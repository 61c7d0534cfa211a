"""Compares a region's results with those of PyTorch's CPU kernels."""

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_cairn import _C, npu
from torch_cairn.npu._runtime import uncounted

aten = torch.ops.aten

_MAX_SAVED = 16
_saved = itertools.count()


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


def _copies_on_cpu(arguments: Sequence[Any]) -> list[Any]:
    """With the same strides, and the same sharing of storages."""
    storages: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in storages:
            storages[storage._cdata] = tensor.new_empty(0, dtype=torch.uint8).set_(storage).cpu()
        own = storages[storage._cdata].untyped_storage()
        place = int(tensor.storage_offset()), tensor.shape, tensor.stride()
        made = torch.empty(0, dtype=tensor.dtype).set_(own, *place)
        made = made.conj() if tensor.is_conj() else made
        return made._neg_view() if tensor.is_neg() else made

    return list(tree_map_only(Tensor, copy, list(arguments)))


class Reference:
    """Made before the region runs, because that may change its arguments."""

    def __init__(
        self,
        ops: Callable[..., Sequence[Any]],
        arguments: Sequence[Any],
        tolerances: "_C.Tolerances",
    ) -> None:
        self.name = f"{ops.__name__.removesuffix('_ops')} of {ops.__code__.co_filename}"
        self.arguments = arguments
        self.tolerances = tolerances
        self.expected: Sequence[Any] = ()
        with uncounted(), torch.no_grad(), no_python_dispatcher():
            self.inputs = _copies_on_cpu(arguments)
            self.changed = _copies_on_cpu(arguments)
            state = npu.get_rng_state()
            try:
                with _OnCpu():
                    self.expected = [*ops(*self.changed), *self.changed]
            except (RuntimeError, IndexError) as error:
                print(f"The accuracy of {self.name} was not checked: {error}", flush=True)
            finally:
                npu.set_rng_state(state)

    def compare(self, results: Sequence[Any]) -> None:
        labels = [f"result {i}" for i in range(len(results))]
        labels += [f"argument {i}" for i in range(len(self.arguments))]
        with uncounted(), torch.no_grad():
            actual = _to_cpu([*results, *self.arguments])
        for label, own, expected in zip(labels, actual, self.expected, strict=False):
            if isinstance(own, Tensor) and isinstance(expected, Tensor):
                self._compare_one(label, own, expected)

    def _compare_one(self, label: str, actual: Tensor, expected: Tensor) -> None:
        rtols, atol, _ = self.tolerances
        exact = not (actual.is_floating_point() or actual.is_complex())
        rtol = rtols[{torch.float16: 1, torch.bfloat16: 2}.get(actual.dtype, 0)]
        if exact:
            rtol = atol = 0
        try:
            torch.testing.assert_close(
                actual, expected, rtol=rtol, atol=atol, equal_nan=True, check_dtype=False
            )
        except AssertionError as error:
            details = ". ".join(line for line in str(error).splitlines()[1:] if line) or str(error)
            print(
                f"CHECK ACCURACY FAILED! Kernel: {self.name}, whose {label} differs from the "
                f"CPU's. {details}. {self._save()}",
                flush=True,
            )

    def _save(self) -> str:
        folder, number = Path(self.tolerances[2]), next(_saved)
        path = folder / f"region-{os.getpid()}-{number}.pt"
        try:
            if number < _MAX_SAVED and self.tolerances[2]:
                folder.mkdir(parents=True, exist_ok=True)
                torch.save(tree_map_only(Tensor, Tensor.clone, tree_leaves(self.inputs)), path)
                return f"Its inputs are in {path}"
        except OSError as error:
            return f"Its inputs were not saved: {error}"
        return "Its inputs were not saved."
