"""transformers' npu paths, which it takes on every device."""

from typing import Any

from torch_npu._libraries.flash_attention import FlashAttention


def _keep_float_masks(module: Any) -> None:
    """With the flag set, any bias that is not zero hides its key."""
    module._is_torch_npu_available = False


def _replace_flash_attention(module: Any) -> None:
    """The stock pair drops windows and sinks. transformers passes what a signature names."""
    attention = FlashAttention(wants_top_left=getattr(module, "SPARSE_MODE", None) == 2)
    module.npu_flash_attn_func = attention.batched
    module.npu_flash_attn_varlen_func = attention.packed


FIXES = (
    ("transformers.integrations.sdpa_attention", "_is_torch_npu_available", _keep_float_masks),
    (
        "transformers.integrations.npu_flash_attention",
        "npu_flash_attn_varlen_func",
        _replace_flash_attention,
    ),
)
