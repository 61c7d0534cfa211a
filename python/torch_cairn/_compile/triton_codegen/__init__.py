"""The backend whose kernels Inductor writes in Triton.

It starts from the graph that the other backend runs, so writes, aliasing, random numbers and native
ops are the same under both. Only groups of pure pointwise ops and reductions go to Inductor.
"""
