"""`npu_fusion_attention` and its gradient, in a card's layouts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from torch_cairn import npu
from torch_npu._missing import refuse_given
from torch_npu._ops.attention_layouts import (
    MASK_ONLY,
    UNBOUNDED,
    check_sparse_mode,
    heads_first,
    in_layout,
)
from torch_npu._ops.checks import check_floats, check_shape
from torch_npu._ops.dense_attention import Settings, attend, gradients, sink_gradient
from torch_npu._ops.library import operator
from torch_npu._ops.programs import autocast

_STATISTICS_WIDTH = 8  # a card repeats each softmax statistic to fill 32 bytes

Spans = list[tuple[slice, slice]]  # each packed sequence's queries and keys


def _slices(name: str, ends: Sequence[int] | None, total: int) -> list[slice]:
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


def _spans(
    tensors: list[Tensor], layout: str, queries: Sequence[int] | None, keys: Sequence[int] | None
) -> Spans | None:
    """They cover all the queries. Any that are in no sequence see no key."""
    if layout != "TND":
        if any(own is not None and len(own) > 0 for own in (queries, keys)):
            raise RuntimeError(f"actual_seq_qlen and actual_seq_kvlen are for TND, not {layout}")
        return None
    total = tensors[0].shape[2]
    own = _slices("actual_seq_qlen", queries, total)
    other = _slices("actual_seq_kvlen", keys, tensors[1].shape[2])
    if len(own) != len(other):
        raise RuntimeError("actual_seq_qlen and actual_seq_kvlen should have the same length")
    rest = [(slice(own[-1].stop, total), slice(0, 0))] if own[-1].stop < total else []
    return [*zip(own, other, strict=True), *rest]


def _sequence_settings(spans: Spans, settings: Settings) -> list[Settings]:
    return [
        settings.for_sequence(number, own.stop - own.start, other.stop - other.start)
        for number, (own, other) in enumerate(spans)
    ]


def _attend_packed(
    tensors: list[Tensor], spans: Spans, settings: Settings, by_token: bool
) -> list[Tensor]:
    """The statistics are shaped [tokens, heads, 2].

    Unless `by_token` is set, each sequence's part of them lies head by head all the same.
    """
    query, key, value = tensors
    outs, rows = [], []
    for (own, other), part in zip(spans, _sequence_settings(spans, settings), strict=True):
        out, statistics = attend(query[:, :, own], key[:, :, other], value[:, :, other], part)
        outs.append(out[0].transpose(0, 1))
        rows.append((statistics.transpose(1, 2) if by_token else statistics).flatten(0, 2))
    return [torch.cat(outs), torch.cat(rows).unflatten(0, (query.shape[2], query.shape[1]))]


def _unpacked(statistic: Tensor, spans: Spans, by_token: bool) -> Tensor:
    """One statistic of `_attend_packed`, [tokens, heads], as [1, heads, tokens]."""
    if by_token:
        return statistic.t()[None]
    heads = statistic.shape[1]
    return torch.cat([statistic[own].reshape(heads, own.stop - own.start) for own, _ in spans], 1)[
        None
    ]


def _packed_gradients(
    tensors: list[Tensor], logsumexp: Tensor, spans: Spans, settings: Settings
) -> list[Tensor]:
    query, key, value, out, grad = tensors
    pieces = []
    for (own, other), part in zip(spans, _sequence_settings(spans, settings), strict=True):
        sliced = [query[:, :, own], key[:, :, other], value[:, :, other], out[:, :, own]]
        pieces.append(gradients([*sliced, grad[:, :, own]], logsumexp[:, :, own], part))
    used = max([other.stop for _, other in spans])
    unused = query[:, :, :0], key[:, :, used:], value[:, :, used:]
    pieces.append([torch.zeros_like(own) for own in unused])
    return [torch.cat([piece[i].transpose(1, 2) for piece in pieces], 1)[0] for i in range(3)]


def _views(tensors: Sequence[Tensor], layout: str, heads: int) -> list[Tensor]:
    """The query, key and value as [batch, heads, positions, width]."""
    if layout not in ("BSH", "SBH", "BSND", "BNSD", "TND"):
        raise RuntimeError(f"input_layout should be BSH, SBH, BSND, BNSD or TND, not {layout}")
    check_floats("npu_fusion_attention", *tensors)
    for tensor in tensors:
        if (tensor.device, tensor.dtype) != (tensors[0].device, tensors[0].dtype):
            raise RuntimeError(
                f"the query is {tensors[0].dtype} on {tensors[0].device}, "
                f"but the key or value is {tensor.dtype} on {tensor.device}"
            )
    query, key = heads_first("query", tensors[0], layout, heads), tensors[1]
    groups = heads
    if key.dim() == len(layout):
        is_joined = layout.endswith("H")
        groups = (
            key.shape[-1] // max(query.shape[3], 1) if is_joined else key.shape[layout.index("N")]
        )
    return [
        query,
        heads_first("key", key, layout, groups),
        heads_first("value", tensors[2], layout, groups),
    ]


def _check_settings(settings: Settings, layout: str, heads: int, softmax_layout: str) -> None:
    mask, pse = settings.mask, settings.pse
    if pse is not None and (pse.requires_grad or layout == "TND"):
        raise NotImplementedError("Cairn takes pse only with no gradient, and not in layout TND")
    check_sparse_mode(settings.sparse_mode)
    if not 0 <= settings.dropout < 1:
        raise RuntimeError(
            f"keep_prob should be above 0 and at most 1, not {1 - settings.dropout:g}"
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(f"atten_mask should be bool or uint8, not {mask.dtype}")
    if mask is not None and settings.sparse_mode > MASK_ONLY and mask.dim() != 2:
        raise RuntimeError(
            f"sparse_mode {settings.sparse_mode} takes a card's square causal mask, and reads none "
            f"of it; use sparse_mode 0 for one of shape {tuple(mask.shape)}"
        )
    if softmax_layout not in ("", "TND") or (softmax_layout and layout != "TND"):
        raise RuntimeError(
            f"softmax_layout may only be 'TND', in that layout, not {softmax_layout!r} in {layout}"
        )
    if settings.sink is not None:
        check_shape("npu_fusion_attention", "sink", settings.sink, [heads])


def _is_recorded(query: Tensor) -> bool:
    """A graph's or a compiled function's numbers differ from one run to the next."""
    if torch.compiler.is_compiling() or query.is_meta:
        return True
    return not query.is_cpu and npu.is_current_stream_capturing()


def _next_draw(query: Tensor) -> tuple[int, int] | None:
    if _is_recorded(query):
        return None
    if query.is_cpu:
        return int(torch.randint(1, 2**62, (), device="cpu")), 0
    seed, offset = npu.get_rng_state(query.device).view(torch.int64).tolist()
    return seed, offset


@contextmanager
def _drawing_from(query: Tensor, seed: int, offset: int) -> Iterator[None]:
    """The device's kernel draws from its generator, which is put back afterwards."""
    if _is_recorded(query):
        raise NotImplementedError("Cairn cannot capture or compile dropout with a given seed")
    if query.is_cpu:
        yield
        return
    state = npu.get_rng_state(query.device)
    npu.set_rng_state(torch.tensor([seed, offset], device="cpu").view(torch.uint8), query.device)
    try:
        yield
    finally:
        npu.set_rng_state(state, query.device)


def _attend_all(
    tensors: list[Tensor], layout: str, spans: Spans | None, settings: Settings, by_token: bool
) -> list[Tensor]:
    if spans is not None:
        return _attend_packed(tensors, spans, settings, by_token)
    query, key, value = tensors
    out, statistics = attend(query, key, value, settings)
    return [in_layout(out, layout), statistics]


@operator(
    "(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None,"
    " Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1.,"
    " int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0,"
    " int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None,"
    " int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout='',"
    " Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0)"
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
    pre_tockens: int = UNBOUNDED,
    next_tockens: int = UNBOUNDED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
    **others: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Attention with autograd. True in `atten_mask` means masked.

    Returns the output, softmax_max, softmax_sum, an empty tensor, dropout's seed and offset,
    and the number of scores. softmax_max is each row's largest score, and softmax_sum its sum of
    exp(score - softmax_max), repeated along a last axis of 8. `inner_precise`, `gen_mask_parallel`
    and `sync` choose how a card works, not what it gives, and change nothing here.
    """
    refuse_given(
        "npu_fusion_attention",
        padding_mask=padding_mask,
        prefix=prefix,
        dropout_mask=dropout_mask,
        **others,
    )
    layout, by_token = input_layout.upper(), softmax_layout == "TND"
    window = sparse_mode, pre_tockens, next_tockens
    settings = Settings(
        atten_mask, pse, sink, *window, scale, 1 - keep_prob, None, layout != "BNSD"
    )
    _check_settings(settings, layout, head_num, softmax_layout)
    tensors = _views(autocast((query, key, value)), layout, head_num)
    spans = _spans(tensors, layout, actual_seq_qlen, actual_seq_kvlen)
    if keep_prob < 1:
        settings = replace(settings, draw=(seed, offset) if seed else _next_draw(query))
    if keep_prob < 1 and seed:
        with _drawing_from(query, seed, offset):
            out, statistics = _attend_all(tensors, layout, spans, settings, by_token)
    else:
        out, statistics = _attend_all(tensors, layout, spans, settings, by_token)
    if spans is None:
        scores = statistics.numel() // 2 * tensors[1].shape[2]
    else:
        scores = head_num * sum((a.stop - a.start) * (b.stop - b.start) for a, b in spans)
    peak, total = (
        own.expand(*own.shape[:-1], _STATISTICS_WIDTH).contiguous()
        for own in statistics.split(1, -1)
    )
    return out, peak, total, out.new_empty(0), *(settings.draw or (0, 0)), scores


def _logsumexp(
    statistics: tuple[Tensor, Tensor], query: Tensor, spans: Spans | None, by_token: bool
) -> Tensor:
    """From softmax_max and softmax_sum, as [batch, heads, positions]."""
    batch, heads, queries, _ = query.shape
    shape = [batch, heads, queries] if spans is None else [queries, heads]
    for name, own in zip(("softmax_max", "softmax_sum"), statistics, strict=True):
        check_shape("npu_fusion_attention_grad", name, own, [*shape, _STATISTICS_WIDTH])
    logs = statistics[0][..., 0].float() + statistics[1][..., 0].float().log()
    return logs if spans is None else _unpacked(logs, spans, by_token)


@operator(
    "(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *,"
    " Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,"
    " Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None,"
    " Tensor? attention_in=None, float scale_value=1., float keep_prob=1.,"
    " int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int seed=0,"
    " int offset=0, int numels=0, int[]? prefix=None, int[]? actual_seq_qlen=None,"
    " int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    " bool sync=False, str softmax_layout='', Tensor? sink=None)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
@torch.no_grad()
def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNBOUNDED,
    next_tockens: int = UNBOUNDED,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the query, key and value, an empty one for `pse`, and the sink's.

    It trusts the forward results that it is given, so those of a merged softmax give one block's
    share. With no dropout, it computes them again if they are left out.
    """
    name = "npu_fusion_attention_grad"
    has_softmax = softmax_in is not None and softmax_in.numel() > 0
    refuse_given(name, padding_mask=padding_mask, prefix=prefix, softmax_in=has_softmax)
    if keep_prob < 1 and (seed, offset) == (0, 0) and _is_recorded(query):
        raise NotImplementedError(
            f"{name} cannot repeat captured or compiled dropout; use autograd"
        )
    layout, by_token = input_layout.upper(), softmax_layout == "TND"
    window = sparse_mode, pre_tockens, next_tockens
    settings = Settings(
        atten_mask, pse, sink, *window, scale_value, 1 - keep_prob, (seed, offset), layout != "BNSD"
    )
    _check_settings(settings, layout, head_num, softmax_layout)
    tensors = _views(autocast((query, key, value)), layout, head_num)
    spans = _spans(tensors, layout, actual_seq_qlen, actual_seq_kvlen)
    if softmax_max is None or softmax_sum is None or attention_in is None:
        if keep_prob < 1:
            raise RuntimeError(
                f"with dropout, {name} needs softmax_max, softmax_sum and attention_in"
            )
        out, pairs = _attend_all(tensors, layout, spans, settings, by_token)
        attention_in = out if attention_in is None else attention_in
        if softmax_max is None or softmax_sum is None:
            softmax_max, softmax_sum = pairs.repeat_interleave(_STATISTICS_WIDTH, -1).chunk(2, -1)
    logsumexp = _logsumexp((softmax_max, softmax_sum), tensors[0], spans, by_token)
    shape = [*tensors[0].shape[:3], tensors[2].shape[3]]
    for role, own in (("attention_in", attention_in), ("dy", dy)):
        tensors.append(heads_first(role, own.to(tensors[0].dtype), layout, head_num))
        check_shape(name, f"{role}, with its heads first,", tensors[-1], shape)
    if spans is None:
        grads = [in_layout(own, layout) for own in gradients(tensors, logsumexp, settings)]
    else:
        grads = _packed_gradients(tensors, logsumexp, spans, settings)
    of_sink = (
        logsumexp.new_empty(0)
        if sink is None
        else sink_gradient(sink, tensors[3], tensors[4], logsumexp)
    )
    return grads[0], grads[1], grads[2], grads[0].new_empty(0), of_sink
