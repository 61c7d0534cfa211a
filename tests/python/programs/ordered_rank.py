"""One of two ranks that do not wait: `ordered_rank.py JOB FOLDER`, with RANK set."""

import os
import signal
import sys
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch.distributed import _functional_collectives as functional

sys.path.append(str(Path(__file__).parents[1]))
from support import sanitizer

RANK, OTHER = int(os.environ["RANK"]), 1 - int(os.environ["RANK"])
FOLDER = Path(sys.argv[2])


def full(value, count=1 << 16, **options):
    return torch.full((count,), value, device="npu", **{"dtype": torch.float32} | options)


def only_value(tensor):
    (value,) = set(tensor.tolist())
    return value


def await_file(name):
    while not (FOLDER / name).exists():
        time.sleep(0.005)


@contextmanager
def rank_0_first(name):
    """Rank 1 starts the block once rank 0 has left it, so no call of rank 0's may block."""
    if RANK == 1:
        await_file(name)
    yield
    (FOLDER / name).touch()


def a_chain_of_different_collectives():
    x, whole = full(RANK + 1), full(0, 2 << 16)
    with rank_0_first("chain"):
        works = [
            dist.all_reduce(x, async_op=True),
            dist.all_reduce(x, dist.ReduceOp.PRODUCT, async_op=True),
            dist.reduce(x, 1, async_op=True),
            dist.all_gather_into_tensor(whole, x, async_op=True),
            dist.reduce_scatter_tensor(x, whole, async_op=True),
            dist.broadcast(x, 1, async_op=True),
            dist.all_reduce(x, dist.ReduceOp.AVG, async_op=True),
            dist.barrier(async_op=True),
        ]
    works[-1].wait()
    assert all(work.is_completed() for work in works)
    assert only_value(x) == 36
    assert [only_value(half) for half in whole.chunk(2)] == [9, 18]


def synchronize_waits():
    for synchronize in (torch.npu.synchronize, torch.accelerator.synchronize):
        x, y = full(1), full(0)
        with sanitizer(False):  # on a card, the send would not follow the collective
            dist.all_reduce(x, async_op=True)
            dist.isend(x, OTHER)
            dist.irecv(y, OTHER)
            synchronize()
        assert (only_value(x), only_value(y)) == (2, 2)


def callbacks_call_collectives():
    def again(future):
        dist.all_reduce(future.value()[0], async_op=True).get_future().wait()
        torch.npu.synchronize()
        dist.all_reduce(x.add_(1), async_op=True)

    x = full(1)
    with rank_0_first("callbacks"):
        dist.all_reduce(x, async_op=True).get_future().then(again)
    torch.npu.synchronize()
    assert only_value(x) == 10


def groups_do_not_wait_for_each_other():
    groups, tensors = [dist.group.WORLD, dist.new_group([0, 1])], [full(1), full(2)]
    for i in (RANK, OTHER):
        for _ in range(2):
            work = dist.all_reduce(tensors[i], group=groups[i], async_op=True)
        if RANK == 1:
            work.wait()
    torch.npu.synchronize()
    assert [only_value(own) for own in tensors] == [4, 8]
    summed = functional.all_reduce(tensors[0], "sum", groups[1])
    assert only_value(functional.all_gather_tensor(summed, 0, groups[0]) + 0) == 8
    dist.destroy_process_group(groups[1])


def sends_and_receives():
    x, y = full(RANK), full(5)
    for work in [dist.isend(x, OTHER), dist.irecv(x, OTHER)]:  # a swap in place
        work.wait()
    assert only_value(x) == OTHER
    receipt = dist.irecv(y, OTHER)  # it is answered only after a collective
    dist.all_reduce(x)
    dist.send(x, OTHER)
    receipt.wait()
    assert only_value(y) == 1
    with rank_0_first("echo"):
        if RANK == 0:  # the second send has nothing to wait for but the first
            dist.irecv(x, 1), dist.isend(x, 1), dist.isend(full(8), 1)
        else:
            dist.isend(full(7), 0), dist.irecv(x, 0), dist.irecv(y, 0)
    torch.npu.synchronize()
    assert (only_value(x), only_value(y)) == (7, [1, 8][RANK])


def any_dtype_moves():
    raw = torch.arange(32, dtype=torch.uint8) % 2 + 2 * RANK
    for name in ("int16", "uint16", "uint64", "float8_e4m3fn", "float8_e5m2", "complex64"):
        x, y, z = (raw.npu().view(getattr(torch, name)) for _ in range(3))
        whole, parts = x.new_empty(2 * len(x)), [torch.empty_like(x) for _ in range(2)]
        dist.all_gather_into_tensor(whole, x)
        dist.all_gather(parts, x)
        dist.all_to_all_single(y, x)
        dist.scatter(z, parts[::-1] if RANK == 0 else None, 0)
        dist.broadcast(x, 1)
        owners = [own.view(torch.uint8).cpu()[::16] // 2 for own in (whole, *parts, y, z, x)]
        assert torch.cat(owners).tolist() == [0, 0, 1, 1, 0, 0, 1, 1, 0, 1, OTHER, OTHER, 1, 1]


def reductions_that_gloo_lacks():
    premultiply = dist._make_nccl_premul_sum
    for dtype, values, op, expected in (
        (torch.int16, (300, -20), dist.ReduceOp.SUM, 280),
        (torch.bool, (True, True), dist.ReduceOp.SUM, True),
        (torch.bool, (True, False), dist.ReduceOp.MIN, False),
        (torch.int8, (100, 120), dist.ReduceOp.AVG, 110),
        (torch.float16, (40000, 40000), dist.ReduceOp.AVG, 40000),
        (torch.float8_e4m3fn, (1, 2), dist.ReduceOp.SUM, 3),
        (torch.bfloat16, (2, 4), premultiply(0.5), 3),
        (torch.float32, (2, 4), premultiply(full(RANK + 1, 1)), 10),
    ):
        x, whole = (torch.tensor([values[RANK]] * n).to(dtype).npu() for n in (3, 6))
        share = torch.empty_like(x)
        dist.all_reduce(x, op)
        dist.reduce_scatter_tensor(share, whole, op)
        for own, wanted in ((x, expected), (share, expected), (whole, values[RANK])):
            assert own.cpu().view(torch.uint8).tolist() == (
                torch.tensor([wanted] * len(own)).to(dtype).view(torch.uint8).tolist()
            )


def coalescing():
    x, y, z = full(1), full(2), full(RANK)
    for device in (None, torch.device("npu")):
        with dist._coalescing_manager(device=device, async_ops=True) as batch:
            dist.all_reduce(x), dist.all_reduce(y)
        batch.wait()
    assert (only_value(x), only_value(y)) == (4, 8)
    with dist._coalescing_manager(device=torch.device("npu")):
        dist.irecv(x, OTHER), dist.isend(z, OTHER)
    assert only_value(x) == OTHER


def refusals_lose_nothing():
    x, y = full(1), full(3)
    with pytest.raises(TypeError, match="not defined"):
        dist.all_reduce(x, dist.ReduceOp.BAND)
    with pytest.raises(ValueError, match="dtype"):
        dist.all_to_all_single(x, y.int())
    refusals = []
    with rank_0_first("refusals"):
        dist.all_reduce(x, async_op=True)
        try:  # behind another collective, Gloo sees the arguments only later
            dist.all_gather([y, y[1:]], x, async_op=True)
        except RuntimeError as error:
            refusals.append(error)
        dist.all_reduce(x, async_op=True)
    try:
        torch.npu.synchronize()
    except RuntimeError as error:
        refusals.append(error)
    torch.npu.synchronize()
    assert ["size" in str(error) for error in refusals] == [True]
    assert (only_value(x), only_value(y)) == (4, 3)


def interrupt_soon():
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()


def waits_can_be_interrupted():
    x = full(RANK)
    with rank_0_first("interrupted"):
        work = dist.irecv(x, 1) if RANK == 0 else dist.isend(x, 0)
        for wait in (torch.npu.synchronize, work.wait) if RANK == 0 else ():
            with pytest.raises(RuntimeError, match="timed out"):
                work.wait(timedelta(milliseconds=5))
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                interrupt_soon()
                wait()
    work.wait()
    assert only_value(x) == 1


def a_rank_dies():
    x = full(1)
    with rank_0_first("death"):
        if RANK == 1:
            os._exit(0)
        works = [dist.all_reduce(x, async_op=True) for _ in range(3)]
    with pytest.raises(RuntimeError, match=r"(?i)connection|peer|socket"):
        torch.npu.synchronize()
    torch.npu.synchronize()
    with pytest.raises(RuntimeError, match=r"(?i)connection|peer|socket"):
        works[-1].wait()
    with pytest.raises(RuntimeError, match="hccl"):
        x.cpu()


def keep_order():
    for step in (
        a_chain_of_different_collectives,
        synchronize_waits,
        callbacks_call_collectives,
        groups_do_not_wait_for_each_other,
        sends_and_receives,
        any_dtype_moves,
        reductions_that_gloo_lacks,
        coalescing,
        refusals_lose_nothing,
        waits_can_be_interrupted,
        a_rank_dies,
    ):
        dist.barrier()
        step()


def leave_work_behind():
    """Rank 1 stays, and joins nothing, until the test has seen rank 0 end."""
    if RANK == 1:
        await_file("ended")
        return
    dist.irecv(full(0), 1)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        interrupt_soon()
        dist.all_reduce(full(1))


signal.signal(signal.SIGINT, signal.default_int_handler)
dist.init_process_group("hccl", f"file://{FOLDER}/store", timedelta(seconds=600), 2, RANK)
globals()[sys.argv[1]]()
print("rank done")
