"""The npu backend for Inductor. Importing this module registers it."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.utils import registered_hop_fake_fns
from torch._inductor.codegen import common
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.virtualized import V
from torch._prims import rng_prims
from torch.utils._indented_buffer import ValueWithLineMap

from torch_cairn import _C, npu
from torch_cairn._compile import choice, floats, pipeline, rewrite, source
from torch_cairn._compile.nodes import is_backward, results_of
from torch_cairn._compile.triton_codegen.functions import TritonWriter
from torch_cairn._compile.triton_codegen.scheduling import Scheduling

# Inductor's caches hold the output code, which these files write and read.
_CODE_HASH = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
).hexdigest()


@fx.has_side_effect
def _hand_to_wrapper() -> None:
    """Inductor calls this as it lowers the graph, and picks the wrapper by the devices in use."""
    V.graph.add_device_info(torch.device("npu", npu.current_device()))
    vars(V.graph)["cairn_module"] = V.graph.current_node.meta["module"]


_hand_to_wrapper._inductor_lowering_function = True  # type: ignore[attr-defined]


class _TakeOver(CustomGraphModulePass):
    """Sets the post-grad graph aside for the wrapper, and leaves Inductor nothing to lower."""

    def __call__(self, module: fx.GraphModule) -> None:
        graph = module.graph
        if not is_backward(graph):
            floats.restart_if_any_is_fixed()
        rewrite.prepare(module)
        if "user_visible_output_idxs" not in graph.output_node().meta:
            return  # the body of a higher-order op, which its parent's later passes still read
        stub = fx.Graph()
        for node in graph.find_nodes(op="placeholder"):
            stub.node_copy(node)
        stub.call_function(_hand_to_wrapper).meta.update(module=module, val=())
        stub.output([None] * len(results_of(graph)))
        module.meta[source.SET_ASIDE] = graph
        module.graph = stub

    def uuid(self) -> tuple[object, ...]:
        return _C.version, _CODE_HASH, _C.get_deterministic_level(), _C.accuracy_tolerances()


class _Wrapper(PythonWrapperCodegen):
    @staticmethod
    def create(*arguments: Any, **options: Any) -> "_Wrapper":
        return _Wrapper()

    def generate(self, is_inference: bool) -> tuple[ValueWithLineMap, ValueWithLineMap]:
        module = getattr(V.graph, "cairn_module", None)
        if module is None:
            raise RuntimeError("torch.compile on npu needs Inductor's post-grad passes")
        writer = TritonWriter if choice.is_triton_chosen() else source.Writer
        text = writer(V.graph.allocate_non_dup_const_name).write_module(module)
        return ValueWithLineMap(text, []), ValueWithLineMap("", [])


def _allow_checkpointed_draws() -> None:
    """PyTorch's fake kernel for this op refuses every device that it has not heard of."""
    operator = rng_prims.run_and_save_rng_state
    original = registered_hop_fake_fns[operator]

    def fake(op: Any, *args: Any, **kwargs: Any) -> Any:
        if rng_prims.get_device(args, kwargs) != "npu":
            return original(op, *args, **kwargs)
        return torch.get_rng_state(), op(*args, **kwargs)

    registered_hop_fake_fns[operator] = fake


_allow_checkpointed_draws()
pipeline.install()
common.register_device_op_overrides("npu", CpuDeviceOpOverrides())
common.register_backend_for_device("npu", Scheduling, _Wrapper, device_custom_pass=_TakeOver())
