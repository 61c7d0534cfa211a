"""The entries that npu refuses: the reason, and words that its error must have."""

NO_SPARSE = "npu has no sparse tensors"

UNSUPPORTED = {
    "sparse.mm.reduce": (NO_SPARSE, "SparseCsrnpu"),
    "sparse.sampled_addmm": (NO_SPARSE, "SparseCsrnpu"),
    "to_sparse": (NO_SPARSE, "gives a sparse, quantized or nested tensor"),
}

# Entries that only CUDA has a dtype for, where the CPU has nothing to compare with, even in a wider
# dtype. tests/python/test_cuda_ops.py compares them with their formulas.
NO_REFERENCE = {
    "nanmean": "the CPU's takes no complex dtype",
    "nansum": "the CPU's takes no complex dtype",
    "torch.ops.aten._efficient_attention_forward": "the CPU has no such kernel",
    "torch.ops.aten._flash_attention_forward": "the CPU has no such kernel",
}
