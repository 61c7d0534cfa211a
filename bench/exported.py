"""Models exported for ONNX Runtime and OpenVINO."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import runtimes
from cases import Work
from runtimes import FILES, OPENVINO, library_of, onnx_session


def _open(path: str | Path) -> Any:
    return onnx_session(path, torch.get_num_threads())


def _export(model: nn.Module, inputs: dict[str, Tensor], path: str, **options: Any) -> None:
    logging.disable(logging.WARNING)
    examples = tuple(inputs.values())
    torch.onnx.export(model, examples, path, input_names=list(inputs), verbose=False, **options)


def _session(model: nn.Module, inputs: dict[str, Tensor], **export_options: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        _export(model, inputs, f"{folder}/model.onnx", **export_options)
        return _open(f"{folder}/model.onnx")


def inference(model: nn.Module, x: Tensor) -> Work:
    session, feed = _session(model, {"x": x}), {"x": x.numpy()}
    return lambda: session.run(None, feed)[0]


def openvino_inference(model: nn.Module, x: Tensor) -> Work:
    with tempfile.TemporaryDirectory() as folder:
        write_openvino(model, [x], Path(folder, FILES[OPENVINO]))
        return runtimes.inference(OPENVINO, Path(folder), [x.numpy()], torch.get_num_threads())


class _Step(nn.Module):
    """An exported model has no state, so the keys and values go in and come out."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        logits = self.model(token, cache=cache).logits
        layers: list[Any] = cache.layers
        return logits, torch.stack([torch.stack([own.keys, own.values]) for own in layers])


def decoding(model: Any, tokens: Sequence[Tensor]) -> Work:
    heads = model.config.num_attention_heads
    past = torch.zeros(
        model.config.num_hidden_layers, 2, 1, heads, 3, model.config.hidden_size // heads
    )
    lengths = (None, {4: torch.export.Dim.DYNAMIC})
    inputs = {"token": tokens[0].clone(), "past": past}
    session = _session(_Step(model).eval(), inputs, dynamic_shapes=lengths)

    def work() -> Any:
        seen = past[..., :0, :].numpy()
        for token in tokens:
            logits, seen = session.run(None, {"token": token.numpy(), "past": seen})
            logits.argmax(-1).item()
        return logits

    return work


def fusable_attention(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any
) -> tuple[Tensor, None]:
    """Attention without a mask, in a form that ONNX Runtime's optimiser recognises."""
    scores = query @ key.transpose(2, 3) / query.shape[-1] ** 0.5
    return (scores.softmax(-1) @ value).transpose(1, 2).contiguous(), None


def write_int8_bert(model: nn.Module, config: Any, path: Path, fuses_attention: bool) -> None:
    """The transformer optimiser's fusions, and then dynamic quantisation."""
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    fusions = FusionOptions("bert")
    fusions.enable_attention = fuses_attention
    any_size = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    with tempfile.TemporaryDirectory() as folder:
        plain, tokens = f"{folder}/model.onnx", torch.ones(2, 16, dtype=torch.int64)
        _export(model, {"x": tokens}, plain, dynamic_shapes=(any_size,))
        sizes = config.num_attention_heads, config.hidden_size
        fused = optimize_model(plain, "bert", *sizes, fusions)
    if fuses_attention and len(fused.get_nodes_by_op_type("Attention")) < config.num_hidden_layers:
        raise RuntimeError(f"ONNX Runtime did not fuse the attention of {config.name_or_path}")
    # Shape inference does not know the fused ops, so their results' type must be given.
    options = {"DefaultTensorType": TensorProto.FLOAT}
    unfinished = path.with_suffix(".part")
    quantize_dynamic(fused.model, unfinished, per_channel=True, extra_options=options)
    unfinished.rename(path)


def saved_inference(path: Path, x: Tensor) -> Work:
    session, feed = _open(path), {"x": x.numpy()}
    return lambda: session.run(None, feed)[0]


def write_onnx(model: nn.Module, inputs: Sequence[Tensor], path: Path) -> None:
    _export(model, {f"x{i}": x for i, x in enumerate(inputs)}, str(path))


def write_fused_onnx(plain: Path, path: Path) -> None:
    """With ONNX Runtime's own ops for attention, GELU, and a layer norm after a residual."""
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    model, _ = optimize_for_ort(onnx_ir.load(plain))
    onnx_ir.save(model, path, external_data=f"{path.name}.data")


def write_openvino(model: nn.Module, inputs: Sequence[Tensor], path: Path) -> None:
    openvino = library_of(OPENVINO)
    shapes = [list(x.shape) for x in inputs]
    converted = openvino.convert_model(model, example_input=tuple(inputs), input=shapes)
    openvino.save_model(converted, path, compress_to_fp16=False)
