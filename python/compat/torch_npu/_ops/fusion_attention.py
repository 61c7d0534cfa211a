"""`npu_fusion_attention`, on the device's attention kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from torch_cairn import npu
from torch_npu._missing import refuse_given
from torch_npu._ops.library import operator
from torch_npu._ops.programs import autocast, is_transformed, ops

_UNBOUNDED = 2**31 - 1
_STATISTICS_WIDTH = 8  # a card repeats each softmax statistic to fill 32 bytes

# For each layout, where the batch, the heads and the positions are once the heads are split off.
_AXES = {"BNSD": (0, 1, 2), "BSND": (0, 2, 1), "BSH": (0, 2, 1), "SBH": (1, 2, 0)}

_MASK_AS_GIVEN, _MASK_ONLY, _CAUSAL_FROM_START, _CAUSAL_FROM_END, _BAND_FROM_END = range(5)


@dataclass(frozen=True)
class _Settings:
    mask: Tensor | None
    pse: Tensor | None
    sparse_mode: int
    before: int
    after: int
    scale: float
    dropout: float
    heads_inside: bool  # whether the output's heads lie inside its positions

    def for_sequence(self, queries: int, keys: int) -> "_Settings":
        """Packed sequences share one mask, and each reads its top left corner."""
        if self.mask is None or self.sparse_mode > _MASK_ONLY:
            return self
        return replace(self, mask=self.mask[..., :queries, :keys])

    def window(self, queries: int, keys: int) -> tuple[int, int]:
        """The least and greatest key position less query position that may be seen."""
        if self.mask is None or self.sparse_mode == _MASK_ONLY:
            return -_UNBOUNDED, _UNBOUNDED
        shift = keys - queries if self.sparse_mode >= _CAUSAL_FROM_END else 0
        if self.sparse_mode in (_CAUSAL_FROM_START, _CAUSAL_FROM_END):
            return -_UNBOUNDED, shift
        return shift - self.before, shift + self.after


def _attend(query: Tensor, key: Tensor, value: Tensor, settings: _Settings) -> list[Tensor]:
    """Take [batch, heads, positions, width]. Return the output and its rows' statistics."""
    queries, keys = query.shape[2], key.shape[2]
    least, greatest = settings.window(queries, keys)
    causal = greatest == 0
    # In the other modes the mask is only a token for the pattern that the mode names.
    hidden = settings.mask if settings.sparse_mode <= _MASK_ONLY else None
    if hidden is not None:
        hidden = hidden.bool()
    if least > 1 - queries or (greatest < keys - 1 and not causal):
        everywhere = query.new_ones(queries, keys, dtype=torch.bool)
        outside = everywhere.tril(least - 1) | everywhere.triu(greatest + 1)
        hidden = outside if hidden is None else hidden | outside
    bias = None if settings.pse is None else settings.pse.float() * settings.scale
    if hidden is not None:
        bias = torch.where(hidden, float("-inf"), query.new_zeros(()) if bias is None else bias)
    options = (settings.dropout, causal, settings.scale, settings.heads_inside)
    if not is_transformed():
        out, _, statistics, _ = ops.attention(query, key, value, bias, *options)
        return [out, statistics]
    # torch.func can differentiate only PyTorch's own op, which gives no statistics.
    out, *_ = torch.ops.aten._scaled_dot_product_fused_attention_overrideable(
        query, key, value, bias, settings.dropout, causal, scale=settings.scale
    )
    with torch.no_grad():
        return [out, ops.attention(query, key, value, bias, 0, *options[1:])[2]]


def _spans(name: str, ends: Sequence[int] | None, total: int) -> list[slice]:
    """Zeros after the last end stand for sequences that take no part. They are empty here."""
    bounds = [0, *(ends if ends is not None else ())]
    used = len(bounds)
    while used > 1 and bounds[used - 1] == 0:
        used -= 1
    bounds[used:] = [bounds[used - 1]] * (len(bounds) - used)
    fits = bounds[-1] == total or (used < len(bounds) and bounds[-1] < total)
    if len(bounds) < 2 or bounds != sorted(bounds) or not fits:
        raise RuntimeError(f"{name} should be cumulative lengths that end at {total}, not {ends}")
    return [slice(start, end) for start, end in pairwise(bounds)]


def _attend_packed(
    tensors: Sequence[Tensor], spans: list[tuple[slice, slice]], settings: _Settings, by_token: bool
) -> list[Tensor]:
    """Take [tokens, heads, width], with the sequences one after another.

    The statistics are shaped [tokens, heads, 2]. Unless `by_token` is set, each sequence's part of
    them lies head by head all the same.
    """
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in tensors)
    if spans[-1][0].stop < query.shape[2]:  # the remaining queries see no key
        spans = [*spans, (slice(spans[-1][0].stop, query.shape[2]), slice(0, 0))]
    outs, rows = [], []
    for own, other in spans:
        part = settings.for_sequence(own.stop - own.start, other.stop - other.start)
        out, statistics = _attend(query[:, :, own], key[:, :, other], value[:, :, other], part)
        outs.append(out[0].transpose(0, 1))
        rows.append((statistics.transpose(1, 2) if by_token else statistics).flatten(0, 2))
    return [torch.cat(outs), torch.cat(rows).unflatten(0, tensors[0].shape[:2])]


def _attend_batched(
    tensors: Sequence[Tensor], layout: str, heads: int, settings: _Settings
) -> list[Tensor]:
    if layout.endswith("H"):
        width = tensors[0].shape[-1] // heads
        groups = tensors[1].shape[-1] // max(width, 1)
        counts = (heads, groups, groups)
        tensors = [t.unflatten(-1, (n, -1)) for t, n in zip(tensors, counts, strict=True)]
    query, key, value = (tensor.movedim(_AXES[layout], (0, 1, 2)) for tensor in tensors)
    out, statistics = _attend(query, key, value, settings)
    out = out.movedim((0, 1, 2), _AXES[layout])
    return [(out.flatten(-2) if layout.endswith("H") else out).contiguous(), statistics]


def _check_arguments(tensors: Sequence[Tensor], layout: str, heads: int) -> None:
    if layout not in (*_AXES, "TND"):
        raise RuntimeError(f"input_layout should be BSH, SBH, BSND, BNSD or TND, not {layout}")
    for tensor in tensors:
        if tensor.device.type != "npu" or tensor.dim() != len(layout):
            raise RuntimeError(
                f"layout {layout} takes npu tensors with {len(layout)} dimensions, "
                f"not one of shape {tuple(tensor.shape)} on {tensor.device}"
            )
    query = tensors[0]
    if heads < 1 or ("N" in layout and query.shape[layout.index("N")] != heads):
        raise RuntimeError(f"a {layout} query of shape {tuple(query.shape)} lacks {heads} heads")


def _check_mask(mask: Tensor | None, sparse_mode: int) -> None:
    if mask is not None and mask.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(f"atten_mask should be bool or uint8, not {mask.dtype}")
    if mask is not None and sparse_mode > _MASK_ONLY and mask.dim() != 2:
        raise RuntimeError(
            f"sparse_mode {sparse_mode} takes a card's square causal mask, and reads none of it; "
            f"use sparse_mode 0 for one of shape {tuple(mask.shape)}"
        )


def _next_draw(query: Tensor) -> tuple[int, int]:
    """Zeros for a graph or a compiled function, whose numbers differ from one run to the next."""
    if torch.compiler.is_compiling() or npu.is_current_stream_capturing():
        return 0, 0
    seed, offset = npu.get_rng_state(query.device).view(torch.int64).tolist()
    return seed, offset


@operator(
    "(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None,"
    " Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1.,"
    " int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0,"
    " int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None,"
    " int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout='')"
    " -> (Tensor, Tensor, Tensor, Tensor, int, int, SymInt)"
)
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNBOUNDED,
    next_tockens: int = _UNBOUNDED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    **others: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Attention with autograd. True in `atten_mask` means masked.

    Returns the output, softmax_max, softmax_sum, an empty tensor, dropout's seed and offset,
    and the number of scores. softmax_max is each row's largest score, and softmax_sum its sum of
    exp(score - softmax_max), repeated along a last axis of 8. `inner_precise`, `gen_mask_parallel`
    and `sync` choose how a card works, not what it gives, and change nothing here.
    """
    refuse_given("npu_fusion_attention", padding_mask=padding_mask, prefix=prefix, **others)
    if pse is not None and (pse.requires_grad or input_layout.upper() == "TND"):
        raise NotImplementedError("Cairn takes pse only with no gradient, and not in layout TND")
    if not _MASK_AS_GIVEN <= sparse_mode <= _BAND_FROM_END:
        raise NotImplementedError(f"Cairn has sparse_mode 0 to 4, not {sparse_mode}")
    if not 0 < keep_prob <= 1:
        raise RuntimeError(f"keep_prob should be above 0 and at most 1, not {keep_prob}")
    tensors, layout = autocast((query, key, value)), input_layout.upper()
    _check_arguments(tensors, layout, head_num)
    _check_mask(atten_mask, sparse_mode)
    if layout != "TND" and (actual_seq_qlen or actual_seq_kvlen):
        raise RuntimeError(f"actual_seq_qlen and actual_seq_kvlen are for TND, not {layout}")

    if softmax_layout not in ("", "TND") or (softmax_layout and layout != "TND"):
        raise RuntimeError(
            f"softmax_layout may only be 'TND', in that layout, not {softmax_layout!r} in {layout}"
        )

    settings = _Settings(
        atten_mask,
        pse,
        sparse_mode,
        pre_tockens,
        next_tockens,
        scale,
        1 - keep_prob,
        layout != "BNSD",
    )
    seed, offset = _next_draw(query) if keep_prob < 1 else (0, 0)
    if layout == "TND":
        own = _spans("actual_seq_qlen", actual_seq_qlen, len(query))
        other = _spans("actual_seq_kvlen", actual_seq_kvlen, len(key))
        if len(own) != len(other):
            raise RuntimeError("actual_seq_qlen and actual_seq_kvlen should have the same length")
        spans = list(zip(own, other, strict=True))
        out, statistics = _attend_packed(tensors, spans, settings, softmax_layout == "TND")
        scores = head_num * sum((a.stop - a.start) * (b.stop - b.start) for a, b in spans)
    else:
        out, statistics = _attend_batched(tensors, layout, head_num, settings)
        scores = statistics.numel() // 2 * key.shape[layout.index("S")]
    peak, total = (
        own.expand(*own.shape[:-1], _STATISTICS_WIDTH).contiguous()
        for own in statistics.split(1, -1)
    )
    return out, peak, total, out.new_empty(0), seed, offset, scores
