"""The work that every peer is given. A setup takes the way in which it is to be run."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import cases
import exported
from cases import SMOL, Work
from runtimes import OPENVINO

EAGER, INDUCTOR, FROZEN, ONNX = "cpu eager", "Inductor", "Inductor, frozen", "ONNX Runtime"
MKL, ONEDNN = "MKL", "oneDNN"
NPU, REPLAY, COMPILE = "npu eager", "npu replay", "npu compile"
OPTIMIZE = "npu optimize"
MODES = tuple(f"npu mode {mode}" for mode in range(3))

INFERENCE = (EAGER, INDUCTOR, FROZEN, ONNX, NPU, REPLAY, COMPILE)
STATELESS = (*INFERENCE, OPENVINO, OPTIMIZE)
TRAINING = (EAGER, INDUCTOR, NPU, REPLAY, COMPILE)
IN_BFLOAT16 = tuple(way for way in INFERENCE if way != ONNX)  # which has no such product


@dataclass(frozen=True)
class Row:
    name: str
    setup: Callable[[str], Work]
    ways: tuple[str, ...]
    target: float | None  # Cairn's best way over the best peer, or over eager
    is_against_eager: bool = False
    tolerance: float = 1e-4
    gigabytes: float = 0  # that a run must read
    gigaflops: float = 0  # that it must work out


def device_of(way: str) -> str:
    return "npu" if way.startswith("npu") else "cpu"


def _run_as(way: str, function: Callable[..., Any], *arguments: Any) -> Work:
    if way == FROZEN:
        torch._inductor.config.freezing = True
    run = torch.compile(function) if way in (INDUCTOR, FROZEN, COMPILE) else function
    return cases.capture(partial(run, *arguments)) if way == REPLAY else partial(run, *arguments)


def _infer(make: Callable[[], tuple[nn.Module, Tensor]], way: str) -> Work:
    torch.set_grad_enabled(False)
    model, x = make()
    model, x = model.eval().to(device_of(way)), x.to(device_of(way))
    if way in (ONNX, OPENVINO):
        return (exported.inference if way == ONNX else exported.openvino_inference)(model, x)
    if way == OPTIMIZE:
        import torch_cairn

        torch_cairn.optimize(model)(x)  # so that the next call, whose result is compared, replays
    return _run_as(way, model, x)


class FirstResult(nn.Module):
    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: Tensor) -> Any:
        return self.model(x, **self.options)[0]


def quiet_transformers() -> Any:
    # transformers imports torchao if it is there, which PyTorch then warns about.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    import transformers

    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    return transformers


def _mlp() -> tuple[nn.Module, Tensor]:
    return cases.mlp("cpu"), torch.randn(1, 64)


def _minilm(batch: int, length: int) -> tuple[nn.Module, Tensor]:
    model = quiet_transformers().AutoModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False
    )
    return FirstResult(model), torch.randint(1000, 30000, (batch, length))


GPT2 = "openai-community/gpt2"
TOKENS = 16
PROMPT_TARGET = None if torch.cpu._is_avx512_bf16_supported() else 5


def _language_model(name: str, dtype: torch.dtype) -> Any:
    return quiet_transformers().AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def _prompt() -> tuple[nn.Module, Tensor]:
    model = FirstResult(_language_model(SMOL, torch.bfloat16), use_cache=False, logits_to_keep=1)
    return model, torch.randint(1000, 30000, (1, 512))


def _decode(name: str, dtype: torch.dtype, way: str) -> Work:
    """Every contender is fed the same tokens, since rounding may change a greedy choice."""
    torch.set_grad_enabled(False)
    model = _language_model(name, dtype).to(device_of(way))
    tokens = torch.arange(1000, 1000 + TOKENS, device=model.device).view(-1, 1, 1).unbind()
    if way == ONNX:
        return exported.decoding(model, tokens)
    cache = quiet_transformers().StaticCache(model.config, max_cache_len=TOKENS)
    token = tokens[0].clone()

    def step() -> Tensor:
        logits: Tensor = model(token, cache=cache).logits
        return logits

    step()
    run = _run_as(way, step)

    def work() -> Tensor:
        cache.reset()
        for own in tokens:
            token.copy_(own)
            logits = run()
            logits.argmax(-1).item()
        return logits

    return work


def _train(step: Callable[..., Work], way: str) -> Work:
    """A first step makes the optimiser's state, which a capture must not."""
    work = step(device_of(way), captured=way == REPLAY, compiled=way in (INDUCTOR, COMPILE))
    work()
    return cases.capture(work) if way == REPLAY else work


def _busy_host(way: str) -> Work:
    """The host works for 20 microseconds between its launches."""
    device = device_of(way)
    if device == "npu":
        from torch_cairn import npu

        npu.set_task_queue_enable(MODES.index(way))
    x = torch.rand(20_000).to(device)

    def work() -> Tensor:
        y = x
        for _ in range(100):
            y = y.tanh()
            end = time.perf_counter() + 20e-6
            while time.perf_counter() < end:
                pass
        return y

    return work


ROWS = [
    Row("MLP, batch 1", partial(_infer, _mlp), STATELESS, 1.5),
    Row("MLP step, batch 32", partial(_train, cases.mlp_step), TRAINING, 8, True),
    Row("small GPT-2 step", partial(_train, cases.gpt_step), TRAINING, 2.5, True, 1e-2),
    Row("MiniLM, 1 by 16", partial(_infer, partial(_minilm, 1, 16)), STATELESS, 1.4),
    Row("MiniLM, 16 by 128", partial(_infer, partial(_minilm, 16, 128)), STATELESS, 1.1),
    Row(
        "GPT-2, 16 tokens",
        partial(_decode, GPT2, torch.float32),
        INFERENCE,
        2,
        True,
        gigabytes=0.494 * TOKENS,
    ),
    Row(
        "SmolLM2 bf16, 16 tokens",
        partial(_decode, SMOL, torch.bfloat16),
        IN_BFLOAT16,
        3,
        True,
        tolerance=0.1,
        gigabytes=0.269 * TOKENS,
    ),
    Row("SmolLM2 bf16, prompt", partial(_infer, _prompt), IN_BFLOAT16, PROMPT_TARGET, True, 0.1),
    Row("a busy host", _busy_host, (EAGER, *MODES), None),
]


def _product(rows: int, depth: int, columns: int, is_transposed: bool, way: str) -> Work:
    """oneDNN's one float32 product in PyTorch takes [N, K] weights, so it gets those each time."""
    a, b = torch.randn(rows, depth), torch.randn(columns, depth)
    if way == ONEDNN:
        return partial(torch.ops.mkldnn._linear_pointwise, a, b, None, "none", [], "")
    a, b = a.to(device_of(way)), b.to(device_of(way)).t()
    return partial(torch.mm, a, b if is_transposed else b.contiguous())


_SHAPES = [
    (1, 768, 3072), (1, 4096, 4096), (2, 1000, 1000), (4, 768, 2304), (7, 513, 1025),
    (16, 384, 1536), (32, 1024, 1024), (61, 257, 509), (128, 768, 768), (200, 3072, 768),
    (333, 777, 555), (512, 128, 512), (1024, 1024, 1024), (2048, 384, 1536), (2048, 2048, 2048),
]  # fmt: skip

PRODUCTS = [
    Row(
        f"matmul {m}x{k}x{n} {'[N,K]' if is_transposed else '[K,N]'}",
        partial(_product, m, k, n, is_transposed),
        (MKL, ONEDNN, NPU),
        0.85,
        gigaflops=2 * m * k * n / 1e9,
    )
    for m, k, n in _SHAPES
    for is_transposed in (True, False)
]
