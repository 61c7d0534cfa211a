"""BERT models in int8: Cairn against ONNX Runtime's dynamic quantisation."""

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch

import exported
from cases import Work
from lines import line, ratios, verdict
from prose import passages
from rows import FirstResult, quiet_transformers
from turns import Contender, new_process

MODELS = {
    "BERT-base": "google-bert/bert-base-uncased",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
}
CAIRN, EXACT = "Cairn", "float32"
# Fused attention is faster on some sizes, and slower on others.
PEERS = {"ONNX Runtime": False, "ONNX Runtime, fused attention": True}
TARGET = 1.1
MOST_ERROR = 0.1  # of Cairn's hidden states, relative to their RMS


@dataclass(frozen=True)
class Row:
    model: str
    batch: int
    length: int

    @property
    def label(self) -> str:
        return f"int8 {self.model}, {self.batch} by {self.length}"


ROWS = [
    Row("BERT-base", 1, 128),
    Row("BERT-base", 8, 128),
    Row("MiniLM", 1, 16),
    Row("MiniLM", 16, 128),
]


def _load(model: str, **options: Any) -> Any:
    load = quiet_transformers().AutoModel.from_pretrained
    return load(MODELS[model], add_pooling_layer=False, **options)


@functools.cache
def _in_cairn(model: str) -> Any:
    import torch_cairn

    config = torch_cairn.QuantizationConfig("int8")
    return torch_cairn.optimize(_load(model, quantization_config=config, device_map="npu"))


def _onnx_file(model: str, fuses_attention: bool, folder: Path) -> Path:
    path = folder / f"{model}-int8{'-fused' if fuses_attention else ''}.onnx"
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        quiet_transformers().AttentionInterface.register("fusable", exported.fusable_attention)
        bert = _load(model, attn_implementation="fusable")
        exported.write_int8_bert(FirstResult(bert).eval(), bert.config, path, fuses_attention)
    return path


def _setup(row: Row, way: str, folder: Path) -> Work:
    torch.set_grad_enabled(False)
    tokenizer = quiet_transformers().AutoTokenizer.from_pretrained(MODELS[row.model])
    words = torch.tensor(passages(tokenizer)[0][: row.batch * row.length])
    x = words.view(row.batch, row.length)
    x[:, 0], x[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    if way in PEERS:
        return exported.saved_inference(_onnx_file(row.model, PEERS[way], folder), x)
    if way == EXACT:
        return functools.partial(FirstResult(_load(row.model)), x)
    model, x = _in_cairn(row.model), x.to("npu")
    model(x)  # so that the next call, whose result is compared, is a replay
    return lambda: model(x)[0]


def measure(rows: list[Row], folder: Path, rounds: int) -> Iterator[str]:
    with ExitStack() as stack:
        processes = {
            way: stack.enter_context(new_process("npu" if way == CAIRN else "cpu"))
            for way in (*PEERS, CAIRN)
        }

        def prepare(row: Row, way: str, process: str) -> torch.Tensor:
            setup = functools.partial(_setup, row, way, folder)
            return torch.tensor(processes[process].submit(Contender.prepare, setup).result())

        for row in rows:
            exact = prepare(row, EXACT, next(iter(PEERS)))
            errors = {
                way: (prepare(row, way, way) - exact).norm() / exact.norm() for way in processes
            }
            if not errors[CAIRN] <= MOST_ERROR:
                sys.exit(f"{row.label}: Cairn's result is {errors[CAIRN]:.0%} off float32's")
            times: dict[str, list[float]] = {way: [] for way in processes}
            for way in (*processes,) * rounds:
                times[way].append(processes[way].submit(Contender.take_turn).result())
            _, peer = min((median(times[way]), way) for way in PEERS)
            own, its = (f"{median(times[w]) * 1e3:.1f} ({errors[w]:.1%})" for w in (CAIRN, peer))
            each = ratios(times[CAIRN], times[peer])
            met = verdict(f"{TARGET}x", median(each) >= TARGET)
            yield line(row.label, "ms (error)", own, peer, its, each, met)
