"""Losses."""

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu._missing import refuse_given
from torch_npu._ops.checks import check_floats, check_indices, check_rank
from torch_npu._ops.library import operator
from torch_npu._ops.programs import widened


def _uniform_loss(
    log_prob: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str
) -> Tensor:
    """The loss against equal shares of all classes. PyTorch's own would wait for the stream."""
    is_counted = target != ignore_index
    losses = torch.where(
        is_counted, -(log_prob if weight is None else log_prob * weight).mean(1), 0
    )
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    shares = is_counted if weight is None else weight[target * is_counted] * is_counted
    return losses.sum() / shares.sum()


@operator(
    "(Tensor input, Tensor target, Tensor? weight=None, str reduction='mean', "
    "int ignore_index=-100, float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0, "
    "bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, with one axis; the log-probabilities; and two empty tensors for the z-loss."""
    name = "npu_cross_entropy_loss"
    refuse_given(
        name, lse_square_scale_for_zloss=lse_square_scale_for_zloss != 0, return_zloss=return_zloss
    )
    check_floats(name, input)
    check_rank(name, "input", input, 2)
    check_indices(name, "target", target)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"{name}: label_smoothing should be in [0, 1], not {label_smoothing}")
    log_prob, target = widened(input).log_softmax(1), target.long()
    weight = None if weight is None else weight.to(log_prob.dtype)
    loss = functional.nll_loss(
        log_prob, target, weight, ignore_index=ignore_index, reduction=reduction
    )
    if label_smoothing:
        uniform = _uniform_loss(log_prob, target, weight, ignore_index, reduction)
        loss = (1 - label_smoothing) * loss + label_smoothing * uniform
    dtype = input.dtype
    loss, log_prob = loss.flatten().to(dtype), log_prob.detach().to(dtype)
    return loss, log_prob, input.new_empty(0), input.new_empty(0)
