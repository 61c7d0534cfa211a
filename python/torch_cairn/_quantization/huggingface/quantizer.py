"""Cairn's quantiser for transformers. Importing this module registers it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from torch_cairn import npu
from torch_cairn._quantization import layers, products, state
from torch_cairn._quantization.formats import PANEL, packed_shape, scheme_named
from torch_cairn._quantization.huggingface.config import METHOD, QuantizationConfig
from torch_cairn._quantization.weight import FUNCTIONS, QuantizedWeight


class Quantizer(HfQuantizer):  # type: ignore[misc]
    """Leaves the model's layers as they are, and changes what the loader puts in them."""

    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: QuantizationConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.is_loading = False
        self.targets: dict[str, layers.Target] = {}  # while a float checkpoint loads
        self.last_step: Any = None
        _extend_transformers()

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)
        _extend_transformers()

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = set(device_map.values()) if isinstance(device_map, dict) else set()
        kinds = {"disk" if own == "disk" else torch.device(own).type for own in places}
        if len(kinds) > 1 or not kinds <= {"cpu", "npu", "meta"}:
            raise ValueError(
                f"a quantised model is all on npu or all on the CPU, but device_map names "
                f'{sorted(kinds)}; for one that does not fit in RAM, use device_map="npu" with a '
                "RAM budget (torch.npu.placement.configure)"
            )

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.is_loading = True
        if not self.pre_quantized:
            config = self.quantization_config
            plan = layers.plan(model, config.format, config.skip, model.all_tied_weights_keys)
            self.targets = {name: target for target in plan for name in target.names}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.targets

    @property
    def quantized_element_size(self) -> float | None:
        if not self.targets:
            return None
        width = 4096  # a typical one; others differ by a few percent
        _, size = packed_shape(scheme_named(self.quantization_config.format).body, PANEL, width)
        return size / (PANEL * width)

    def get_quantize_ops(self) -> Any:
        return self.last_step

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """A quantised checkpoint has the model's own parameters, so nothing is left to convert."""
        if not self.pre_quantized:
            return weight_conversions
        return [own for own in weight_conversions if not hasattr(own, "operations")]

    def load(
        self, stock: Callable[..., Any], model: Any, tensors: Any, files: Any, settings: Any
    ) -> Any:
        # transformers registers this class before it has imported its loader.
        from torch_cairn._quantization.huggingface import loading

        if settings.device_mesh is not None:
            raise ValueError("a quantised model cannot be sharded: leave out tp_plan and the like")
        if tensors is None:
            tensors = loading.open_checkpoint(files, settings)
        if self.pre_quantized:
            return stock(model, loading.with_stored_weights(model, tensors), files, settings)
        tensors = loading.with_float_weights(model, tensors, settings.weight_mapping, self.targets)
        self.last_step = loading.Quantize(self.targets)
        report, *rest = stock(model, tensors, files, settings)
        if self.last_step.error is not None:
            raise self.last_step.error
        # A converter with several results gets the last step only if its first result needs it.
        for name in self.targets.keys() - report.missing_and_mismatched():
            if not isinstance(weight := model.get_parameter(name), QuantizedWeight):
                self.targets[name].set(_as_loaded(self.last_step.packed(name, weight)))
        return report, *rest

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        was_packed_here, self.targets, self.last_step = bool(self.targets), {}, None
        model._weight_conversions = []  # packed weights cannot be cut back into the original's
        state.add_hooks(model)
        if was_packed_here and model.device.type == "npu":
            npu.empty_cache()

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """Gives the model float weights with the quantised ones' values."""
        places: dict[int, list[tuple[nn.Module, str]]] = {}
        for module in model.modules():
            for name, own in module.named_parameters(recurse=False, remove_duplicate=False):
                if isinstance(own, QuantizedWeight):
                    places.setdefault(id(own), []).append((module, name))
        is_trained = not getattr(model, "peft_config", None)
        for holders in places.values():
            values = getattr(*holders[0]).dequantize().contiguous()
            weight = nn.Parameter(values, requires_grad=is_trained)
            for module, name in holders:
                setattr(module, name, weight)
        self.remove_quantization_config(model)
        return model if dtype is None else model.to(dtype)


def _as_loaded(weight: nn.Parameter) -> nn.Parameter:
    vars(weight)["_is_hf_initialized"] = True
    return weight


def take_over(model: Any, format: str | None, skip: Iterable[str]) -> None:
    """Leaves a model that was quantised some other way as `from_pretrained` would have."""
    config = QuantizationConfig.from_dict({"format": format, "skip": skip})
    model.is_quantized, model.quantization_method = True, METHOD
    model.hf_quantizer = Quantizer(config, pre_quantized=True)
    model.hf_quantizer.postprocess_model(model)


def _load(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def load(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any
    ) -> Any:
        quantizer = load_config.hf_quantizer
        if not isinstance(quantizer, Quantizer) or not quantizer.is_loading:
            return stock(model, state_dict, checkpoint_files, load_config, **options)
        quantizer.is_loading = False  # adapters come this way too, later
        # With no keys to expect, it reserves no memory for the float model.
        inner = functools.partial(stock, **options | {"expected_keys": []})
        return quantizer.load(inner, model, state_dict, checkpoint_files, load_config)

    return load


def _cast(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def cast(model: Any, *arguments: Any) -> Any:
        if getattr(model, "quantization_method", None) == METHOD:
            return getattr(nn.Module, stock.__name__)(model, *arguments)
        return stock(model, *arguments)

    return cast


def _footprint(stock: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(stock)
    def get_memory_footprint(model: Any, return_buffers: bool = True) -> int:
        weights = [own for own in model.parameters() if isinstance(own, QuantizedWeight)]
        return stock(model, return_buffers) - sum(own.nbytes - own.packed.nbytes for own in weights)

    return get_memory_footprint


@functools.cache
def _extend_transformers() -> None:
    """It has no hooks for these. A process that never quantises is never changed."""
    from transformers.modeling_utils import PreTrainedModel as base

    # Its own way reads each weight whole, and keeps the file's pages mapped until the end.
    base._load_pretrained_model = staticmethod(_load(base._load_pretrained_model))
    # It refuses these for every quantised model.
    base.half, base.float = _cast(base.half), _cast(base.float)
    base.get_memory_footprint = _footprint(base.get_memory_footprint)
    # Under torch.compile, its experts call this unless they are bfloat16.
    FUNCTIONS[torch.ops.transformers.grouped_mm_fallback] = products.grouped_mm


register_quantization_config(METHOD)(QuantizationConfig)
register_quantizer(METHOD)(Quantizer)
