"""Decides which of a model's weights are quantised, and to which format."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from torch_cairn._quantization.formats import Format, scheme_named

# These stay float: they are small, and their errors cost most.
_POSITION_TABLE = re.compile(r"position|(^|_)pos(_|$)|^wpe$|token_type|relative|^rel_")
_ROUTERS = ("gate", "router", "shared_expert_gate")
_TASK_HEADS = ("classifier", "score", "qa_outputs")  # which peft trains whole
_LEAST_EMBEDDING_WIDTH = 32  # narrower rows would be padded to this

_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


@dataclass
class Target:
    """One weight, with every place that holds it. Nothing here keeps the weight itself alive."""

    format: Format
    transposed: bool
    names: list[str] = field(default_factory=list)
    holders: list[tuple[nn.Module, str]] = field(default_factory=list)

    def get(self) -> Tensor:
        weight: Tensor = getattr(*self.holders[0])
        return weight

    def set(self, weight: nn.Parameter) -> None:
        for module, attribute in self.holders:
            setattr(module, attribute, weight)


def is_instance(module: nn.Module, name: str) -> bool:
    """For classes of transformers, which need not be installed."""
    return any(
        own.__name__ == name and own.__module__.startswith("transformers.")
        for own in type(module).__mro__
    )


def _matrices(module: nn.Module) -> Iterator[tuple[str, int, bool]]:
    """Each weight that the kernels can serve: its name, its axes, and whether it is transposed."""
    if isinstance(module, nn.Linear | nn.Embedding):
        yield "weight", 2, False
    elif isinstance(module, nn.MultiheadAttention):
        yield from ((name, 2, False) for name in _ATTENTION_WEIGHTS)
    elif is_instance(module, "Conv1D"):
        yield "weight", 2, True
    elif hasattr(module, "has_gate") and hasattr(module, "is_transposed"):  # the experts interface
        yield from ((name, 3, bool(module.is_transposed)) for name in _EXPERT_WEIGHTS)
    elif is_instance(module, "Llama4TextExperts"):
        yield from ((name, 3, True) for name in _EXPERT_WEIGHTS)
    elif is_instance(module, "JetMoeParallelExperts"):
        yield "weight", 3, False


def _stays_float(parent: nn.Module, name: str, child: nn.Module) -> bool:
    """Whether a module does, with all that is in it."""
    if isinstance(child, nn.Embedding):
        return (
            child.max_norm is not None  # its look-ups write the table
            or child.embedding_dim < _LEAST_EMBEDDING_WIDTH
            or _POSITION_TABLE.search(name) is not None
        )
    return (
        name in getattr(parent, "adapter_layer_names", ())  # peft's
        or (name in _ROUTERS and hasattr(parent, "experts"))
        or (name in _TASK_HEADS and is_instance(parent, "PreTrainedModel"))
    )


def _walk(module: nn.Module, prefix: str, is_float: bool) -> Iterator[tuple[str, nn.Module, bool]]:
    yield prefix, module, is_float
    for name, child in module._modules.items():
        if child is not None:
            stays = is_float or _stays_float(module, name, child)
            yield from _walk(child, f"{prefix}{name}.", stays)


def skip_list(skip: str | Iterable[str] | None) -> list[str]:
    patterns = [skip] if isinstance(skip, str) else list(skip or ())
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes the names of layers, not a {type(pattern).__name__}")
    return patterns


def _skipped(model: nn.Module, patterns: list[str]) -> set[str]:
    """A pattern matches any run of a name's dotted parts."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    skipped = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            layers = {name.rpartition(".")[0] for name in names}
            layers |= {part for name in layers for part in name.split(".")}
            close = difflib.get_close_matches(pattern, sorted(layers), n=1)
            hint = f"did you mean {close[0]!r}?" if close else "see model.named_modules()"
            raise ValueError(f"skip names {pattern!r}, but no layer with weights does; {hint}")
        skipped |= matches
    return skipped


def _heads(model: nn.Module) -> set[nn.Module]:
    owners: list[Any] = [own for own in model.modules() if is_instance(own, "PreTrainedModel")]
    named = {own for name, own in model.named_modules() if name.rpartition(".")[2] == "lm_head"}
    heads = named | {own.get_output_embeddings() for own in owners}
    return {part for own in heads if isinstance(own, nn.Module) for part in own.modules()}


def plan(
    model: nn.Module,
    format: str,
    skip: str | Iterable[str] | None = None,
    ties: dict[str, str] | None = None,
) -> list[Target]:
    """The weights to quantise. Tied ones are one target, which is left out if any of them is.

    `ties` maps a parameter's name to the one that it will be tied to, once the model is loaded.
    """
    scheme, skipped, heads = scheme_named(format), _skipped(model, skip_list(skip)), _heads(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    targets: dict[int, Target] = {}
    chosen, refused = set(), set()
    for prefix, module, is_float in _walk(model, "", is_float=False):
        matrices = {name: kind for name, *kind in _matrices(module)}
        for attribute, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            name = prefix + attribute
            key = id(parameters.get((ties or {}).get(name, name), weight))
            target = targets.setdefault(key, Target(scheme.body, transposed=False))
            target.names.append(name)
            target.holders.append((module, attribute))
            if is_float or name in skipped:
                refused.add(key)
            elif attribute in matrices:
                if nn.parameter.is_lazy(weight):
                    raise ValueError(
                        f"cannot quantise {name}, which has no shape until a first call"
                    )
                axes, transposed = matrices[attribute]
                if weight.dim() == axes and weight.numel() > 0:
                    chosen.add(key)
                    target.transposed = bool(transposed)
    for target in targets.values():
        modules = [module for module, _ in target.holders]
        is_table = [isinstance(module, nn.Embedding) for module in modules]
        if heads.intersection(modules) or (any(is_table) and not all(is_table)):
            target.format = scheme.head
    return [target for key, target in targets.items() if key in chosen and key not in refused]
