"""Paged KV caches. Slot `s` is place `s % block_size` of block `s // block_size`.

A cache is `[blocks, block_size, heads, size]`. In the NZ layout a token's features are cut into
runs, and it is `[blocks, heads * size / run, block_size, run]`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_npu._missing import refuse_given
from torch_npu._ops.checks import check_indices, check_one_device, check_rank, check_shape
from torch_npu._ops.library import atb_operator, operator
from torch_npu._ops.scatter import RowWriter, check_same_dtype, movable

_NZ_RUN_BYTES = 32


@dataclass
class PagedCache:
    tensor: Tensor
    is_nz: bool

    @property
    def block_size(self) -> int:
        return self.tensor.size(2 if self.is_nz else 1)

    @property
    def row_shape(self) -> tuple[int, int]:
        return self.tensor.size(1 if self.is_nz else 2), self.tensor.size(3)

    def index(self, blocks: Tensor, offsets: Tensor) -> tuple[Tensor | slice, ...]:
        return (blocks, slice(None), offsets) if self.is_nz else (blocks, offsets)


def _paged(name: str, cache: Tensor, rows: Tensor, mode: str | None) -> PagedCache:
    """The shapes tell the layout. Where both fit, `mode` does; None takes either."""
    check_rank(name, "a cache", cache, 4)
    check_same_dtype(name, cache, rows)
    is_plain = cache.shape[2:] == rows.shape[1:]
    is_nz = mode != "Norm" and cache.size(1) * cache.size(3) == math.prod(rows.shape[1:])
    if is_plain and is_nz:
        is_nz = mode == "PA_NZ" and cache.size(3) * cache.element_size() == _NZ_RUN_BYTES
    if not (is_plain or is_nz) or cache.numel() == 0:
        raise RuntimeError(
            f"{name}: a cache of shape {list(cache.shape)} does not hold "
            f"tokens of shape {list(rows.shape[1:])}"
        )
    return PagedCache(cache, is_nz)


def _block_size(name: str, caches: Sequence[PagedCache]) -> int:
    """Also makes sure that no slot is in one cache only."""
    first = caches[0]
    for other in caches[1:]:
        if other.block_size != first.block_size or other.tensor.size(0) != first.tensor.size(0):
            raise RuntimeError(
                f"{name}: caches of shapes {list(first.tensor.shape)} and "
                f"{list(other.tensor.shape)} should have the same blocks"
            )
    return first.block_size


def write_slots(
    name: str, caches: Sequence[PagedCache], rows: Sequence[Tensor], slots: Tensor
) -> None:
    """Writes each cache's rows, but those whose slot is negative."""
    check_one_device(name, slots, *rows, *(cache.tensor for cache in caches))
    check_indices(name, "the slots", slots)
    for own in rows:
        check_shape(name, "the slots", slots, own.shape[:1])
    block_size = _block_size(name, caches)
    writer = RowWriter(slots[:, None])
    blocks, offsets = writer.places[:, 0] // block_size, writer.places[:, 0] % block_size
    for cache, own in zip(caches, rows, strict=True):
        tokens = own.reshape(own.size(0), *cache.row_shape)
        writer.write(cache.tensor, cache.index(blocks, offsets), tokens)


@atb_operator(
    "(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_indices) -> ()"
)
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    """Writes tokens `[tokens, heads, size]` into their slots."""
    name = "_npu_reshape_and_cache"
    caches = _paged(name, key_cache, key, None), _paged(name, value_cache, value, None)
    write_slots(name, caches, (key, value), slot_indices)


@atb_operator("(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()")
def _npu_reshape_and_cache_siso(key: Tensor, key_cache: Tensor, slot_indices: Tensor) -> None:
    """`_npu_reshape_and_cache` for one cache."""
    name = "_npu_reshape_and_cache_siso"
    write_slots(name, [_paged(name, key_cache, key, None)], [key], slot_indices)


@operator(
    "(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, "
    "Tensor? seq_lens=None, str? cache_mode='PA_NZ') -> ()"
)
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: Tensor | None = None,
    compress_seq_offsets: Tensor | None = None,
    seq_lens: Tensor | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Writes tokens `[tokens, heads, size]` into their slots."""
    name, mode = "npu_scatter_pa_kv_cache", cache_mode or "Norm"
    refuse_given(
        name,
        compress_lens=compress_lens,
        compress_seq_offsets=compress_seq_offsets,
        seq_lens=seq_lens,
    )
    if mode not in ("Norm", "PA_NZ"):
        raise RuntimeError(f"{name}: cache_mode is 'Norm' or 'PA_NZ', not {mode!r}")
    caches = _paged(name, key_cache, key, mode), _paged(name, value_cache, value, mode)
    write_slots(name, caches, (key, value), slot_mapping)


def _count_up_to(bounds: Tensor, length: int) -> Tensor:
    """For each number below `length`, how many of the bounds are at most that."""
    marks = bounds.new_zeros(length + 1)
    marks.index_add_(0, bounds.clamp(0, length), torch.ones_like(bounds))
    return marks[:length].cumsum(0)


@operator(
    "(Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens, Tensor(a!) key, "
    "Tensor(b!) value, *, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False) -> ()"
)
def npu_gather_pa_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    seq_offset: Tensor | None = None,
    is_seq_lens_cumsum: bool = False,
) -> None:
    """Copies the sequences' tokens, end to end, into `key` and `value`. Later rows are kept."""
    name = "npu_gather_pa_kv_cache"
    check_one_device(name, key_cache, value_cache, block_tables, seq_lens, key, value, seq_offset)
    caches = _paged(name, key_cache, key, None), _paged(name, value_cache, value, None)
    block_size = _block_size(name, caches)
    check_shape(name, "value", value, [key.size(0), *value.shape[1:]])
    check_rank(name, "block_tables", block_tables, 2)
    check_indices(name, "block_tables", block_tables)
    check_indices(name, "seq_lens", seq_lens)
    count = block_tables.size(0)
    check_shape(name, "seq_lens", seq_lens, [count + 1 if is_seq_lens_cumsum else count])
    if seq_offset is not None:
        check_indices(name, "seq_offset", seq_offset)
        check_shape(name, "seq_offset", seq_offset, [count])
    if count == 0 or key.size(0) == 0:
        return

    ends = seq_lens[1:].long() if is_seq_lens_cumsum else seq_lens.cumsum(0)
    starts = seq_lens[:-1] if is_seq_lens_cumsum else ends - seq_lens
    tokens = torch.arange(key.size(0), device=key.device)
    sequences = _count_up_to(ends[:-1], key.size(0))
    positions = tokens - starts[sequences]
    columns = positions // block_size
    if seq_offset is not None:
        columns = columns + seq_offset[sequences] // block_size
    is_real = (positions >= 0) & (tokens < ends[-1])
    blocks = block_tables[sequences, columns * is_real]
    is_real = is_real & (blocks >= 0)
    blocks, offsets = blocks * is_real, positions % block_size
    for cache, given in zip(caches, (key, value), strict=True):
        out = movable(given)
        rows = movable(cache.tensor.detach())[cache.index(blocks, offsets)].reshape(out.shape)
        out.copy_(torch.where(is_real.view(-1, *[1] * (out.dim() - 1)), rows, out))
