"""`torch_cairn.optimize`, which gives a model a subclass whose calls are graph replays."""

import copy
import copyreg
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from torch_cairn._optimize import effects
from torch_cairn._optimize.graphs import Call, Graphs, graphs_of
from torch_cairn._optimize.training import optimize_function
from torch_cairn._optimize.walk import GRAPHS

Model = TypeVar("Model", bound=Callable[..., Any])

_subclasses: "weakref.WeakValueDictionary[type, type]" = weakref.WeakValueDictionary()


def optimize(model: Model) -> Model:
    """Make the model's calls, and transformers' `generate()`, run as graph replays.

    It changes the model in place and returns it, before or after `.to("npu")`. A call that cannot
    be captured runs eagerly, and a warning gives the reason once. Given a function, such as a whole
    training step, it returns one whose calls are replays. A training step's results are detached.
    """
    if not callable(model) or isinstance(model, type):
        raise TypeError(
            f"optimize takes a torch.nn.Module or a function, not {type(model).__name__}"
        )
    if not isinstance(model, nn.Module):
        return cast(Model, optimize_function(model))
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("optimize cannot take a TorchScript module; give it the original one")
    parts: list[nn.Module] = [model, *_called_by_generate(model)]
    for part in parts:
        if not hasattr(type(part), GRAPHS):
            part.__class__ = _subclass_of(type(part))
        graphs = graphs_of(part)
        if "forward" in vars(part):
            graphs.explain(part, "its forward method is replaced by an attribute")
    return model


def _can_generate(kind: type) -> bool:
    module = sys.modules.get("transformers.generation.utils")
    return module is not None and issubclass(kind, module.GenerationMixin)


def _called_by_generate(model: nn.Module) -> Iterator[nn.Module]:
    """A wrapper such as peft's hands generate() on, and generate() calls an encoder directly."""
    for part in model.modules():
        if _can_generate(type(part)):
            yield part
            generator: Any = part
            if generator.config.is_encoder_decoder:
                yield generator.get_encoder()


def _records_gradients(model: nn.Module, inputs: Any) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(own, torch.Tensor) and own.requires_grad
        for own in itertools.chain(model.parameters(), tree_leaves(inputs))
    )


def _run_optimizing(model: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
    with effects.optimizing(not _records_gradients(model, (args, kwargs))):
        return forward(model, *args, **kwargs)


def _run(graphs: Graphs, model: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
    function = functools.partial(_run_optimizing, model, forward, args, kwargs)
    if effects.is_in_step.get() and _records_gradients(model, (args, kwargs)):
        return function()
    return graphs.run(model, Call(function, (args, kwargs)))[0]


def _subclass_of(base: Any) -> Any:
    """It has its base's names, which transformers writes into files and looks classes up by."""
    if known := _subclasses.get(base):
        return known
    run: Callable[..., Any] = _run
    members: dict[str, Any] = {}
    if _can_generate(base):
        from torch_cairn._optimize import generation

        run, members = generation.with_steps(_run, _run_optimizing), generation.overrides(base)

    @functools.wraps(base.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return base.forward(self, *args, **kwargs)
        if not effects.is_being_traced():
            return run(graphs_of(self), self, base.forward, args, kwargs)
        if effects.is_in_step.get():  # whose trace must round as its eager calls did
            return _run_optimizing(self, base.forward, args, kwargs)
        return base.forward(self, *args, **kwargs)

    def _apply(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        graphs_of(self).clear()
        return base._apply(self, *args, **kwargs)

    def as_base(self: nn.Module) -> Any:
        plain = base.__new__(base)
        vars(plain).update({name: own for name, own in vars(self).items() if name != GRAPHS})
        return plain

    def reduce(self: nn.Module, protocol: int) -> Any:
        """A pickle holds the plain model, which loads without Cairn."""
        make, arguments, *rest = as_base(self).__reduce_ex__(protocol)
        if make is vars(copyreg)["__newobj__"]:  # pickle would check that against our class
            make, arguments = vars(copyreg)["_reconstructor"], (base, object, None)
        return make, arguments, *rest

    def deep_copy(self: nn.Module, memo: dict[int, Any]) -> Any:
        if hasattr(base, "__deepcopy__"):
            return optimize(base.__deepcopy__(self, memo))
        memo[id(self)] = twin = base.__new__(type(self))  # a parametrisation extends our class
        twin.__setstate__(copy.deepcopy(as_base(self).__getstate__(), memo))
        return optimize(twin)

    if final := getattr(base, "cls_to_become", None):  # a lazy module's, after its first call
        members["cls_to_become"] = _subclass_of(final)
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": forward, "_apply": _apply, GRAPHS: None}
    members |= {"__reduce_ex__": reduce, "__deepcopy__": deep_copy}
    made = _subclasses[base] = type(base)(base.__name__, (base,), members)
    return made
