"""`optimize` on a whole training step, against the same function run eagerly."""

import copy
import math
import random
import types
import warnings
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

import torch_cairn
from support import small_transformer

STEPS = 12


class Run:
    def __init__(self, make_optimizer=optim.AdamW, make_scheduler=None, dtype=torch.float32):
        torch.manual_seed(0)
        layers = (
            nn.Linear(8, 16, bias=False),
            nn.BatchNorm1d(16),
            nn.Dropout(0.1),
            nn.GELU(),
            nn.Linear(16, 4),
        )
        self.model = nn.Sequential(*layers).to("npu", dtype)
        first, *others = self.model.parameters()
        self.optimizer = make_optimizer(
            [{"params": [first], "lr": 0.02}, {"params": others}], lr=0.01
        )
        self.scheduler = make_scheduler and make_scheduler(self.optimizer)

    def loss(self, x):
        return functional.mse_loss(self.model(x), x[:, :4])

    def step(self, x):
        self.optimizer.zero_grad()
        loss = self.loss(x)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        return {"loss": loss, "norm": norm}

    def state(self):
        grads = [own.grad for own in self.model.parameters()]
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return self.model.state_dict(), self.optimizer.state_dict()["state"], grads, rates


def batches(dtype=torch.float32):
    return torch.randn(STEPS, 16, 8, generator=torch.Generator().manual_seed(1)).to("npu", dtype)


def assert_same_training(make_run, train, reason=None, **tolerances):
    """`train` takes a run, and a function to put round its step."""
    outcomes = []
    for wrap in (lambda step: step, torch_cairn.optimize):
        run = make_run()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcomes.append((train(run, wrap), run.state()))
    messages = [str(own.message) for own in caught if "runs eagerly" in str(own.message)]
    assert [reason in own for own in messages] == [True] if reason else not messages, messages
    torch.testing.assert_close(
        outcomes[1], outcomes[0], **tolerances or {"rtol": 1e-4, "atol": 1e-5}
    )


def plainly(run, wrap):
    step = wrap(run.step)
    return [step(x) for x in batches(run.model[0].weight.dtype)]


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=STEPS + 1)


def warm_up_then_cosine(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, total_iters=6),
        lr_scheduler.CosineAnnealingLR(optimizer, 6),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [6])


@pytest.mark.parametrize(
    ("make_optimizer", "make_scheduler"),
    [
        (optim.AdamW, one_cycle),
        (partial(optim.Adam, amsgrad=True, weight_decay=0.1), warm_up_then_cosine),
        (partial(optim.AdamW, fused=True), warm_up_then_cosine),
        (partial(optim.AdamW, capturable=True), one_cycle),
        (partial(optim.SGD, momentum=0.9, nesterov=True, foreach=False), one_cycle),
        (optim.RAdam, None),
        (optim.RMSprop, warm_up_then_cosine),
        (optim.Adagrad, None),
    ],
)
def test_a_step_is_one_replay_and_follows_its_schedule(make_optimizer, make_scheduler, monkeypatch):
    assert_same_training(partial(Run, make_optimizer, make_scheduler), plainly)
    calls = []
    monkeypatch.setattr(functional, "gelu", lambda x, **_: calls.append(1) or x.relu())
    plainly(Run(make_optimizer, make_scheduler), torch_cairn.optimize)
    assert len(calls) == (4 if make_optimizer is optim.RAdam else 3)  # it branches at step 6


def test_small_numbers_are_not_rounded_to_bfloat16():
    make = partial(Run, partial(optim.SGD, momentum=0.999), dtype=torch.bfloat16)
    assert_same_training(make, plainly, rtol=0.02, atol=0.02)


def test_gradients_accumulate_over_calls_with_the_objects_as_arguments():
    def step(model, x, *, optimizer, is_last):
        model(x).square().mean().backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()

    def train(run, wrap):
        own = wrap(step)
        for number, x in enumerate([*batches(), *batches()[:-1]]):
            own(run.model, x, optimizer=run.optimizer, is_last=number % 3 == 2)

    assert_same_training(Run, train)


def test_changes_between_steps_are_seen():
    def train(run, wrap):
        step, results = wrap(run.step), []
        for number, x in enumerate([*batches(), *batches(), *batches()]):
            results.append(step(x))
            run.optimizer.param_groups[0]["lr"] *= 0.9
            if number == 5:
                saved = copy.deepcopy(run.optimizer.state_dict())
                run.optimizer.param_groups[1]["weight_decay"] = 0.0
            if number == 9:
                run.optimizer.state[run.model[0].weight]["step"].fill_(2)
            if number == 13:
                run.model[0].weight.requires_grad_(False)
            if number == 19:
                run.optimizer.load_state_dict(saved)
            if number == 25:
                run.model.eval()
            if number == 30:
                run.step(x)
        return results

    assert_same_training(Run, train)


def hook_a_parameter(run):
    run.model[0].weight.register_hook(lambda grad: grad * 0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda run: run.optimizer.param_groups[0].update(maximize=True), None),
        (lambda run: run.optimizer.param_groups[1].update(betas=(0.5, 0.6)), None),
        (lambda run: run.optimizer.param_groups[1].update(lr=np.float64(0.1)), None),
        (lambda run: setattr(run.model[2], "p", 0.5), None),
        (lambda run: torch.set_autocast_enabled("npu", True), None),
        (hook_a_parameter, "has a hook"),
    ],
)
def test_a_change_after_a_run_of_like_calls_is_seen(change, reason):
    def train(run, wrap):
        step = wrap(run.step)
        with torch.autocast("npu", enabled=False, cache_enabled=False):
            results = [step(x) for x in batches()[:7]]
            change(run)
            return results, step(batches()[7]), step(batches()[8, :5])

    assert_same_training(Run, train, reason, rtol=1e-3, atol=1e-4)


def test_tensors_that_require_no_gradient_at_the_start_get_and_give_theirs():
    def train(run, wrap):
        copies = [torch.zeros(16, 8, device="npu")]
        optimizer = optim.Adam(copies)
        attack, update = wrap(lambda x: run.step(x.requires_grad_())), wrap(optimizer.step)
        inputs = [own.clone() for own in batches()]
        for x in inputs:
            attack(x)
            copies[0].grad = x.grad
            update()
        return copies, [(x.requires_grad, x.grad) for x in inputs]

    assert_same_training(Run, train)


def test_a_decorated_method_with_a_scaler_and_an_optimised_model():
    def train(run, wrap):
        class Trainer:
            def __init__(self, run):
                self.run, self.scaler = run, torch.amp.GradScaler("npu", growth_interval=3)
                wrap(run.model)

            @wrap
            def step(self, x):
                self.run.optimizer.zero_grad()
                self.scaler.scale(self.run.loss(x)).backward()
                self.scaler.step(self.run.optimizer)
                self.scaler.update()

        trainers, inputs = [Trainer(make()), Trainer(run)], batches()
        inputs[6, 0, 0] = math.inf  # so its step is skipped
        for x in inputs:
            for own in trainers:
                own.step(x)
        return [(own.scaler.get_scale(), own.run.model.state_dict()) for own in trainers]

    make = partial(Run, partial(optim.SGD, fused=True))
    assert_same_training(make, train, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_a_wrapper_shares_its_optimisers_groups():
    class Wrapper(optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner, self.param_groups = inner, inner.param_groups

    def train(run, wrap):
        other = Run(partial(optim.SGD, momentum=0.5))
        optimizers = [Wrapper(run.optimizer), run.optimizer, other.optimizer]

        def step(x, runs=(run, other)):
            is_float = isinstance(optimizers[0].param_groups[0]["lr"], float)
            return [own.step(x) for own in runs], is_float

        return list(map(wrap(step), batches())), other.state()

    assert_same_training(partial(Run, optim.SGD), train)


def test_a_function_with_no_backward_pass_keeps_its_gradients():
    def train(run, wrap):
        loss = wrap(run.loss)
        for x in batches():
            (loss(x) + run.model[0].weight.sum()).backward()

    assert_same_training(Run, train, "runs no backward pass")


@pytest.mark.parametrize("reason", [None, "model cannot be found"])
def test_a_model_that_is_a_default_argument_or_out_of_sight(reason):
    def train(run, wrap):
        find = weakref.ref(run) if reason else lambda run=run: run
        step = wrap(lambda x: find().loss(x).backward())
        for x in batches():
            step(x)
            run.optimizer.step()
            run.optimizer.zero_grad()

    assert_same_training(Run, train, reason)


def test_one_layer_that_is_out_of_sight():
    def train(run, wrap):
        find, rest = weakref.ref(run.model[0]), run.model[1:]
        step = wrap(lambda x: rest(find()(x)).square().mean().backward())
        for x in batches():
            step(x)
            run.optimizer.step()
            run.optimizer.zero_grad()

    assert_same_training(Run, train, "model cannot be found")


def test_leaves_that_the_step_makes_and_drops_are_no_obstacle():
    def train(run, wrap):
        def step(x):
            x = x.clone().requires_grad_()
            checkpoint(run.loss, x, use_reentrant=True).backward()
            return x.grad

        own = wrap(step)
        return [own(x) for x in batches()]

    assert_same_training(Run, train)


def test_a_global_optimiser_hook_runs_at_every_step():
    def train(run, wrap):
        calls = []
        with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
            return plainly(run, wrap), calls

    assert_same_training(Run, train, "global optimiser hook")


class ReadsItsCount(optim.SGD):
    @torch.no_grad()
    def step(self):
        for own in self.param_groups[0]["params"]:
            count = self.state[own].setdefault("step", torch.tensor(0.0))
            count += 1
            own.sub_(own.grad, alpha=0.1 / math.sqrt(count.item()))


def reads_the_loss(run, x):
    return run.step(x)["loss"].item()


def reads_the_schedule(run, x):
    return run.step(x), run.scheduler.get_last_lr()


def returns_the_rate(run, x):
    return run.optimizer.param_groups[0]["lr"], run.step(x)


def sets_the_rate(run, x):
    run.optimizer.param_groups[1]["eps"] *= 2
    return run.step(x)


def uses_the_next_rate(run, x):
    return run.step(x)["loss"] * run.optimizer.param_groups[0]["lr"]


def formats_the_rate(run, x):
    return len(f"{run.optimizer.param_groups[0]['lr']}"), run.step(x)


def keeps_a_setting(run, x):
    run.eps = run.optimizer.param_groups[0]["eps"]
    return run.step(x)


def asks_for_the_epoch(run, x):
    return getattr(run.scheduler, "last_epoch", 0), run.step(x)


def schedules_first(run, x):
    run.scheduler.step()
    run.optimizer.zero_grad()
    run.loss(x).backward()
    run.optimizer.step()


@pytest.mark.parametrize(
    ("step", "make_optimizer", "reason"),
    [
        (reads_the_loss, optim.AdamW, "capture"),
        (reads_the_schedule, optim.AdamW, "reads its scheduler"),
        (returns_the_rate, optim.AdamW, "returns a Scalar"),
        (sets_the_rate, optim.AdamW, "sets its optimiser's eps"),
        (uses_the_next_rate, optim.AdamW, "after its scheduler's step"),
        (formats_the_rate, optim.AdamW, "keeps changing"),
        (keeps_a_setting, optim.AdamW, "keeps one of"),
        (asks_for_the_epoch, optim.AdamW, "reads its scheduler"),
        (schedules_first, optim.AdamW, "before its optimiser"),
        (Run.step, ReadsItsCount, "keeps changing"),
        (Run.step, optim.NAdam, "changes at every call"),
    ],
)
def test_what_a_replay_would_get_wrong_runs_eagerly_and_says_why(step, make_optimizer, reason):
    def train(run, wrap):
        own = wrap(partial(step, run))
        return [own(x) for x in batches()]

    assert_same_training(partial(Run, make_optimizer, warm_up_then_cosine), train, reason)


def test_a_loss_that_the_step_hands_on_is_kept_from_every_call():
    def train(run, wrap):
        log = (losses := []).append
        step = wrap(lambda x: log(run.step(x)["loss"].detach()))
        for x in batches():
            step(x)
        return losses

    assert_same_training(Run, train, "changes at every call")


def test_a_metric_whose_autograd_graph_is_returned_keeps_nothing():
    def train(run, wrap):
        def step(x):
            error = run.model(x).abs().mean()
            return types.SimpleNamespace(error=error, **run.step(x))

        step = wrap(step)
        return [step(x).error for x in batches()]

    assert_same_training(Run, train)


def test_what_only_a_loader_draws_is_no_part_of_the_step():
    class Noisy(torch.utils.data.Dataset):
        def __getitem__(self, number):
            return torch.full([8], generator.random())

    def train(run, wrap):
        generator.seed(0)
        run.loader = torch.utils.data.DataLoader(Noisy(), 16, sampler=range(16 * 20))
        step = wrap(run.step)
        return [step(x.npu()) for x in run.loader]

    generator = random.Random()
    assert_same_training(partial(Run, optim.SGD), train)


def test_a_checkpointed_transformer_under_autocast(transformers):
    class Transformer(Run):
        def __init__(self):
            torch.manual_seed(0)
            self.model = small_transformer(transformers, "gpt2").npu().train()
            self.model.activation_checkpointing_enable()
            self.optimizer = optim.SGD(self.model.parameters(), 0.1)
            self.scheduler = transformers.get_cosine_schedule_with_warmup(self.optimizer, 3, STEPS)

        def loss(self, x):
            with torch.autocast("npu", torch.bfloat16):
                return self.model(x, labels=x).loss

    def train(run, wrap):
        step = wrap(run.step)
        return [step(x) for x in batches()[:6].abs().mul(9).long()]

    assert_same_training(Transformer, train, rtol=0.02, atol=2e-3)
