"""What it means for npu's result to agree with the CPU's."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# How many times further from the float64 result npu may be than the CPU is, and the rounding
# errors of the result's largest element that it is allowed besides.
ERROR_RATIO, ROUNDINGS = 2, 2


def on_cpu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


def assert_same_kind(actual, expected):
    for own, other in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert isinstance(own, torch.Tensor) == isinstance(other, torch.Tensor)
        if isinstance(own, torch.Tensor):
            assert (own.shape, own.dtype) == (other.shape, other.dtype)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def _is_as_accurate(own, other, exact, float32_roundings):
    if not (isinstance(own, torch.Tensor) and own.is_floating_point()):
        return False
    ordinary = own.isfinite() & other.isfinite() & exact.isfinite()
    same = (own == other) | (own.isnan() & other.isnan()) | (own == exact.to(own.dtype))
    if not (ordinary | same).all() or not ordinary.any():
        return False
    errors = [(t.double() - exact)[ordinary].abs().max() for t in (own, other)]
    share = ROUNDINGS * torch.finfo(own.dtype).eps + float32_roundings * torch.finfo().eps
    return errors[0] <= ERROR_RATIO * errors[1] + share * exact[ordinary].abs().max()


def assert_agrees(actual, expected, in_float64, float32_roundings):
    """Within PyTorch's default tolerances, or else about as near to the float64 result."""
    assert_same_kind(actual, expected)
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    for i, (own, other) in enumerate(pairs):
        if not isinstance(own, torch.Tensor | float | complex):
            assert own == other
            continue
        try:
            torch.testing.assert_close(own, other, equal_nan=True)
        except AssertionError:
            if not _is_as_accurate(own, other, tree_leaves(in_float64())[i], float32_roundings):
                raise
