"""Functions and modules whose forward and backward passes are graph replays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from torch_cairn.npu import streams
from torch_cairn.npu._device import synchronize
from torch_cairn.npu.graphs import NPUGraph, Pool, capture_stream, graph, graph_pool_handle


def _check_module(module: nn.Module) -> None:
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
        raise AssertionError(
            "Modules must not have hooks registered at the time they are passed to "
            "make_graphed_callables; register them afterwards"
        )
    if any(buffer.requires_grad for buffer in module.buffers()):
        raise AssertionError("A graphed module's buffers must have requires_grad=False")


def _private_copy(sample: object) -> Tensor:
    if not isinstance(sample, Tensor):
        raise AssertionError(f"sample_args may only hold tensors, not {type(sample).__name__}")
    return sample.detach().clone().requires_grad_(sample.requires_grad)


class _Passes:
    """One callable's two graphs, and the tensors that they read and write."""

    def __init__(self, function: Callable[..., Any], samples: Sequence[Any], unused: bool) -> None:
        if isinstance(function, nn.Module):
            _check_module(function)
        self.function = function
        self.allow_unused = unused
        self.arguments = tree_map(_private_copy, tuple(samples))
        self.inputs: list[Tensor] = tree_leaves(self.arguments)
        self.parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
        self.forward_graph, self.backward_graph = NPUGraph(), NPUGraph()
        self.forward_count = 0

    def _run_forward(self) -> None:
        versions = [own._version for own in self.inputs]
        self.leaves, self.structure = tree_flatten(self.function(*self.arguments))
        if versions != [own._version for own in self.inputs]:
            raise RuntimeError("A graphed callable cannot change its arguments in place")
        self.outputs = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.output_grads = [
            torch.empty_like(out) if out.requires_grad else None for out in self.outputs
        ]

    def _run_backward(self) -> None:
        sources = [*self.inputs, *self.parameters]
        outputs = [out for out in self.outputs if out.requires_grad]
        wanted = [source for source in sources if source.requires_grad and outputs]
        pulls = [grad for grad in self.output_grads if grad is not None]
        grads = (
            torch.autograd.grad(outputs, wanted, pulls, allow_unused=self.allow_unused)
            if wanted
            else ()
        )
        found = dict(zip(map(id, wanted), grads, strict=True))
        self.grads = [found.get(id(source)) for source in sources]
        # Dropping autograd's graph lets each parameter's gradient follow the caller's stream.
        self.outputs = [out.detach() for out in self.outputs]
        self.leaves = [... if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]

    def warm_up(self) -> None:
        self._run_forward()
        for grad in self.output_grads:
            if grad is not None:
                grad.zero_()
        self._run_backward()

    def capture_forward(self, pool: Pool) -> None:
        with graph(self.forward_graph, pool):
            self._run_forward()

    def capture_backward(self, pool: Pool) -> None:
        with graph(self.backward_graph, pool):
            self._run_backward()

    def __call__(self, *arguments: Any) -> Any:
        given = tree_leaves(arguments)
        shapes = [getattr(tensor, "shape", None) for tensor in given]
        if shapes != [own.shape for own in self.inputs]:
            raise RuntimeError(
                f"This function was graphed for shapes {[own.shape for own in self.inputs]}, "
                f"but got {shapes}"
            )
        for tensor, own in zip(given, self.inputs, strict=True):
            needs_grad = tensor.requires_grad and torch.is_grad_enabled()
            if tensor.dtype != own.dtype or (needs_grad and not own.requires_grad):
                raise RuntimeError("Each argument needs its sample's dtype and requires_grad")
        outputs = iter(_Replay.apply(self, *given, *self.parameters))
        leaves = [next(outputs) if leaf is ... else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.structure)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *sources: Tensor) -> tuple[Tensor, ...]:
        for own, given in zip(passes.inputs, sources, strict=False):
            own.data.copy_(given)
        passes.forward_graph.replay()
        passes.forward_count += 1
        ctx.passes, ctx.count = passes, passes.forward_count
        # The backward graph may read the outputs, so the caller gets copies to do as it likes with.
        outputs = tuple(out.clone() for out in passes.outputs)
        pairs = zip(outputs, passes.output_grads, strict=True)
        ctx.mark_non_differentiable(*(out for out, grad in pairs if grad is None))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        passes: _Passes = ctx.passes
        if ctx.count != passes.forward_count:
            raise RuntimeError(
                "A graphed callable was called again before this backward pass, "
                "which overwrote what the pass needs"
            )
        for own, given in zip(passes.output_grads, grads, strict=True):
            if own is not None:
                own.copy_(given)
        passes.backward_graph.replay()
        # Autograd may keep a gradient as `.grad`, which the next replay must not overwrite.
        return None, *(None if grad is None else grad.clone() for grad in passes.grads)


def _install(passes: _Passes) -> Callable[..., Any]:
    module = passes.function
    if not isinstance(module, nn.Module):
        return passes
    eager, training = module.forward, module.training

    def forward(*arguments: Any, **options: Any) -> Any:
        return (passes if module.training == training else eager)(*arguments, **options)

    module.forward = forward
    return module


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Pool | None = None,
) -> Any:
    """Graph a function or module, or a tuple of them, for arguments like the samples.

    A module runs eagerly whenever its `training` flag differs from what it was here.
    """
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables needs autocast with cache_enabled=False")
    several = isinstance(callables, tuple)
    pairs = zip(callables, sample_args, strict=True) if several else [(callables, sample_args)]
    every = [_Passes(function, samples, allow_unused_input) for function, samples in pairs]
    pool = graph_pool_handle() if pool is None else pool
    synchronize()
    with streams.stream(capture_stream()):
        for passes in every:
            for _ in range(num_warmup_iters):
                passes.warm_up()
    for passes in every:
        passes.capture_forward(pool)
    for passes in reversed(every):
        passes.capture_backward(pool)
    graphed = tuple(_install(passes) for passes in every)
    return graphed if several else graphed[0]
