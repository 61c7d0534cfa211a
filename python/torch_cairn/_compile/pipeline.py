"""Sets Inductor up for each graph that has npu tensors, and leaves any other graph alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._functorch._aot_autograd import runtime_wrappers
from torch._inductor import compile_fx, config
from torch._inductor.custom_graph_pass import (
    CustomGraphPass,
    CustomInferenceAwareGraphPass,
    get_custom_graph_passes,
)
from torch._inductor.decomposition import select_decomp_table
from torch.utils._pytree import tree_leaves

from torch_cairn._compile import (
    barriers,
    choice,
    decompositions,
    flex_attention,
    uncompiled,
    user_kernels,
)
from torch_cairn._compile.capture import outside_capture
from torch_cairn._compile.nodes import is_on_npu


class _ShieldTraced(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        barriers.shield_traced(graph)

    def uuid(self) -> str:
        return "cairn"  # the backend's own key covers this code


class _ShieldSaved(CustomInferenceAwareGraphPass):
    def __call__(self, graph: fx.Graph, is_inference: bool) -> None:  # type: ignore[override]
        if not is_inference:
            barriers.shield_saved(graph)

    def uuid(self) -> str:
        return "cairn"


def _settings() -> dict[str, Any]:
    joint = get_custom_graph_passes(config.joint_custom_pre_pass)
    post_grad = get_custom_graph_passes(config.post_grad_custom_pre_pass)
    return {
        choice.OUTCOME: choice.choose(),
        # The user's own passes come first, so that they see no new op between what they match.
        "joint_custom_pre_pass": [*joint, _ShieldTraced()],
        "post_grad_custom_pre_pass": [*post_grad, _ShieldSaved()],
        # Folding runs ops on the device, and takes `x + 0` for `x`. Cairn's compiler does its own.
        "joint_graph_constant_folding": False,
    }


def _uses_npu(module: fx.GraphModule, examples: Sequence[Any]) -> bool:
    values = [node.meta.get("example_value") for node in uncompiled.nodes_in(module)]
    return any(map(is_on_npu, tree_leaves((examples, values))))


def _compile_part(
    stock: Callable[..., Any],
    settings: dict[str, Any],
    module: fx.GraphModule,
    *args: Any,
    **options: Any,
) -> Any:
    """A forward or backward graph. The second is compiled later, when it first runs."""
    if user_kernels.are_in(module):
        settings = settings | {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    with config.patch(settings):
        return stock(module, *args, **options)


def _compile_graph(
    stock: Callable[..., Any],
    module: fx.GraphModule,
    examples: Sequence[Any],
    inner_compile: Callable[..., Any],
    *args: Any,
    **options: Any,
) -> Any:
    if not _uses_npu(module, examples):
        return stock(module, examples, inner_compile, *args, **options)
    if options.get("get_decomp_fn", select_decomp_table) is select_decomp_table:
        options["get_decomp_fn"] = decompositions.table
    settings = _settings()
    inner_compile = functools.partial(_compile_part, inner_compile, settings)

    def compile_with_settings() -> Any:
        with config.patch(settings), outside_capture():
            return stock(module, examples, inner_compile, *args, **options)

    if not isinstance(module, fx.GraphModule):  # compiled autograd's, wrapped to take a list
        return compile_with_settings()
    decompositions.fill_diagonals_through_views(module)
    flex_attention.expand(module)
    try:
        uncompiled.check(module, examples)
        compiled = compile_with_settings()
    except uncompiled.CannotCompile as reason:
        return uncompiled.op_by_op(module, reason)
    return uncompiled.unless_inputs_overlap(compiled, module, examples)


def install() -> None:
    compile_fx._compile_fx_main = functools.partial(_compile_graph, compile_fx._compile_fx_main)
    # This also clones the graph's constants, and a capture would leave the clones unwritten.
    backward: Any = runtime_wrappers._AutogradBackwardCompiler
    backward.get_or_compile = outside_capture()(backward.get_or_compile)
