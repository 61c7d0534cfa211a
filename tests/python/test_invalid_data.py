"""An error spoils only what the failed op wrote, and what is computed from that."""

import contextlib
import random

import pytest
import torch
from torch.nn import functional as F

from support import captured


def ones(*shape, **options):
    return torch.ones(*shape, device="npu", **options)


def invalid(*shape):
    failed = ones(3)[torch.full(shape, 7, device="npu")]
    with pytest.raises(IndexError):
        torch.npu.synchronize()
    return failed


def is_valid(tensor):
    try:
        tensor.cpu()
    except RuntimeError as error:
        if "invalid until it is overwritten" not in str(error):
            raise
        return False
    return True


@pytest.mark.parametrize("seed", range(4))
def test_exactly_the_elements_that_failed_are_invalid(seed):
    chance, bad = random.Random(seed), invalid(1)[0]
    x, expected = ones(6, 5, 7), torch.ones(6, 5, 7)
    for _ in range(60):
        where = tuple(
            slice(start := chance.randrange(n), chance.randint(start + 1, n), chance.randint(1, 3))
            for n in x.shape
        )
        step = chance.choice(["spoil", "spoil", "overwrite", "update"])
        for tensor, poison in ((x, bad), (expected, torch.nan)):
            if step == "update":
                tensor[where] += 1
            else:
                tensor[where] = poison if step == "spoil" else 5
        assert is_valid(x[where]) == (not expected[where].isnan().any())
    values = [element.item() if is_valid(element) else torch.nan for element in x.view(-1)]
    torch.testing.assert_close(torch.tensor(values), expected.view(-1), equal_nan=True)


GOOD_WRITES = {
    "index_put": lambda x, i: x.index_put_((i,), x.new_full((), 3)),
    "index_add": lambda x, i: x.index_add_(0, i, x.new_ones(2, 4)),
    "scatter": lambda x, i: x.scatter_(1, i[None], 3.0),
    "masked_fill": lambda x, i: x.masked_fill_(x.new_ones(4, 1).bool(), 3),
    "addmm": lambda x, i: x.addmm_(x.new_ones(4, 2), x.new_ones(2, 4)),
    "several": lambda x, i: x.mul_(2).add_(1).relu_(),
}


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("name", GOOD_WRITES)
def test_a_good_write_in_place_spoils_no_other_column(name, replayed):
    x, index = ones(4, 4), torch.tensor([1, 2], device="npu")
    x[:, 0] = invalid(4)
    if replayed:
        captured(GOOD_WRITES[name], x, index)[0].replay()
    else:
        GOOD_WRITES[name](x, index)
    assert torch.equal(x[:, 1:].cpu(), GOOD_WRITES[name](torch.ones(4, 4), index.cpu())[:, 1:])
    assert not is_valid(x[0, 0])


def fused_with_a_bad_index(good, bad):
    return good.mul_(2) + good[bad + 99]


def fused_after_a_zero_divisor(good, bad):
    return (good + 1) // bad + good.mul_(2)


def fused_before_a_zero_divisor(good, bad):
    return good.mul_(2) // bad


def between_two_checks(good, bad):
    good.copy_(good * 4 // (good + 1))
    return good // bad


def in_an_epilogue(good, bad):
    rows = good.float()[bad + 99][:, None].expand(-1, 8)
    return (rows.t() @ rows.repeat(1, 8)).view(-1) + good[:512].mul_(2), good[512:].mul_(2)


def before_a_bad_target(good, bad):
    return F.nll_loss(good.mul_(2).float().view(-1, 1), bad + 99, reduction="none")


@pytest.mark.parametrize("budget", [None, "16M"])
@pytest.mark.parametrize(
    "function",
    [
        fused_with_a_bad_index,
        fused_after_a_zero_divisor,
        fused_before_a_zero_divisor,
        between_two_checks,
        in_an_epilogue,
        before_a_bad_target,
    ],
)
def test_a_failure_in_a_fused_kernel_spares_what_does_not_depend_on_it(function, budget, placement):
    placement.configure(budget)
    good = ones(1 << 20 if budget else 1024, dtype=torch.int64)
    bad = torch.ones_like(good)
    bad[5] = 0
    if "index" in function.__name__ or "epilogue" in function.__name__:
        bad += len(good)
    graph, result = captured(function, good, bad)
    graph.replay()
    with pytest.raises((IndexError, RuntimeError), match=r"out of|ZeroDivision"):
        torch.npu.synchronize()
    assert (good == 2).all().item()
    assert not is_valid(result[0] if isinstance(result, tuple) else result)


def test_a_check_of_invalid_data_raises_nothing_new():
    good, divisor = ones(64).long(), ones(64).long() * 0
    divisor.copy_(invalid(64))
    graph, quotient = captured(lambda: good.mul_(2) // divisor)
    graph.replay()
    torch.npu.synchronize()
    assert (good.tolist(), is_valid(quotient)) == ([2] * 64, False)


REFUSALS = {
    "topk": lambda x: torch.topk(x + 1, 9, out=(x, x.long())),
    "kthvalue": lambda x: torch.kthvalue(x[None] + 1, 9, 0, out=(x, x.long())),
    "first_index": lambda x: x.index_fill_(0, x.long() * 9, 5),
    "masked_scatter": lambda x: x.masked_scatter_(x.bool()[:3], x + 1),
    "dtype": lambda x: x.view(torch.int32).polygamma_(1),
    "negative_rate": lambda x: torch.poisson(-x),
    "own_values": lambda x: torch.bernoulli(x * 2, out=x.cfloat()),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refused_arguments_change_nothing(name):
    x, state = ones(4), torch.npu.get_rng_state()
    with pytest.raises((RuntimeError, IndexError)):
        REFUSALS[name](x)
    assert x.tolist() == [1] * 4
    assert torch.equal(torch.npu.get_rng_state(), state)


def test_a_host_call_that_fails_half_way_is_found_whatever_its_message():
    x = torch.full((4,), 7, device="npu")
    too_many_axes = (4,) + (1,) * 12
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        x.view(too_many_axes).fmod_(torch.tensor([2, 2, 0, 2], device="npu").view(too_many_axes))
    assert not is_valid(x)


@torch.library.custom_op("cairn_test::give_up", mutates_args=["a", "b"], device_types="cpu")
def give_up(a: torch.Tensor, b: torch.Tensor, writes: bool) -> None:
    if writes:
        a[:2].mul_(2)
    raise ValueError("that is out of range" if not writes else "no more")


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("writes", [False, True])
def test_a_custom_op_spoils_what_it_wrote_before_it_raised(writes, context):
    with context():
        a, b = ones(4), ones(4)
        with pytest.raises(ValueError, match=r"range|more"):
            give_up(a, b, writes)
    assert (is_valid(a), is_valid(b)) == (not writes, True)


def test_an_exception_leaves_no_tensor_with_the_host(placement):
    bits, out = ones(4, dtype=torch.uint8).view(torch.bits8), ones(0)
    with pytest.raises(RuntimeError, match="Bits8"):
        bits[0].item()
    with pytest.raises(IndexError):
        torch.take(ones(4), torch.tensor([0, 7], device="npu"), out=out)
    torch.take(ones(4), ones(4).long(), out=out)
    placement.configure("16M")
    for tensor in (bits, out):
        placement.demote(tensor, "DISK")
    assert out.tolist() == [1] * 4
