"""Whole models under `torch.compile`, against PyTorch's CPU in eager mode."""

import copy

import pytest
import torch
from torch import nn

from support import counting, import_triton, on_cpu, on_npu, padded_batch, small_transformer

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def assert_trains_like_cpu(model, run, *inputs, **options):
    """Gives the counts of the compiled model's second step."""
    placed = copy.deepcopy(model).npu()
    compiled = torch.compile(placed, **options)

    def step(module, owner, arguments):
        owner.zero_grad()
        output = run(module, *arguments)
        output.square().mean().backward()
        return output, [p.grad for p in owner.parameters()], list(owner.buffers())

    for _ in range(2):
        arguments = on_npu(inputs)
        with counting() as moved:
            actual = step(compiled, placed, arguments)
        torch.testing.assert_close(on_cpu(actual), step(model, model, inputs), rtol=1e-3, atol=1e-5)
    return moved


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_transformers(transformers, kind):
    model, batch = small_transformer(transformers, kind).eval(), on_cpu(padded_batch())

    def run(model, batch):
        result = model(**batch, labels=batch["input_ids"])
        return result.logits + result.loss

    moved = assert_trains_like_cpu(model, run, batch, fullgraph=True)
    assert moved["host_calls"] == 0
    assert moved["compiled_launches"] > 10


def test_a_transformer_under_triton(transformers, monkeypatch):
    import_triton()
    monkeypatch.setenv("TORCHINDUCTOR_NPU_BACKEND", "default")
    test_transformers(transformers, "llama")


@torch._dynamo.config.patch(allow_rnn=True)
def test_lstm():
    model, x = nn.LSTM(6, 8, 2), torch.randn(4, 3, 6)
    moved = assert_trains_like_cpu(model, lambda model, x: model(x)[0], x, fullgraph=True)
    assert moved["compiled_launches"] > 0


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


@pytest.mark.parametrize("training", [True, False])
def test_resnet(training):
    def unit(channels, stride=1):
        return nn.Conv2d(channels, 8, 3, stride, 1, bias=False), nn.BatchNorm2d(8)

    stem = *unit(3, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    model = nn.Sequential(*stem, Residual(*unit(8), nn.ReLU(), *unit(8)), *head).train(training)
    x = torch.randn(4, 3, 20, 20)
    moved = assert_trains_like_cpu(model, lambda model, x: model(x), x, fullgraph=True)
    assert moved["host_calls"] <= 10


def test_generation_with_a_static_cache(transformers):
    model = small_transformer(transformers, "llama").eval()
    prompt, settings = torch.randint(3, 90, (2, 5)), {"max_new_tokens": 12, "do_sample": False}
    expected = model.generate(prompt, **settings)
    model.npu().forward = torch.compile(model.forward, fullgraph=True)
    with counting() as moved:
        actual = model.generate(prompt.npu(), cache_implementation="static", **settings)
    assert actual.tolist() == expected.tolist()
    assert moved["compiled_launches"] > 100
