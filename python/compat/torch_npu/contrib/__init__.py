"""Only `transfer_to_npu` is here, and importing that switches it on."""
