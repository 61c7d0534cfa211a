"""When a compiled region is traced, reuses a plan, or runs eagerly."""

import pytest
import torch

from torch_cairn import _C


def planned(function):
    """Gives the function with plans, and a list that grows whenever its Python runs."""
    runs = []

    def ops(*arguments):
        runs.append(None)
        return (function(*arguments),)

    plans = _C.Plans(ops, False, 0)
    return lambda *arguments: plans.run(*arguments)[0], runs


def test_a_plan_is_reused_at_another_offset():
    run, runs = planned(lambda x: x.add_(1)[1:])
    whole = torch.zeros(12, device="npu")
    run(whole[:4])
    assert run(whole[6:10]).storage_offset() == 7
    assert whole.tolist() == [1] * 4 + [0] * 2 + [1] * 4 + [0] * 2
    assert len(runs) == 1


def test_layouts_that_cairn_cannot_express_get_their_own_plans():
    run, runs = planned(lambda x: x[1:])
    z = torch.tensor([1 + 2j, 3 + 4j], device="npu")
    deep = torch.arange(4.0, device="npu").view(2, *[1] * 20, 2)
    cases = [z, z.conj(), z.view(torch.float64), z.imag, z.conj().imag, deep, deep[..., :1]]
    for x in cases * 2:
        assert torch.equal(run(x).cpu(), x.cpu()[1:])
    assert len(runs) == len(cases)


def refuses_by_itself(x):
    if torch.npu.is_current_stream_capturing():
        raise RuntimeError("not now")
    return x + 1


def synchronizes(x):
    torch.npu.current_stream().synchronize()
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x[0].item(),
        lambda x: x + x.cpu().to("npu"),
        lambda x: x + x[x > 0],
        refuses_by_itself,
        synchronizes,
    ],
)
def test_a_function_that_is_refused_under_capture_runs_eagerly(function):
    run, runs = planned(function)
    for _ in range(2):
        assert run(torch.ones(2, device="npu")).tolist() == [2, 2]
    assert len(runs) == 3


def test_any_other_error_is_raised_whatever_it_says():
    def fails(x):
        raise RuntimeError("graph capture")

    run, runs = planned(fails)
    with pytest.raises(RuntimeError, match="graph capture"):
        run(torch.ones(2, device="npu"))
    assert len(runs) == 1
