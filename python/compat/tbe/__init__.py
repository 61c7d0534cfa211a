"""Stands in for the part of CANN's `tbe` that Triton kernels ask for the size of their blocks."""
