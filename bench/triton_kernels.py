"""Ordinary Triton kernels, as they are written for a GPU, and the functions that launch them."""

# Triton reads a kernel's annotations, so only its compile-time parameters have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import math

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def add_kernel(left, right, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, tl.load(left + at, inside) + tl.load(right + at, inside), inside)


def add(left: Tensor, right: Tensor) -> Tensor:
    out, count = torch.empty_like(left), left.numel()
    add_kernel[(triton.cdiv(count, 1024),)](left, right, out, count, BLOCK=1024)
    return out


@triton.jit
def softmax_kernel(x, out, x_stride, out_stride, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * x_stride + columns, inside, other=-float("inf"))
    weights = tl.exp(values - tl.max(values, 0))
    tl.store(out + row * out_stride + columns, weights / tl.sum(weights, 0), inside)


def softmax(x: Tensor) -> Tensor:
    out, (rows, width) = torch.empty_like(x), x.shape
    block = triton.next_power_of_2(width)
    softmax_kernel[(rows,)](x, out, x.stride(0), out.stride(0), width, BLOCK=block)
    return out


@triton.jit
def layer_norm_kernel(x, out, weight, bias, means, scales, stride, width, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    x += row * stride
    out += row * stride

    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        sums += tl.load(x + columns, columns < width, other=0.0).to(tl.float32)
    mean = tl.sum(sums, 0) / width

    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + columns, columns < width, other=0.0).to(tl.float32)
        centred = tl.where(columns < width, values - mean, 0.0)
        squares += centred * centred
    scale = 1 / tl.sqrt(tl.sum(squares, 0) / width + eps)
    tl.store(means + row, mean)
    tl.store(scales + row, scale)

    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        values = tl.load(x + columns, inside, other=0.0).to(tl.float32)
        gain, shift = tl.load(weight + columns, inside), tl.load(bias + columns, inside)
        tl.store(out + columns, (values - mean) * scale * gain + shift, inside)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out, (rows, width) = torch.empty_like(x), x.shape
    means, scales = x.new_empty(rows), x.new_empty(rows)
    block = min(triton.next_power_of_2(width), 4096)
    layer_norm_kernel[(rows,)](
        x, out, weight, bias, means, scales, x.stride(0), width, 1e-5, BLOCK=block
    )
    return out


@triton.autotune(
    [
        triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "GROUP": 8})
        for m, n, k in [(64, 64, 32), (128, 128, 32), (128, 128, 64), (128, 256, 64)]
    ],
    key=["M", "N", "K"],
)
@triton.jit
def matmul_kernel(
    a, b, out, M, N, K, a_row, a_column, b_row, b_column, out_row, out_column,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    # Programs go down GROUP tiles before they go across, so that neighbours share b's columns.
    program = tl.program_id(0)
    in_group = GROUP * tl.cdiv(N, BLOCK_N)
    top = program // in_group * GROUP
    height = min(tl.cdiv(M, BLOCK_M) - top, GROUP)
    rows = (top + program % in_group % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = program % in_group // height * BLOCK_N + tl.arange(0, BLOCK_N)

    steps = tl.arange(0, BLOCK_K)
    a_block = a + (rows % M)[:, None] * a_row + steps[None, :] * a_column
    b_block = b + steps[:, None] * b_row + (columns % N)[None, :] * b_column
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(tl.cdiv(K, BLOCK_K)):
        remaining = K - k * BLOCK_K
        left = tl.load(a_block, steps[None, :] < remaining, other=0.0)
        right = tl.load(b_block, steps[:, None] < remaining, other=0.0)
        total = tl.dot(left, right, total)
        a_block += BLOCK_K * a_column
        b_block += BLOCK_K * b_row

    inside = (rows[:, None] < M) & (columns[None, :] < N)
    out_block = out + rows[:, None] * out_row + columns[None, :] * out_column
    tl.store(out_block, total.to(out.dtype.element_ty), inside)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)

    def grid(sizes: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(m, sizes["BLOCK_M"]) * triton.cdiv(n, sizes["BLOCK_N"]),)

    matmul_kernel[grid](a, b, out, m, n, k, *a.stride(), *b.stride(), *out.stride())
    return out


@triton.jit
def _attend(
    total, weight_sum, peak, query, keys, values, rows, first, end, length, scale,
    WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, ON_DIAGONAL: tl.constexpr,
):  # fmt: skip
    """Folds the keys from `first` to `end` into a running softmax."""
    features = tl.arange(0, WIDTH)
    for start in range(first, end, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        at = columns[:, None] * WIDTH + features[None, :]
        inside = columns[:, None] < length
        scores = tl.dot(query, tl.load(keys + at, inside, other=0.0).T) * scale
        if ON_DIAGONAL:
            scores = tl.where(rows[:, None] >= columns[None, :], scores, -1e6)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        weight_sum = weight_sum * decay + tl.sum(weights, 1)
        value = tl.load(values + at, inside, other=0.0)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None])
        peak = new_peak
    return total, weight_sum, peak


@triton.autotune(
    [triton.Config({"BLOCK_M": m, "BLOCK_N": n}) for m, n in [(64, 64), (128, 64), (128, 128)]],
    key=["length", "WIDTH"],
)
@triton.jit
def attention_kernel(
    queries, keys, values, out, length, scale,
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    top = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1).to(tl.int64) * length * WIDTH
    keys += head
    values += head
    rows = top + tl.arange(0, BLOCK_M)
    at = head + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    query = tl.load(queries + at, rows[:, None] < length, other=0.0)

    total = tl.zeros((BLOCK_M, WIDTH), tl.float32)
    weight_sum = tl.zeros((BLOCK_M,), tl.float32)
    peak = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    total, weight_sum, peak = _attend(
        total, weight_sum, peak, query, keys, values, rows, 0, top, length, scale,
        WIDTH, BLOCK_N, False,
    )  # fmt: skip
    total, weight_sum, peak = _attend(
        total, weight_sum, peak, query, keys, values, rows, top, top + BLOCK_M, length, scale,
        WIDTH, BLOCK_N, True,
    )  # fmt: skip
    tl.store(out + at, total / weight_sum[:, None], rows[:, None] < length)


def causal_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Of contiguous tensors."""
    out, (batch, heads, length, width) = torch.empty_like(queries), queries.shape
    scale = math.log2(math.e) / math.sqrt(width)

    def grid(sizes: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(length, sizes["BLOCK_M"]), batch * heads

    attention_kernel[grid](queries, keys, values, out, length, scale, WIDTH=width)
    return out
