"""The cache of multi-head latent attention: each token's normalised latent and rotated key."""

import torch
from torch import Tensor

from torch_npu._missing import refuse_given
from torch_npu._ops.caches import PagedCache, write_slots
from torch_npu._ops.checks import check_floats, check_indices, check_rank, check_shape
from torch_npu._ops.library import operator
from torch_npu._ops.norms import npu_rms_norm
from torch_npu._ops.programs import widened
from torch_npu._ops.rotary import npu_interleave_rope

_NAME = "npu_kv_rmsnorm_rope_cache"
_MODES = ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")


def _stored(x: Tensor, cache: Tensor, scale: Tensor | None, offset: Tensor | None) -> Tensor:
    """`[batch, heads, length, size]` as rows `[tokens, heads, size]` of the cache's dtype."""
    if scale is not None and cache.dtype == torch.int8:
        x = (x * scale if offset is None else x * scale + offset).round().clamp(-128, 127)
    elif scale is not None or offset is not None or not cache.is_floating_point():
        raise RuntimeError(
            f"{_NAME}: an int8 cache needs a scale, and a float one takes no scale or offset; "
            f"this one is {cache.dtype}"
        )
    return x.to(cache.dtype).transpose(1, 2).flatten(0, 1)


def _paged(cache: Tensor, rows: Tensor, mode: str) -> PagedCache:
    check_rank(_NAME, "a cache", cache, 4)
    blocks, (_, heads, size) = cache.size(0), rows.shape
    if mode == "Norm":
        # A sequence is one block, and its heads lie as the runs of the NZ layout do.
        check_shape(_NAME, "a cache", cache, [blocks, heads, cache.size(2), size])
        return PagedCache(cache, is_nz=True)
    check_shape(_NAME, "a cache", cache, [blocks, cache.size(1), heads, size])
    if not mode.endswith("NZ"):
        return PagedCache(cache, is_nz=False)
    run = 32 if cache.element_size() == 1 else 16
    if heads * size % run:
        raise RuntimeError(f"{_NAME}: {mode} needs a multiple of {run} features, not {size}")
    return PagedCache(cache.view(blocks, heads * size // run, cache.size(1), run), is_nz=True)


def _slots(index: Tensor, batch: int, length: int, cache: PagedCache, mode: str) -> Tensor:
    check_indices(_NAME, "index", index)
    block_size, is_by_block = cache.block_size, mode.startswith("PA_BLK")
    entries = -(-length // block_size) if is_by_block else length
    check_shape(_NAME, "index, flattened,", index.flatten(), [batch * entries])
    index = index.reshape(batch, entries)
    if is_by_block:
        positions = torch.arange(length, device=index.device)
        index = index[:, positions // block_size]
        index = torch.where(index < 0, index, index + positions % block_size)
    elif mode == "Norm":
        # A position past its sequence's end must fail, and not land in the next sequence.
        starts = torch.arange(batch, device=index.device)[:, None] * block_size
        starts = torch.where(index < block_size, starts, cache.tensor.size(0) * block_size)
        index = torch.where(index < 0, index, index + starts)
    return index.flatten()


@operator(
    "(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index, Tensor(a!) k_cache, "
    "Tensor(b!) ckv_cache, *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, "
    "Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, "
    "str cache_mode='Norm', bool is_output_kv=False) -> (Tensor(a!), Tensor(b!), Tensor, Tensor)"
)
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    k_rope_scale: Tensor | None = None,
    c_kv_scale: Tensor | None = None,
    k_rope_offset: Tensor | None = None,
    c_kv_offset: Tensor | None = None,
    v: Tensor | None = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Normalises the first features of `kv`, rotates the rest, and caches both.

    Gives the caches, the key and the latent. A card sets the last two only with `is_output_kv`.
    """
    refuse_given(_NAME, v=v)
    if cache_mode not in _MODES:
        raise RuntimeError(f"{_NAME}: cache_mode is one of {_MODES}, not {cache_mode!r}")
    check_floats(_NAME, kv)
    check_rank(_NAME, "gamma", gamma, 1)
    check_rank(_NAME, "kv", kv, 4)
    check_shape(_NAME, "kv", kv, [*kv.shape[:3], gamma.size(0) + cos.size(-1)])
    latent, key = widened(kv).split([gamma.size(0), cos.size(-1)], -1)
    latent, key = npu_rms_norm(latent, gamma, epsilon)[0], npu_interleave_rope(key, cos, sin)
    rows = (
        _stored(key, k_cache, k_rope_scale, k_rope_offset),
        _stored(latent, ckv_cache, c_kv_scale, c_kv_offset),
    )
    caches = _paged(k_cache, rows[0], cache_mode), _paged(ckv_cache, rows[1], cache_mode)
    write_slots(_NAME, caches, rows, _slots(index, kv.size(0), kv.size(2), caches[0], cache_mode))
    return k_cache, ckv_cache, key.to(kv.dtype), latent.to(kv.dtype)
