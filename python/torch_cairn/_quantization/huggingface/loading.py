"""Hands transformers' loader weights that are packed as they are read.

The loader reads a value with `value[...].to(device=, dtype=)`, renames and merges what it gets, and
checks the shapes. A quantised weight has its float shape, so all of that works unchanged.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as core
from transformers.modeling_utils import load_state_dict

from torch_cairn._quantization.formats import PANEL
from torch_cairn._quantization.huggingface.sources import FileTensor, open_safetensors
from torch_cairn._quantization.layers import Target
from torch_cairn._quantization.packing import check_finite, pack, pack_in_bands
from torch_cairn._quantization.records import (
    SUFFIX,
    Record,
    about,
    crc_of,
    keeps_to_a_budget,
    remember_crc,
)
from torch_cairn._quantization.weight import QuantizedWeight, check_packed

_BAND_BYTES = 1 << 20

# The loader's four threads would otherwise each hold a band, and none is faster for it.
_one_at_a_time = threading.Lock()


class _Deferred:
    """A float weight to the loader, until that asks for it on a device."""

    def __init__(self, make: Callable[[torch.dtype, torch.device], QuantizedWeight]) -> None:
        self.make = make

    def is_floating_point(self) -> bool:
        return True

    def __getitem__(self, everything: object) -> "_Deferred":
        return self

    def to(self, device: Any, dtype: torch.dtype) -> Tensor:
        with _one_at_a_time, torch.inference_mode(False):
            return self.make(dtype, torch.device(device)).as_parameter()


def open_checkpoint(files: list[str], load_config: Any) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path in map(str, files):
        if path.endswith(".safetensors") and not load_config.disable_mmap:
            tensors |= open_safetensors(path)
        else:
            tensors |= load_state_dict(
                path, weights_only=load_config.weights_only, disable_mmap=load_config.disable_mmap
            )
    return tensors


def _copy_in_bands(source: Any, device: torch.device) -> tuple[Tensor, int]:
    """Also gives the bytes' CRC-32."""
    packed, crc = torch.empty(source.shape, dtype=torch.uint8, device=device), 0
    panels = max(1, _BAND_BYTES // packed.shape[-1])
    for expert in [(own,) for own in range(len(packed))] if packed.dim() == 3 else [()]:
        for first in range(0, packed.shape[-2], panels):
            index = (*expert, slice(first, first + panels))
            band = source[index]
            crc = crc_of(band, crc)
            packed[index].copy_(band)
    return packed, crc


def _read_packed(
    key: str, source: Any, record: Record, dtype: torch.dtype, device: torch.device
) -> QuantizedWeight:
    if device.type != "npu" or not keeps_to_a_budget(device):
        packed, crc = _copy_in_bands(source, device)
    else:
        # A copy from a mapping that nothing has touched leaves the bytes in their file.
        packed = source[...].contiguous().to(device, copy=True)
        is_file = isinstance(source, FileTensor)
        crc = source.crc() if is_file else crc_of(source, through_npu=True)
    with about(key):
        record.verify(crc)
    remember_crc(packed, crc)
    return record.wrap(packed, dtype)


def with_stored_weights(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Joins each packed tensor with its record."""
    tensors, parameters = dict(tensors), dict(model.named_parameters(remove_duplicate=False))
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    for name in [own for own in tensors if own.endswith(SUFFIX) and own not in parameters]:
        key, stored = name.removesuffix(SUFFIX), tensors.pop(name)
        with about(key):
            record = Record.parse(stored[...])
            if key not in tensors:
                if key in parameters and key not in tied:
                    raise ValueError("it has a format record, but not its bytes")
                continue  # a tied weight's bytes are stored once
            if not isinstance(source := tensors[key], FileTensor | Tensor):
                raise ValueError(f"its bytes are stored as {source.get_dtype()}, not as uint8")
            header = torch.empty(source.shape, dtype=source.dtype, device="meta")
            check_packed(header, record.format, record.rows, record.columns)
        tensors[key] = _Deferred(functools.partial(_read_packed, key, source, record))
    for key, own in parameters.items():
        if getattr(tensors.get(key), "dtype", None) == torch.uint8 and own.is_floating_point():
            raise ValueError(f"cannot load {key}: it is packed, but {key}{SUFFIX} is missing")
    return tensors


def _read_float(
    key: str, source: Any, target: Target, dtype: torch.dtype, device: torch.device
) -> QuantizedWeight:
    def read(index: object) -> Tensor:
        # The device's allocator reuses a band's memory, where the heap would keep many of them.
        band: Tensor = source[index].to(device)
        return band.to(dtype)  # as if the model were loaded first

    try:
        return pack_in_bands(read, source.shape, target.format, target.transposed, dtype, device)
    except RuntimeError:  # the kernel finds a bad value, but does not know the weight's name
        check_finite(key, source[...].to(dtype))
        raise


def _keeps_panels(converter: Any, rows: int) -> bool:
    """Whether it only stacks experts' matrices, and perhaps joins two stacks' rows."""
    steps = [(type(op), getattr(op, "dim", None)) for op in converter.operations]
    stack, join = (core.MergeModulelist, 0), (core.Concatenate, 1)
    return steps == [stack] or (steps == [stack, join] and rows % PANEL == 0)


def _destinations(
    model: Any, keys: list[str], mapping: list[Any]
) -> Iterator[tuple[str, str, Any | None]]:
    """Each key with the parameter that it goes to, and the converter on the way."""
    renamings = [own for own in mapping if isinstance(own, core.WeightRenaming)]
    converters = [own for own in mapping if isinstance(own, core.WeightConverter)]
    by_pattern = {pattern: own for own in converters for pattern in own.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    for key in keys:
        name, pattern = core.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        yield key, name, by_pattern.get(pattern)


def with_float_weights(
    model: Any, tensors: dict[str, Any], mapping: list[Any], targets: dict[str, Target]
) -> dict[str, Any]:
    """Has each weight quantised in bands, unless a converter needs it whole."""
    tensors = dict(tensors)
    for key, name, converter in _destinations(model, list(tensors), mapping):
        source, target = tensors[key], targets.get(name)
        if target is None or not isinstance(source, FileTensor | Tensor):
            continue
        if not source.is_floating_point():
            raise ValueError(f"cannot quantise {key}, which is {source.dtype} and not float")
        if converter is None:
            is_banded = source.shape == target.get().shape
        else:
            is_matrix = len(source.shape) == 2 and not target.transposed
            is_banded = is_matrix and _keeps_panels(converter, source.shape[0])
        if is_banded:
            tensors[key] = _Deferred(functools.partial(_read_float, key, source, target))
    return tensors


class Quantize(core.ConversionOps):  # type: ignore[misc]
    """The last step of a weight's conversion, which packs it if reading it has not."""

    def __init__(self, targets: dict[str, Target]) -> None:
        self.targets = targets
        self.error: ValueError | None = None  # the loader only logs one

    def convert(self, input_dict: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        values = {
            name: own[0] if isinstance(own, list) else own for name, own in input_dict.items()
        }
        try:
            return {name: self.packed(name, own) for name, own in values.items()}
        except ValueError as error:
            self.error = error
            raise

    def packed(self, name: str, value: Tensor) -> Tensor:
        target = self.targets.get(name)
        if target is not None and value.shape != target.get().shape:
            del self.targets[name]  # the loader checks no shape of a weight that is to be quantised
        elif target is not None and not isinstance(value, QuantizedWeight):
            check_finite(name, value)
            with torch.inference_mode(False):
                value = pack(value, target.format, target.transposed)
        return value.as_parameter() if isinstance(value, QuantizedWeight) else value
