"""What is measured. Each case sets its work up on a device, and gives a function that runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Work = Callable[[], Tensor]


@dataclass(frozen=True)
class Case:
    name: str
    setup: Callable[[str], Work]
    unit: str
    amount: float  # of the unit's numerator, in one run
    target: float | None = None  # the speed-up aimed for
    tolerance: float = 1e-4  # between the devices' results, relative to the largest
    random: bool = False  # the devices agree in distribution only
    bandwidth_share: float | None = None  # the share of memory bandwidth aimed for


def _normal(*shape: int, device: str, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape).to(device, dtype)


def _linear(rows: int, device: str) -> Work:
    x, weight = _normal(rows, 768, device=device), _normal(50257, 768, device=device)
    return lambda: functional.linear(x, weight)


def _matmul(dtype: torch.dtype, device: str) -> Work:
    a, b = (_normal(1024, 1024, device=device, dtype=dtype) for _ in range(2))
    return lambda: a @ b


ELEMENTS = 4 << 20


def _draw(function: Callable[..., Tensor], device: str) -> Work:
    return lambda: function(ELEMENTS, device=device)


def _dropout(device: str) -> Work:
    x = torch.ones(ELEMENTS, device=device)
    return lambda: functional.dropout(x, 0.1)


def _tiny_adds(device: str) -> Work:
    one = torch.ones(8, device=device)

    def work() -> Tensor:
        total = one
        for _ in range(1000):
            total = total + one
        return total

    return work


TOKENS = 32
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _decode(name: str, device: str) -> Work:
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    prompt = torch.arange(1000, 1008, device=device)[None]
    settings = {"do_sample": False, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    mask = torch.ones_like(prompt)
    return lambda: model.generate(prompt, attention_mask=mask, pad_token_id=0, **settings)


def _stepper(model: nn.Module, loss_of: Work, device: str, captured: bool) -> Work:
    optimizer = torch.optim.AdamW(model.parameters(), capturable=captured and device == "npu")

    def work() -> Tensor:
        loss = loss_of()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return work


def small_gpt(device: str, batch: int = 8, layers: int = 4) -> tuple[nn.Module, Tensor]:
    from transformers import GPT2Config, GPT2LMHeadModel
    from transformers.utils import logging

    logging.set_verbosity_error()
    config = GPT2Config(n_layer=layers, n_embd=128, n_head=4, vocab_size=256, n_positions=64)
    model = GPT2LMHeadModel(config).to(device)
    model.loss_type = "ForCausalLM"  # logging that it falls back to this would break the graph
    return model, torch.randint(256, (batch, 64)).to(device)


def gpt_step(
    device: str,
    captured: bool = False,
    compiled: bool = False,
    backend: str | None = None,
    **sizes: int,
) -> Work:
    model, tokens = small_gpt(device, **sizes)
    options: Any = {"npu_backend": backend} if backend else None
    run = torch.compile(model, options=options) if compiled else model
    return _stepper(model, lambda: run(tokens, labels=tokens).loss, device, captured)


def _lora_step(device: str) -> Work:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear")).to(device)
    tokens = torch.randint(1000, 30000, (2, 128)).to(device)
    return _stepper(model, lambda: model(tokens, labels=tokens).loss, device, captured=False)


def compiled_gpt_inference(device: str) -> Work:
    model, tokens = small_gpt(device)
    run = torch.compile(model.eval())
    return torch.no_grad()(lambda: run(tokens).logits)


def _compiled_minilm(device: str) -> Work:
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    run = torch.compile(BertModel(BertConfig(**sizes)).to(device).eval())
    tokens = torch.randint(30000, (1, 16)).to(device)
    return torch.no_grad()(lambda: run(tokens).last_hidden_state)


SUMMED = (32, 16, 64, 128)
ROTATED_BYTES = 256 << 20


def _compiled_sum(device: str) -> Work:
    """One run goes through all the inputs, which no cache holds."""
    inputs = [_normal(*SUMMED, device=device) for _ in range(ROTATED_BYTES // (4 * prod(SUMMED)))]
    run = torch.compile(lambda x: x.sum(0))

    def work() -> Tensor:
        for x in inputs:
            total: Tensor = run(x)
        return total

    return work


def mlp(device: str) -> nn.Module:
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8)
    return nn.Sequential(*layers).to(device)


def _mlp_inference(device: str) -> Work:
    model, x = mlp(device).requires_grad_(False), _normal(1, 64, device=device)
    return lambda: model(x).softmax(1)


def mlp_step(device: str, captured: bool = True, compiled: bool = False) -> Work:
    model, x = mlp(device), _normal(32, 64, device=device)
    labels = torch.randint(8, (32,)).to(device)
    run = torch.compile(model) if compiled else model
    return _stepper(model, lambda: functional.cross_entropy(run(x), labels), device, captured)


def long_chain(ops: int) -> Work:
    """Five ops a layer: a product, and pointwise work and a reduction that fuse."""
    weight = torch.eye(32, device="npu")

    def work() -> torch.Tensor:
        x = weight
        for _ in range(ops // 5):
            x = (x @ weight + 1).tanh()
            x = x - x.mean(1, keepdim=True)
        return x

    return work


def capture(work: Work) -> Work:
    from torch_cairn import npu

    graph = npu.NPUGraph()
    with npu.graph(graph):
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def _replayed(setup: Callable[[str], Work], device: str) -> Work:
    """Eager on the CPU, and a graph on npu. The first run makes the optimiser's state."""
    work = setup(device)
    work()
    return capture(work) if device == "npu" else work


_WEIGHT_GB = 768 * 50257 * 4 / 1e9
_GFLOP = 2 * 1024**3 / 1e9
_MILLIONS = ELEMENTS / 1e6
# PyTorch's MKL is slow on other makers' CPUs, where beating it on large matmuls proves little.
_INTEL = "GenuineIntel" in Path("/proc/cpuinfo").read_text()

CASES = [
    Case("linear, 1 row", partial(_linear, 1), "GB/s", _WEIGHT_GB, 1.5),
    Case("linear, 4 rows", partial(_linear, 4), "GB/s", _WEIGHT_GB, 2.5),
    Case("matmul fp32", partial(_matmul, torch.float32), "GFLOP/s", _GFLOP, 0.9),
    Case("matmul bf16", partial(_matmul, torch.bfloat16), "GFLOP/s", _GFLOP, 5, tolerance=1e-2),
    Case("rand", partial(_draw, torch.rand), "M/s", _MILLIONS, 5, tolerance=1e-2, random=True),
    Case("randn", partial(_draw, torch.randn), "M/s", _MILLIONS, 5, tolerance=1e-2, random=True),
    Case("dropout", _dropout, "M/s", _MILLIONS, 5, tolerance=1e-2, random=True),
    Case("GPT-2 decoding", partial(_decode, "openai-community/gpt2"), "tokens/s", TOKENS, 1.3, 0),
    Case(
        "SmolLM2 decoding",
        partial(_decode, SMOL),
        "tokens/s",
        TOKENS,
        tolerance=0,
    ),
    # Dropout's masks differ, which moves the first loss a little.
    Case("small GPT-2 training", gpt_step, "steps/s", 1, tolerance=1e-2),
    Case("SmolLM2 LoRA", _lora_step, "steps/s", 1, 1.8 if _INTEL else None),
    Case("tiny add", _tiny_adds, "k ops/s", 1, 1),
    Case("MLP, replay", partial(_replayed, _mlp_inference), "k calls/s", 1e-3, 5),
    Case("MLP step, replay", partial(_replayed, mlp_step), "k steps/s", 1e-3, 5),
    Case(
        "small GPT-2, replay",
        partial(_replayed, partial(gpt_step, captured=True)),
        "steps/s",
        1,
        1.7,
        1e-2,
    ),
    Case("small GPT-2, compile", partial(gpt_step, compiled=True), "steps/s", 1, 1.5, 1e-2),
    Case("MiniLM, compile", _compiled_minilm, "calls/s", 1, 1.5),
    Case("outer sum, compile", _compiled_sum, "GB/s", ROTATED_BYTES / 1e9, bandwidth_share=0.85),
]
