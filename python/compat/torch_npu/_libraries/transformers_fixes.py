"""transformers' npu paths, which it takes on every device."""

import importlib
import sys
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


def _name_the_hubs_kernels(module: Any) -> None:
    """transformers loads the npu pair for each of these names, but then registers none of them.

    Models with sinks turn "flash_attention_2" into such a name.
    """
    flash = sys.modules.get("transformers.modeling_flash_attention_utils")
    names = getattr(flash, "FLASH_ATTN_KERNEL_VERSIONS", ())
    if names:
        masks = importlib.import_module("transformers.masking_utils")
        for table in (module.ALL_ATTENTION_FUNCTIONS, masks.ALL_MASK_ATTENTION_FUNCTIONS):
            for name in set(names) - set(table):
                table.register(name, table["flash_attention_2"])


FIXES = (
    ("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS", _name_the_hubs_kernels),
    ("transformers.integrations.sdpa_attention", "_is_torch_npu_available", _keep_float_masks),
    (
        "transformers.integrations.npu_flash_attention",
        "npu_flash_attn_varlen_func",
        _replace_flash_attention,
    ),
)
