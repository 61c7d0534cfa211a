"""One of two ranks: `rank.py JOB FOLDER`, with RANK set."""

import copy
import os
import sys

import pytest
import torch
from torch import distributed as dist

import torch_npu

RANK, OTHER = int(os.environ["RANK"]), 1 - int(os.environ["RANK"])


def late(*values):
    """A tensor that queued work has yet to write."""
    busy = torch.ones(400, 400, device="npu")
    return torch.tensor(values, dtype=torch.float32, device="npu") + (busy @ busy)[0, 0] * 0


def reductions():
    for op, expected in ((dist.ReduceOp.SUM, 3), (dist.ReduceOp.MAX, 2), (dist.ReduceOp.AVG, 1.5)):
        x = late(RANK + 1).bfloat16()
        dist.all_reduce(x, op)
        assert x.item() == expected
    x = late(RANK + 1)
    dist.reduce(x, 1)
    assert x.item() == [1, 3][RANK]
    out = late(0)
    dist.reduce_scatter(out, [late(RANK), late(10 + RANK)])
    assert out.item() == [1, 21][RANK]
    dist.reduce_scatter_tensor(out, late(RANK, 10 + RANK), dist.ReduceOp.AVG)
    assert out.item() == [0.5, 10.5][RANK]
    x = late(1, 2, 3, 4).view(2, 2).t()
    x = x.contiguous() if RANK else x
    dist.all_reduce(x, dist.ReduceOp.AVG)
    assert x.tolist() == [[1, 3], [2, 4]]
    with torch.inference_mode():
        x = late(1)
        assert dist.all_reduce(x, async_op=True).get_future().wait()[0] is x
    assert x.item() == 2


def exchanges():
    x = late(RANK + 5)
    dist.broadcast(x, 1)
    assert x.item() == 6
    parts, whole = [late(0), late(0)], late(0, 0).view(2, 1)
    dist.all_gather(parts, late(RANK + 1))
    dist.all_gather_into_tensor(whole, late(RANK + 1))
    assert torch.cat(parts).tolist() == whole.flatten().tolist() == [1, 2]
    dist.all_to_all_single(whole, late(RANK, 10 + RANK).view(2, 1))
    assert whole.flatten().tolist() == [[0, 1], [10, 11]][RANK]
    uneven = [late(*[0] * (RANK + 1)) for _ in range(2)]
    dist.all_to_all(uneven, [late(RANK), late(RANK + 7, RANK + 8)])
    assert torch.cat(uneven).tolist() == [[0, 1], [7, 8, 8, 9]][RANK]
    dist.scatter(x, [late(3), late(4)] if RANK == 0 else None, 0)
    dist.gather(x, parts if RANK == 1 else None, 1)
    assert torch.cat(parts).tolist() == [[1, 2], [3, 4]][RANK]
    objects = [None, None]
    dist.all_gather_object(objects, {"rank": RANK})
    assert objects == [{"rank": 0}, {"rank": 1}]


def pairs():
    x = late(RANK + 1)
    if RANK == 0:
        dist.send(x, 1)
        dist.isend(late(9), 1)  # nothing keeps the tensor or the handle
    else:
        dist.recv(x, 0)
        assert x.item() == 1
        assert (dist.recv(x), x.item()) == (0, 9)
    ops = [dist.P2POp(dist.irecv, x, OTHER), dist.P2POp(dist.isend, late(RANK), OTHER)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert x.item() == OTHER


def refusals():
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(late(1, 2, 3)[::2])
    with pytest.raises(ValueError, match="2 times"):
        dist.all_gather_into_tensor(late(1, 2, 3), late(1))
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))
    x = late(1)
    with pytest.raises(RuntimeError, match="graph capture"), torch.npu.graph(torch.npu.NPUGraph()):
        dist.all_reduce(x)


def data_parallel():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 4)]
    alone = torch.nn.Sequential(*layers).npu()
    shared = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=0.001)
    batches = torch.randn(5, 8, 16, device="npu")
    for model, rows in ((alone, slice(None)), (shared, slice(4 * RANK, 4 * RANK + 4))):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
        for batch in batches:
            optimizer.zero_grad()
            model(batch[rows]).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(shared.module.state_dict(), alone.state_dict())


def shared_statistics():
    torch.manual_seed(0)
    x, pull = torch.randn(2, 5, 3, 4)
    rows = slice(0, 2) if RANK == 0 else slice(2, 5)
    alone, shared = torch.nn.BatchNorm1d(3), torch.nn.SyncBatchNorm(3).npu()
    whole, own = x.clone().requires_grad_(), x[rows].npu().requires_grad_()
    expected, actual = alone(whole), shared(own)
    expected.backward(pull)
    actual.backward(pull[rows].npu())
    dist.all_reduce(shared.weight.grad)
    torch.testing.assert_close(
        [actual, own.grad, shared.weight.grad, shared.running_var],
        [expected[rows], whole.grad[rows], alone.weight.grad, alone.running_var],
        check_device=False,
    )


def from_another_tier():
    placement = torch.npu.placement
    x = torch.ones(1 << 20, device="npu")
    placement.demote(x, placement.Tier.DISK)
    dist.all_reduce(x)
    placement.demote(x, placement.Tier.DISK)
    assert x.min().item() == 2


def uneven_shares():
    sizes, whole = [1, 2], late(0, 0, 0)
    own = late(*[[1], [2, 3]][RANK])
    torch_npu.distributed.all_gather_into_tensor_uneven(whole, own, sizes)
    assert whole.tolist() == [1, 2, 3]
    torch_npu.distributed.reduce_scatter_tensor_uneven(own, whole, sizes, async_op=True).wait()
    assert (own.tolist(), whole.tolist()) == ([[2], [4, 6]][RANK], [1, 2, 3])
    with pytest.raises(RuntimeError, match="Split sizes"):
        torch_npu.distributed.reduce_scatter_tensor_uneven(own, whole, [1, 1])


def with_options():
    kind = torch_npu._C._distributed_c10d.ProcessGroupHCCL
    options = kind.Options()
    options.hccl_config = {"hccl_buffer_size": 200}
    with pytest.warns(UserWarning, match="ignores hccl_config"):
        group = dist.new_group(backend="hccl", pg_options=options)
    assert isinstance(group._get_backend(torch.device("npu")), kind)
    x = late(RANK + 1)
    dist.all_reduce(x, group=group)
    by_hand = kind(dist.FileStore(f"{sys.argv[2]}/by hand", 2), RANK, 2, options)
    by_hand.allreduce([x]).wait()
    assert x.item() == 6


def work_together():
    for step in (
        reductions,
        exchanges,
        pairs,
        uneven_shares,
        with_options,
        refusals,
        data_parallel,
        shared_statistics,
        from_another_tier,
    ):
        step()
        dist.barrier()
    dist.destroy_process_group()


def lose_a_rank():
    dist.barrier()
    if RANK == 1:
        os._exit(0)
    x = late(1)
    with pytest.raises(RuntimeError, match=r"(?i)connection|peer|socket"):
        dist.all_reduce(x)
    with pytest.raises(RuntimeError, match="hccl"):
        x.item()
    assert late(4).item() == 4


dist.init_process_group("hccl", f"file://{sys.argv[2]}/store", rank=RANK, world_size=2)
globals()[sys.argv[1]]()
print("rank done")
