"""Ops that keep the best of a row: a token's experts, or the logits to sample from."""

import torch
from torch import Tensor
from torch.nn import functional

from torch_npu._ops.checks import check_floats, check_indices, check_shape
from torch_npu._ops.library import operator
from torch_npu._ops.programs import widened

_GATING = "npu_moe_gating_top_k"
_SOFTMAX, _SIGMOID, _ROOT_OF_SOFTPLUS = 0, 1, 2


def _best(name: str, scores: Tensor, k: int) -> Tensor:
    """The indices of the largest. Of equal scores a card takes the first, and `topk` takes any."""
    if not 1 <= k <= scores.shape[-1]:
        raise RuntimeError(f"{name}: cannot choose {k} of {scores.shape[-1]}")
    return scores.detach().argsort(dim=-1, descending=True, stable=True)[..., :k].contiguous()


def _within_best_groups(scores: Tensor, count: int, kept: int, mode: int, k: int) -> Tensor:
    """Hides the other groups. A group's score is its best, or in mode 1 the sum of its best two."""
    size = scores.shape[1] // max(count, 1)
    if not 1 <= kept <= count or size * count != scores.shape[1] or k > kept * size:
        raise RuntimeError(
            f"{_GATING}: cannot choose {k} of {scores.shape[1]} experts from {kept} of {count} "
            "equal groups"
        )
    if kept == count:
        return scores
    groups = scores.reshape(scores.shape[0], count, size)
    merits = groups.topk(min(2, size)).values.sum(-1) if mode else groups.amax(-1)
    is_hidden = torch.ones_like(merits, dtype=torch.bool)
    is_hidden = is_hidden.scatter(1, _best(_GATING, merits, kept), False)
    return groups.masked_fill(is_hidden[..., None], -torch.inf).flatten(1)


@operator(
    "(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, Tensor? tid2eid=None,"
    " int k_group=1, int group_count=1, int group_select_mode=0, int renorm=0, int norm_type=0,"
    " bool out_flag=False, float routed_scaling_factor=1.0, float eps=1e-20)"
    " -> (Tensor, Tensor, Tensor)"
)
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's weights for its `k` experts, those experts, and every expert's float32 score.

    `bias` changes only the choice. With `tid2eid` the experts are its rows at `input_ids`.
    """
    check_floats(_GATING, x)
    if x.dim() != 2:
        raise RuntimeError(f"{_GATING} takes [tokens, experts], not {list(x.shape)}")
    for name, value, most in (
        ("group_select_mode", group_select_mode, 1),
        ("renorm", renorm, 1),
        ("norm_type", norm_type, _ROOT_OF_SOFTPLUS),
    ):
        if not 0 <= value <= most:
            raise NotImplementedError(f"Cairn's {_GATING} does not take {name}={value}")
    if norm_type == _SOFTMAX:
        scores = widened(x).softmax(-1)
    elif norm_type == _SIGMOID:
        scores = widened(x).sigmoid()
    else:
        scores = functional.softplus(widened(x)).sqrt()

    if input_ids is not None and tid2eid is not None:
        check_indices(_GATING, "tid2eid", tid2eid, 2)
        check_shape(_GATING, "tid2eid", tid2eid, [tid2eid.shape[0], k])
        check_shape(_GATING, "input_ids", input_ids, x.shape[:1])
        experts = tid2eid.index_select(0, input_ids).long()
    else:
        if bias is not None:
            check_shape(_GATING, "bias", bias, x.shape[1:])
        merits = (scores if bias is None else scores + bias).detach()
        merits = _within_best_groups(merits, group_count, k_group, group_select_mode, k)
        experts = _best(_GATING, merits, k)
    weights = scores.gather(1, experts)
    if renorm or norm_type != _SOFTMAX:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), scores.float().contiguous()


@operator("(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, Tensor, Tensor)")
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """The `k` largest of each row's softmax, their experts, and `npu_moe_init_routing`'s row_idx.

    A finished row's experts are the count of experts, which is none of them.
    """
    name = "npu_moe_gating_top_k_softmax"
    check_floats(name, x)
    if x.dim() < 2:
        raise RuntimeError(f"{name} takes [..., tokens, experts], not {list(x.shape)}")
    scores = widened(x).softmax(-1)
    experts = _best(name, scores, k)
    weights = scores.gather(-1, experts).to(x.dtype)
    if finished is not None:
        check_shape(name, "finished", finished, x.shape[:-1])
        experts = experts.masked_fill(finished[..., None], x.shape[-1])
    numbers = torch.arange(experts.numel(), dtype=torch.int32, device=x.device)
    row_idx = numbers.view(k, experts.numel() // k).t().contiguous().view(experts.shape)
    return weights, experts.int(), row_idx


@operator("(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor")
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    """Sets to -inf each row's logits below its `k`th largest, and then the least likely of the
    rest, as long as their probabilities sum to at most `1 - p`. The largest always stays."""
    name = "npu_top_k_top_p"
    check_floats(name, logits)
    if logits.dim() != 2:
        raise RuntimeError(f"{name} takes [rows, vocabulary], not {list(logits.shape)}")
    width = logits.shape[1]
    if width == 0 or (p is None and k is None):
        return logits.clone()
    values, order = logits.sort(dim=-1, stable=True)
    if k is not None:
        check_indices(name, "k", k, 1)
        check_shape(name, "k", k, logits.shape[:1])
        places = (width - k.long()).clamp(min=0).masked_fill(k <= 0, 0)
        values = values.masked_fill(values < values.gather(1, places[:, None]), -torch.inf)
    if p is not None:
        check_floats(name, p)
        check_shape(name, "p", p, logits.shape[:1])
        is_dropped = widened(values).softmax(-1).cumsum(-1) <= 1 - widened(p)[:, None]
        is_dropped[:, -1].zero_()
        values = values.masked_fill(is_dropped, -torch.inf)
    return values.scatter(1, order, values)
