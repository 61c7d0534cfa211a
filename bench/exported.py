"""Models as ONNX Runtime runs them."""

import logging
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cases import Work


def _session(model: nn.Module, inputs: dict[str, Tensor], **export_options: Any) -> Any:
    import onnxruntime

    logging.disable(logging.WARNING)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin after a run, which would slow whoever has the next turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        path, examples = f"{folder}/model.onnx", tuple(inputs.values())
        torch.onnx.export(
            model, examples, path, input_names=list(inputs), verbose=False, **export_options
        )
        return onnxruntime.InferenceSession(path, options)


def inference(model: nn.Module, x: Tensor) -> Work:
    session, feed = _session(model, {"x": x}), {"x": x.numpy()}
    return lambda: session.run(None, feed)[0]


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
