"""Runs a saved model in ONNX Runtime or OpenVINO. Like their users, this needs no PyTorch."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# Both report their use over the network unless these are set, OpenVINO as soon as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

ONNX, FUSED_ONNX, OPENVINO = "ONNX Runtime", "ONNX Runtime, fused", "OpenVINO"
FILES = {ONNX: "model.onnx", FUSED_ONNX: "fused.onnx", OPENVINO: "model.xml"}


def library_of(peer: str) -> Any:
    if peer == OPENVINO:
        import openvino

        return openvino
    import onnxruntime

    return onnxruntime


def onnx_session(path: str | Path, threads: int) -> Any:
    onnxruntime = library_of(ONNX)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin after a run, which would slow whoever has the next turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def inference(peer: str, folder: Path, inputs: Sequence[Any], threads: int) -> Callable[[], Any]:
    """`inputs` are NumPy arrays."""
    path = folder / FILES[peer]
    if peer != OPENVINO:
        session = onnx_session(path, threads)
        feed = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
        return lambda: session.run(None, feed)[0]
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # it would choose bfloat16 where the CPU has that
        "ENABLE_HYPER_THREADING": threads == len(os.sched_getaffinity(0)),
    }
    request = library_of(peer).Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer(list(inputs), share_inputs=True, share_outputs=True)[0]
