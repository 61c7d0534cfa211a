"""diffusers' npu paths. It takes those of GEGLU and RMSNorm on every device."""

import functools
from typing import Any

from torch import Tensor

from torch_npu._ops import functions


def _keep_exact_gelu(module: Any) -> None:
    """The npu path of GEGLU puts the tanh approximation in its place."""
    module.is_torch_npu_available = lambda: False


def _fuse_only_the_same_norm(module: Any) -> None:
    """npu_rms_norm averages over all of a weight's axes, and promotes no dtype."""
    module.is_torch_npu_available = lambda: False
    stock, fused = module.RMSNorm.forward, functions["npu_rms_norm"]

    @functools.wraps(stock)
    def forward(self: Any, hidden_states: Tensor) -> Any:
        x, weight, bias = hidden_states, self.weight, getattr(self, "bias", None)
        is_same = weight is not None and (weight.dtype, weight.shape) == (x.dtype, x.shape[-1:])
        if x.device.type != "npu" or not is_same:
            return stock(self, x)
        normed = fused(x, weight, self.eps)[0]
        return normed if bias is None else normed + bias

    module.RMSNorm.forward = forward


def _use_the_default_processor(module: Any) -> None:
    """AttnProcessorNPU inverts masks in float32, makes biases into masks, and skips the norms of
    queries and keys. On npu the default processor runs the same kernel."""
    plain = (module.AttnProcessorNPU, module.AttnProcessor2_0)
    module.AttnProcessorNPU.__call__ = module.AttnProcessor2_0.__call__
    stock = getattr(module.Attention, "set_use_npu_flash_attention", None)
    if stock is None:
        return

    @functools.wraps(stock)
    def switch(self: Any, use_npu_flash_attention: bool) -> None:
        # Any other processor is part of its model: joint attention, rotary tables, an adapter.
        if type(self.processor) in plain:
            stock(self, use_npu_flash_attention)

    module.Attention.set_use_npu_flash_attention = switch


def _use_the_default_backend(module: Any) -> None:
    """The "_native_npu" backend drops is_causal, and hides the keys whose bias is zero."""
    registry, names = module._AttentionBackendRegistry, module.AttentionBackendName
    default = registry._backends[names.NATIVE]

    def attend(query: Tensor, key: Tensor, attn_mask: Tensor | None = None, **rest: Any) -> Any:
        if attn_mask is not None and not attn_mask.is_floating_point():
            attn_mask = attn_mask.bool()
        if query.shape[2] != key.shape[2]:
            rest["enable_gqa"] = True
        return default(query=query, key=key, attn_mask=attn_mask, **rest)

    registry._backends[names._NATIVE_NPU] = attend
    registry._supported_arg_names[names._NATIVE_NPU] = registry._supported_arg_names[names.NATIVE]


FIXES = (
    ("diffusers.models.activations", "is_torch_npu_available", _keep_exact_gelu),
    ("diffusers.models.normalization", "is_torch_npu_available", _fuse_only_the_same_norm),
    ("diffusers.models.attention_processor", "AttnProcessorNPU", _use_the_default_processor),
    ("diffusers.models.attention_dispatch", "_native_npu_attention", _use_the_default_backend),
)
