"""Takes over transformers' GGUF loader where the model is going to npu, and nowhere else."""

import warnings
from collections import Counter
from typing import Any

import torch
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_gguf import GgufHfQuantizer
from transformers.utils import is_gguf_available, is_torch_npu_available

from torch_cairn._quantization import QuantizedWeight, adopt, plan

_FLOAT_TYPES = ("F32", "F16", "BF16")


def _uses_npu(device_map: dict[str, Any] | str | None) -> bool:
    """For "auto" and for a bare index, accelerate takes npu once `torch_npu` is installed."""
    if not isinstance(device_map, dict):
        return device_map is not None and bool(is_torch_npu_available())
    return all(torch.device(own).type == "npu" for own in device_map.values())


def _warn_of_widening(path: str, types: Counter[str], dtype: torch.dtype) -> None:
    from torch_cairn._quantization.gguf.weights import FORMATS

    reasons = []
    for is_known, reason in (
        (False, f"Cairn keeps only {', '.join(FORMATS)} quantised"),
        (True, "their layers cannot hold them quantised"),
    ):
        counts = [f"{n} of {name}" for name, n in types.items() if (name in FORMATS) == is_known]
        reasons += [f"{', '.join(counts)}, as {reason}"] if counts else []
    warnings.warn(
        f"{path}: tensors are widened to {dtype}, which takes more memory and time: "
        + "; ".join(reasons),
        stacklevel=2,
    )


class GgufQuantizer(GgufHfQuantizer):  # type: ignore[misc]
    """While it has a table, `supported` stays false, which turns off the base class's steps."""

    may_take_over = False
    table: tuple[str, list[Any]] | None = None
    is_all_float = False
    file_dtype: torch.dtype | None = None  # where transformers' own loader would take it
    element_sizes: dict[str, float]  # of the weights that stay packed

    def update_device_map(self, device_map: Any) -> Any:
        device_map = super().update_device_map(device_map)
        self.may_take_over = not self.quantization_config.dequantize and _uses_npu(device_map)
        return device_map

    def read_header(self, gguf_file: str) -> None:
        if self.may_take_over and is_gguf_available():
            from transformers.integrations.gguf import is_gguf_arch_supported
            from transformers.integrations.gguf.reader import GgufHeader

            from torch_cairn._quantization.gguf.file import read_table

            self.table = architecture, tensors = read_table(gguf_file)
            self.is_all_float = all(own.type.name in _FLOAT_TYPES for own in tensors)
            if self.is_all_float and is_gguf_arch_supported(architecture):
                self.file_dtype = GgufHeader.from_file(gguf_file).dtype
        else:
            super().read_header(gguf_file)

    def update_dtype(self, dtype: torch.dtype | None) -> Any:
        if self.table is None:
            return super().update_dtype(dtype)
        self.dtype = dtype or self.file_dtype or torch.get_default_dtype()
        return self.dtype

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> Any:
        return super().get_new_dtype(converter, param, dtype) if self.table is None else dtype

    def get_state_dict(self, checkpoint_file: str, model: Any) -> Any:
        if self.table is None:
            return super().get_state_dict(checkpoint_file, model)
        from torch_cairn._quantization.gguf.conversions import conversions
        from torch_cairn._quantization.gguf.weights import PendingTensor

        transposed = {name: own.transposed for own in plan(model, "int8") for name in own.names}
        state = {
            name: PendingTensor(conversion, transposed.get(name), not self.is_all_float)
            for name, conversion in conversions(*self.table, model).items()
        }
        expected = model.state_dict()
        widened = Counter(
            source.type.name
            for name, own in state.items()
            for source in own.conversion.sources
            if name in expected and own.format is None and source.type.name not in _FLOAT_TYPES
        )
        self.element_sizes = {name: own.element_size() for name, own in state.items() if own.format}
        if widened:
            _warn_of_widening(checkpoint_file, widened, self.dtype)
        return state

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> Any:
        """transformers allocates the sum of these before it loads, and plans "auto" by them."""
        if self.table is not None and param_name in self.element_sizes:
            return self.element_sizes[param_name]
        return super().param_element_size(model, param_name, param)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> Any:
        if self.table is None:
            return super().update_weight_conversions(weight_conversions, model)
        return []  # the tensors come with the model's own names and shapes

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        if self.table is None:
            return super().postprocess_model(model, **options)
        self.remove_quantization_config(model)
        if any(isinstance(own, QuantizedWeight) for own in model.parameters()):
            adopt(model)
        return model


def register() -> None:
    AUTO_QUANTIZER_MAPPING["gguf"] = GgufQuantizer
