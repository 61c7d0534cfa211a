"""Whole models and training steps under capture."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from support import (
    assert_replay_is_eager,
    assert_same_bits,
    captured,
    padded_batch,
    small_transformer,
)


class Checkpointed(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.reentrant = reentrant
        self.first = nn.Linear(12, 48)
        self.middle = nn.Sequential(nn.LayerNorm(48), nn.Dropout(0.3), nn.Linear(48, 48), nn.GELU())
        self.last = nn.Sequential(nn.Dropout(0.2), nn.Linear(48, 5))

    def forward(self, x):
        x = self.first(x)
        return self.last(x + checkpoint(self.middle, x, use_reentrant=self.reentrant))


def convolutional():
    layers = nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4, 5)
    return nn.Sequential(nn.Unflatten(1, (3, 2, 2)), *layers, nn.Dropout(0.1))


def adamw(**options):
    return lambda parameters: torch.optim.AdamW(parameters, 0.01, capturable=True, **options)


def twenty_steps(model, make_optimizer, loss_of, graphed):
    model = copy.deepcopy(model).npu()
    optimizer = make_optimizer(model.parameters())
    torch.manual_seed(1)

    def step():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return torch.stack([loss.detach().float(), norm.float()])

    history = [step()]
    graph, result = captured(step) if graphed else (None, None)
    for _ in range(20):
        if graphed:
            graph.replay()
        history.append(result.clone() if graphed else step())
    grads = [parameter.grad for parameter in model.parameters()]
    return history, model.state_dict(), grads, torch.npu.get_rng_state()


def assert_twenty_replays_are_eager(*setup):
    replayed = twenty_steps(*setup, True)
    assert_same_bits(replayed, twenty_steps(*setup, False))
    assert len({loss.item() for loss, _ in replayed[0]}) > 10


@pytest.mark.parametrize(
    ("make_model", "make_optimizer"),
    [
        (Checkpointed, adamw()),
        (lambda: Checkpointed(reentrant=True), adamw(foreach=False, amsgrad=True)),
        (lambda: Checkpointed().bfloat16(), adamw(fused=True)),
        (convolutional, lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9)),
    ],
    ids=["adamw", "reentrant", "bf16", "convolution"],
)
def test_twenty_replayed_steps_equal_twenty_eager_ones(make_model, make_optimizer):
    def loss_of(model):
        x = torch.randn(16, 12, device="npu", dtype=next(model.parameters()).dtype)
        return functional.cross_entropy(model(x), x[:, :5].argmax(1))

    assert_twenty_replays_are_eager(make_model(), make_optimizer, loss_of)


def test_an_optimiser_that_is_not_capturable_says_so():
    optimizer = torch.optim.AdamW(nn.Linear(2, 2).npu().parameters())
    with pytest.raises(RuntimeError, match="capturable"):
        captured(optimizer.step)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_transformers_captures_a_padded_batch(transformers, kind, attention):
    model, batch = (
        small_transformer(transformers, kind, attn_implementation=attention).npu(),
        padded_batch(),
    )
    with torch.no_grad():
        graph, logits = captured(lambda: model.eval()(**batch).logits)
        batch["attention_mask"][0, 5:] = 0
        graph.replay()
        assert_same_bits(logits, model(**batch).logits)


def test_gpt2_trains_by_replay_with_checkpointing(transformers):
    model, batch = small_transformer(transformers, "gpt2").train(), padded_batch()
    model.activation_checkpointing_enable()
    assert_twenty_replays_are_eager(
        model, adamw(), lambda model: model(**batch, labels=batch["input_ids"]).loss
    )


def test_a_whole_lstm_is_captured():
    model, x = nn.LSTM(6, 8, 2, dropout=0.5).npu(), torch.randn(5, 3, 6, device="npu")
    assert_replay_is_eager(lambda: torch.autograd.grad(model(x)[0].sum(), list(model.parameters())))


def accumulate(modules, graphed):
    """Two backward passes into one `.grad`, with eager work and an eager draw between them."""
    first, second = (copy.deepcopy(module).npu() for module in modules)
    if graphed:
        samples = torch.zeros(4, 12).npu(), torch.zeros(4, 5).npu().requires_grad_()
        first, second = torch.npu.make_graphed_callables((first, second), [[x] for x in samples])
    torch.manual_seed(1)
    losses = []
    for _ in range(2):
        hidden = functional.dropout(first(torch.randn(4, 12, device="npu")), 0.5)
        losses.append(second(hidden).square().sum())
        losses[-1].backward()
    losses.append(first.eval()(torch.randn(3, 12, device="npu")))
    return losses, [p.grad for module in (first, second) for p in module.parameters()]


def test_graphed_modules_with_checkpointed_dropout_give_eager_gradients():
    modules = Checkpointed(), nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.4))
    assert_same_bits(accumulate(modules, True), accumulate(modules, False))


def test_a_graphed_function_needs_no_parameters_and_no_gradient():
    sample = torch.zeros(3, device="npu")
    graphed = torch.npu.make_graphed_callables(lambda x: {"y": x * 2, "note": None}, (sample,))
    result = graphed(torch.ones(3, device="npu"))
    assert (result["y"].tolist(), result["note"]) == ([2, 2, 2], None)
    assert not result["y"].requires_grad
    assert not sample.any()


def test_a_graphed_module_may_leave_parameters_unused():
    module = nn.Linear(2, 2).npu()
    module.spare = nn.Parameter(torch.ones(1, device="npu"))
    x = torch.ones(1, 2, device="npu")
    torch.npu.make_graphed_callables(module, (x,), allow_unused_input=True)(x).sum().backward()
    assert module.spare.grad is None
    assert module.bias.grad.tolist() == [1, 1]


def test_a_graphed_callable_refuses_what_it_would_get_wrong():
    x = torch.ones(3, device="npu", requires_grad=True)
    graphed = torch.npu.make_graphed_callables(torch.sin, (x,))
    with pytest.raises(RuntimeError, match="graphed for shapes"):
        graphed(x[:1])
    with pytest.raises(RuntimeError, match="dtype and requires_grad"):
        graphed(x.double())
    stale = graphed(x).sum()
    graphed(x * 2)
    with pytest.raises(RuntimeError, match="called again before this backward"):
        stale.backward()
    with pytest.raises(RuntimeError, match="cannot change its arguments"):
        torch.npu.make_graphed_callables(torch.relu_, (x.detach(),))


def test_a_graphed_callables_outputs_are_the_callers():
    x = torch.zeros(3, device="npu", requires_grad=True)
    torch.npu.make_graphed_callables(torch.exp, (x,))(x).mul_(2).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
