"""Tells the adapter's launcher where a kernel's parameters lie among a call's arguments."""

from collections.abc import Callable, Iterator
from typing import Any

from triton.backends.driver import decompose_descriptor

from torch_cairn import _C

Path = tuple[int, ...]  # an argument's position in the call, and then in each tuple that holds it

# How many arguments come before the kernel's: the grid, the stream, metadata and hooks.
_TRITONS_OWN = 9


def _variables(kind: Any, path: Path, constants: Any) -> Iterator[tuple[Path, str]]:
    if kind == "constexpr" or path in constants:
        return
    if isinstance(kind, tuple):
        for index, item in enumerate(kind):
            yield from _variables(item, (*path, index), constants)
    else:
        yield path, kind


def _parameters(source: Any) -> list[tuple[Path, str]]:
    """Each argument that is not a constant, with its type, in the order that the IR takes them.

    A call follows the source's signature, which may omit constants or be in another order.
    """
    given = list(source.signature)
    declared = source.fn.arg_names if hasattr(source, "fn") else given
    constants = getattr(source, "constants", ())
    return [
        ((given.index(name), *path[1:]), kind)
        for index, name in enumerate(declared)
        if name in source.signature
        for path, kind in _variables(source.signature[name], (index,), constants)
    ]


def slots_of(source: Any) -> list[Path] | None:
    """Each parameter's place in a call, or None if an argument is a tensor descriptor."""
    parameters = _parameters(source)
    if any(kind.startswith("tensordesc") for _, kind in parameters):
        return None
    return [path for path, _ in parameters]


def make_launcher(source: Any, metadata: Any) -> Callable[..., None]:
    kernel = _C.TritonKernel(metadata.ttir)
    if (slots := slots_of(source)) is not None:
        return kernel.launcher(slots, with_hooks=True)
    parameters = _parameters(source)
    launch = kernel.launcher(range(len(kernel.parameters)), with_hooks=True)

    def launch_with_descriptors(*given: Any) -> None:
        flat = list(given[:_TRITONS_OWN])
        for path, kind in parameters:
            value: Any = given[_TRITONS_OWN:]
            for index in path:
                value = value[index]
            flat += decompose_descriptor(value) if kind.startswith("tensordesc") else [value]
        launch(*flat)

    return launch_with_descriptors
