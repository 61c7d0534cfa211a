"""How transformers makes each of a model's tensors from a file's, and where that puts each value.

transformers undoes llama.cpp's rearrangements with code that expects floats. Running that code on
row and column numbers shows what it does, so no architecture is known here by name.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from transformers import modeling_gguf_pytorch_utils as legacy
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.gguf import get_gguf_conversion_mapping, is_gguf_arch_supported

from torch_cairn._quantization.gguf.file import Array, Stored

# What code that rearranges an array raises when the shape does not suit it.
SHAPE_ERRORS = (ValueError, IndexError, RuntimeError)


class Conversion(NamedTuple):
    sources: list[Stored]
    run: Callable[[Sequence[Array]], Array]  # on an array for each source


class Arrangement(NamedTuple):
    """A conversion that only moves whole rows and whole columns, and may then transpose.

    Each row has a number among all the sources' rows. A large model has tens of millions, so they
    are kept as runs: the first row, its number, and the step to each next number.
    """

    shape: tuple[int, ...]  # of the rows, with any axis of experts
    runs: Array
    columns: Array | None  # None if they stay in place
    transposed: bool

    def row_numbers(self) -> Array:
        rows = np.arange(math.prod(self.shape))
        first, number, step = self.runs[self.runs[:, 0].searchsorted(rows, "right") - 1].T
        numbers: Array = number + (rows - first) * step
        return numbers


def _runs(numbers: Array) -> Array:
    steps = np.diff(numbers, append=numbers[-1])
    firsts = np.concatenate([[0], np.flatnonzero(np.diff(steps[:-1])) + 2])
    return np.stack([firsts, numbers[firsts], steps[firsts]], 1)


def _names_in_model(model: Any, processor: Any) -> dict[str, str]:
    """transformers builds gguf's table of names again for each submodule, which would be most of
    the time that loading takes."""
    build = gguf.get_tensor_name_map
    gguf.get_tensor_name_map = cache(build)
    try:
        names: dict[str, str] = legacy.get_gguf_hf_weights_map(model, processor)
    finally:
        gguf.get_tensor_name_map = build
    return names


def _by_processor(architecture: str, tensors: list[Stored], model: Any) -> dict[str, Conversion]:
    kind = legacy.TENSOR_PROCESSORS.get(architecture, legacy.TensorProcessor)
    processor = kind(config=model.config.to_dict())
    targets = _names_in_model(model, processor)

    def run(target: str, names: list[str], arrays: Sequence[Array]) -> Any:
        made: dict[str, Any] = {}
        for name, array in zip(names, arrays, strict=True):
            result = processor.process(
                array, name, tensor_key_mapping=targets, parsed_parameters={"tensors": made}
            )
            if result.name in targets:
                made[targets[result.name]] = result.weights
        return np.asarray(made[target]) if target in made else None

    sources = defaultdict(list)
    for own in tensors:
        if own.name in targets:
            sources[targets[own.name]].append(own)
            continue
        # Stacked experts have no suffix in the model. Only some processors take them.
        target = targets.get(own.name.removesuffix(".weight"))
        if target and run(target, [own.name], [np.zeros([1] * len(own.shape))]) is not None:
            sources[target].append(own)
    return {
        target: Conversion(group, partial(run, target, [own.name for own in group]))
        for target, group in sources.items()
    }


def _by_converters(architecture: str, tensors: list[Stored], model: Any) -> dict[str, Conversion]:
    mapping = get_gguf_conversion_mapping(architecture, model.config)
    renamings = [own for own in mapping if isinstance(own, WeightRenaming)]
    converters = [own for own in mapping if isinstance(own, WeightConverter)]
    by_pattern = {pattern: own for own in converters for pattern in own.source_patterns}

    def run(patterns: list[str | None], arrays: Sequence[Array]) -> Array:
        if (converter := by_pattern.get(patterns[0])) is None:
            return arrays[0]
        values = {
            pattern: torch.from_numpy(np.require(array, requirements="W"))
            for pattern, array in zip(patterns, arrays, strict=True)
        }
        for operation in converter.operations:
            values = operation.convert(values, converter.source_patterns, converter.target_patterns)
        return next(iter(values.values())).numpy()

    sources, patterns, expected = defaultdict(list), defaultdict(list), model.state_dict()
    for own in tensors:
        target, pattern = rename_source_key(
            own.name, renamings, converters, model.base_model_prefix, expected
        )
        sources[target].append(own)
        patterns[target].append(pattern)
    return {
        target: Conversion(group, partial(run, patterns[target]))
        for target, group in sources.items()
    }


def conversions(architecture: str, tensors: list[Stored], model: Any) -> dict[str, Conversion]:
    """By the model's names."""
    find = _by_converters if is_gguf_arch_supported(architecture) else _by_processor
    return find(architecture, tensors, model)


def _permutation(numbers: Array, count: int, axes: tuple[int, ...]) -> Array | None:
    """`numbers` without the axes, if it is constant along them and has each of 0..count-1 once."""
    least = numbers.min(axes)
    is_permutation = np.array_equal(np.sort(least, None), np.arange(count))
    return least if is_permutation and np.array_equal(least, numbers.max(axes)) else None


def _probe(conversion: Conversion, width: int) -> Arrangement | None:
    shapes = [(*own.shape[:-1], width) for own in conversion.sources]
    *firsts, count = accumulate((own.rows for own in conversion.sources), initial=0)
    row_numbers = [
        np.arange(first, first + own.rows, dtype=np.int32).reshape(*own.shape[:-1], 1)
        for first, own in zip(firsts, conversion.sources, strict=True)
    ]
    column_numbers = [np.arange(width, dtype=np.int32)] * len(shapes)
    with np.errstate(all="ignore"):
        by_row, by_column = (
            conversion.run(list(map(np.broadcast_to, numbers, shapes)))
            for numbers in (row_numbers, column_numbers)
        )
    for transposed in (False, True) if by_row.ndim > 1 else ():
        axis = by_row.ndim - 1 - transposed
        others = tuple(own for own in range(by_row.ndim) if own != axis)
        rows, columns = _permutation(by_row, count, (axis,)), _permutation(by_column, width, others)
        if rows is not None and columns is not None:
            is_sorted = np.array_equal(columns, np.arange(width))
            return Arrangement(
                rows.shape, _runs(rows.ravel()), None if is_sorted else columns, transposed
            )
    return None


def arrangement(conversion: Conversion) -> Arrangement | None:
    """None unless the sources have one width, and their values are only moved."""
    first = conversion.sources[0]
    if any(own.shape[-1] != first.shape[-1] for own in conversion.sources):
        return None
    try:
        # Two columns cost nothing, and are enough for code that does not depend on the width.
        found = _probe(conversion, 2)
        if found is None or found.columns is None:
            return found
    except SHAPE_ERRORS:
        pass
    return _probe(conversion, first.shape[-1])
