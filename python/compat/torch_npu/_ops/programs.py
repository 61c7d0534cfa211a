"""The shapes and gradients of the adapter's fused ops, for autograd and torch.compile."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import torch_cairn  # noqa: F401  (it defines the ops)

ops = torch.ops.cairn


def is_transformed() -> bool:
    """torch.func cannot see into these ops, and forward mode would take them for constants."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_formula(*tensors: Tensor | None) -> bool:
    """Whether to use plain ops: under torch.func, or with no tensor on the device.

    Tensors on two devices go to the native op, which refuses them.
    """
    # Not `device.type`, which takes microseconds for npu.
    elsewhere = (own is None or own.is_cpu or own.is_meta or own.is_cuda for own in tensors)
    return is_transformed() or all(elsewhere)


def widened(x: Tensor) -> Tensor:
    """A formula computes 16-bit floats in float32, and rounds once."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def autocast(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """As the autocast of each tensor's device treats the factors of a product."""

    def cast(own: Tensor) -> Tensor:
        kind = own.device.type
        if kind == "meta" or not own.is_floating_point() or not torch.is_autocast_enabled(kind):
            return own
        return own.to(torch.get_autocast_dtype(kind))

    return [cast(own) for own in tensors]


def _like(x: Tensor, *others: object) -> Tensor:
    return x.new_empty(x.shape)


def _rms_norm_shapes(x: Tensor, residual: Tensor | None, gamma: Tensor, epsilon: float) -> Any:
    rows = [*x.shape[: x.dim() - gamma.dim()], *[1] * gamma.dim()]
    rstd = x.new_empty(rows, dtype=torch.promote_types(x.dtype, torch.float32))
    return _like(x), rstd, x.new_empty(0) if residual is None else _like(x)


def _swiglu_shape(x: Tensor, dim: int) -> Tensor:
    return _like(x.narrow(dim, 0, x.shape[dim] // 2))


def _grouped_shape(x: Tensor, weights: Sequence[Tensor], *others: object) -> Tensor:
    dtype = torch.int32 if x.dtype == torch.int8 else x.dtype
    return x.new_empty(x.shape[0], weights[0].shape[-1], dtype=dtype)


def _attention_shapes(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
    batch, heads, queries, _ = query.shape
    heads_inside = others[-1]
    middle = (queries, heads) if heads_inside else (heads, queries)
    out = query.new_empty(batch, *middle, value.shape[-1])
    return (
        out.transpose(1, 2) if heads_inside else out,
        query.new_empty(batch, heads, queries, dtype=torch.float32),
        query.new_empty(batch, heads, queries, 2, dtype=torch.float32),
        query.new_empty(2, dtype=torch.int64),
    )


_SHAPES: dict[str, Callable[..., Any]] = {
    "rms_norm": _rms_norm_shapes,
    "rms_norm_backward": lambda grad, x, gamma, rstd: (_like(x), _like(gamma)),
    "swiglu": _swiglu_shape,
    "swiglu_backward": lambda grad, x, dim: _like(x),
    "rotary": _like,
    "attention": _attention_shapes,
    "grouped_matmul": _grouped_shape,
    "grouped_matmul_by_depth": lambda a, b, ends: a.new_empty(ends.numel(), a.shape[0], b.shape[1]),
}


def _keep_norm(ctx: Any, inputs: Any, output: Any) -> None:
    x, residual, gamma, _ = inputs
    ctx.has_residual = residual is not None
    ctx.save_for_backward(output[2] if ctx.has_residual else x, gamma, output[1])
    ctx.mark_non_differentiable(output[1])


def _rms_norm_gradients(ctx: Any, grad: Tensor, _: Tensor, grad_sum: Tensor) -> Any:
    grad_x, grad_gamma = ops.rms_norm_backward(grad, *ctx.saved_tensors)
    if not ctx.has_residual:
        return grad_x, None, grad_gamma, None
    grad_x = grad_x + grad_sum
    return grad_x, grad_x, grad_gamma, None


def _keep_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*(value for value in inputs if isinstance(value, Tensor)))
    ctx.options = [value for value in inputs if not isinstance(value, Tensor)]


def _swiglu_gradients(ctx: Any, grad: Tensor) -> Any:
    return ops.swiglu_backward(grad, *ctx.saved_tensors, *ctx.options), None


def _rotary_gradients(ctx: Any, grad: Tensor) -> Any:
    """The map is linear in each table, so turning by a right angle gives the sine's gradient."""
    x, cosine, sine = ctx.saved_tensors
    interleaved, transposed = ctx.options
    grads: list[Tensor | None] = [None] * 5
    if ctx.needs_input_grad[0]:
        grads[0] = ops.rotary(grad, cosine, sine, interleaved, not transposed)
    if ctx.needs_input_grad[1]:
        grads[1] = (grad * x).sum_to_size(cosine.shape)
    if ctx.needs_input_grad[2]:
        turning, other = (grad, x) if transposed else (x, grad)
        zeros = x.new_zeros(x.shape[-1])
        turned = ops.rotary(turning, zeros, zeros + 1, interleaved, False)
        grads[2] = (other * turned).sum_to_size(sine.shape)
    return tuple(grads)


def _keep_groups(ctx: Any, inputs: Any, output: Any) -> None:
    x, weights, biases, ends = inputs
    ctx.bias_ranks = [bias.dim() for bias in biases]
    ctx.save_for_backward(x, ends, *weights)


def _grouped_gradients(ctx: Any, grad: Tensor) -> Any:
    x, ends, *weights = ctx.saved_tensors
    wants_x, wants_weights, wants_biases, _ = ctx.needs_input_grad
    grad_x = ops.grouped_matmul(grad, [own.mT for own in weights], [], ends) if wants_x else None
    grad_weights, grad_biases = [None] * len(weights), [None] * len(ctx.bias_ranks)
    if any(wants_weights):
        stacked = ops.grouped_matmul_by_depth(x.mT, grad, ends)
        grad_weights = [stacked] if weights[0].dim() == 3 else list(stacked.unbind())
    if any(wants_biases):
        stacked = ops.grouped_matmul_by_depth(x.new_ones(1, x.shape[0]), grad, ends)[:, 0]
        grad_biases = [stacked] if ctx.bias_ranks[0] == 2 else list(stacked.unbind())
    return grad_x, grad_weights, grad_biases, None


def _by_depth_gradients(ctx: Any, grad: Tensor) -> Any:
    a, b, ends = ctx.saved_tensors
    grad_a = ops.grouped_matmul(b, [grad.mT], [], ends).mT
    return grad_a, ops.grouped_matmul(a.mT, [grad], [], ends), None


def _keep_attention(ctx: Any, inputs: Any, output: Any) -> None:
    out, logsumexp, statistics, random_key = output
    ctx.save_for_backward(*inputs[:4], out, logsumexp, random_key)
    ctx.options = inputs[4:7]
    ctx.mark_non_differentiable(logsumexp, statistics)
    ctx.set_materialize_grads(False)


def _attention_gradients(ctx: Any, grad: Tensor | None, *_: None) -> Any:
    if grad is None:
        return (None,) * 8
    query, key, value, bias, out, logsumexp, random_key = ctx.saved_tensors
    dropout, causal, scale = ctx.options
    forward = (query, key, value, bias, [True, True, True, False], out, logsumexp)
    lengths = (None, None, query.shape[2], key.shape[2])
    grads = torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward(
        grad, *forward, *lengths, dropout, causal, random_key, None, scale=scale
    )
    return *grads[:3], *[None] * 5


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("Cairn's fused norms and npu_swiglu have no second derivative")


_GRADIENTS: dict[str, tuple[Any, Any]] = {
    "rms_norm": (_keep_norm, _rms_norm_gradients),
    "rms_norm_backward": (None, _refuse_second_derivative),
    "swiglu": (_keep_inputs, _swiglu_gradients),
    "swiglu_backward": (None, _refuse_second_derivative),
    "rotary": (_keep_inputs, _rotary_gradients),
    "attention": (_keep_attention, _attention_gradients),
    "grouped_matmul": (_keep_groups, _grouped_gradients),
    "grouped_matmul_by_depth": (_keep_inputs, _by_depth_gradients),
}

for _name, (_keep, _gradients) in _GRADIENTS.items():
    torch.library.register_fake(f"cairn::{_name}", _SHAPES[_name])
    torch.library.register_autograd(f"cairn::{_name}", _gradients, setup_context=_keep)
