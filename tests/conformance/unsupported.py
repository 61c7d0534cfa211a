"""The entries that npu refuses: the reason, and words that its error must have."""

NO_SPARSE = "npu has no sparse tensors"

UNSUPPORTED = {
    "sparse.mm.reduce": (NO_SPARSE, "SparseCsrnpu"),
    "sparse.sampled_addmm": (NO_SPARSE, "SparseCsrnpu"),
    "to_sparse": (NO_SPARSE, "gives a sparse, quantized or nested tensor"),
}
