"""The calls that a user's examples stand for."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_cairn._export import names
from torch_cairn._export.loading import Model, signature_of

_Kind = inspect.Parameter
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class Example:
    """One call of one of the model's methods."""

    def __init__(self, model: nn.Module, name: str, example: Any) -> None:
        method = getattr(model, name, None)
        if not callable(method):
            raise ValueError(f"{type(model).__name__} has no method {name!r}")
        if name.startswith("__") or name in vars(Model):
            raise ValueError(f"an entry point cannot be called {name!r}")
        self.name = name
        self.function: Callable[..., Any] = model if name == "forward" else method  # with its hooks
        args, self._kwargs = _split(example)
        signature = _signature_of(method)
        try:
            signature.bind(*args, **self._kwargs)
        except TypeError as error:
            raise TypeError(
                f"an example does not fit {name}(): {error}. A tuple holds positional arguments, "
                "a dict keyword ones, and a list several examples"
            ) from None
        formals = signature.parameters.values()
        self.parameters = [own.name for own in formals if own.kind < _Kind.VAR_POSITIONAL]
        self.rest = next((own.name for own in formals if own.kind == _Kind.VAR_POSITIONAL), None)
        self._args = names.name_positions(self.parameters, self.rest, args)
        leaves = names.leaves_of([*self._args, *self._kwargs.items()])
        self.inputs = {key: own for key, own in leaves.items() if isinstance(own, Tensor)}
        self.objects = [own for own in leaves.values() if not isinstance(own, Tensor)]
        given = {*dict(self._args), *self._kwargs}
        defaults = {
            own.name: own.default
            for own in formals
            if own.default is not own.empty and own.name not in given
        }
        self.constants = {
            key: names.text_of(own)
            for key, own in (defaults | leaves).items()
            if key not in self.inputs
        }
        for key, own in self.inputs.items():
            check_tensor(f"the input {key!r}", own)

    def signature(self) -> Hashable:
        return signature_of(self.name, self.inputs)

    def copy_inputs(self, device: torch.device) -> dict[str, Tensor]:
        return {key: dense_copy(own, device) for key, own in self.inputs.items()}

    def call(self, inputs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
        """Calls the method with these in the place of the example's tensors."""
        args = [names.map_leaves(inputs.get, key, own) for key, own in self._args]
        kwargs = {key: names.map_leaves(inputs.get, key, own) for key, own in self._kwargs.items()}
        return names.split_results(self.function(*args, **kwargs))


def _split(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Tensor):
        return (example,), {}
    if isinstance(example, tuple):
        return example, {}
    if isinstance(example, Mapping):
        return (), dict(example)
    raise TypeError(
        "an example is a tensor, a tuple of positional arguments or a dict of keyword ones, "
        f"not {type(example).__name__}"
    )


def _signature_of(method: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(method.forward if isinstance(method, nn.Module) else method)
    except ValueError:  # it is not written in Python
        return inspect.signature(lambda *args, **kwargs: None)


def is_portable(tensor: Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and tensor.dtype in _DTYPES
    )


def check_tensor(label: str, tensor: Tensor) -> None:
    if not is_portable(tensor):
        kind = f"{tensor.dtype}, {tensor.layout}, on {tensor.device}"
        raise ValueError(f"a model file cannot hold {label} ({kind}): it takes dense real tensors")


def dense_copy(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)


def examples_of(
    model: nn.Module, example_inputs: Any, methods: Mapping[str, Any] | None
) -> list[Example]:
    if not isinstance(methods, Mapping | None):
        raise TypeError(f"methods should map names to examples, and is a {type(methods).__name__}")
    given = dict(methods or {})
    if example_inputs is not None:
        if "forward" in given:
            raise ValueError("forward has examples both in example_inputs and in methods")
        given = {"forward": example_inputs} | given
    if not given:
        raise ValueError("there is nothing to export: give example_inputs or methods")
    examples: list[Example] = []
    for name, own in given.items():
        if isinstance(own, list) and not own:
            raise ValueError(f"the list of examples for {name} is empty")
        examples += [Example(model, name, one) for one in (own if isinstance(own, list) else [own])]
    constants: dict[Hashable, dict[str, str]] = {}
    for example in examples:
        if constants.setdefault(example.signature(), example.constants) != example.constants:
            raise ValueError(
                f"two examples for {example.name} differ only in arguments that are not tensors, "
                "which a file cannot tell apart; give each a method of its own"
            )
    return examples
