"""Users' pools, snapshots, summaries and pinned memory's cache."""

import gc
import pickle
import threading

import pytest
import torch

from support import captured

npu = torch.npu
MIB = 1 << 20


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="npu")


def segment_of(tensor):
    (found,) = [
        own
        for own in npu.memory_snapshot()
        if 0 <= tensor.data_ptr() - own["address"] < own["total_size"]
    ]
    return found


def block_of(address):
    blocks = [block for segment in npu.memory_snapshot() for block in segment["blocks"]]
    return next(block for block in blocks if block["address"] == address)


@pytest.mark.parametrize("size", [1000, 3 * MIB])
def test_a_pool_reuses_only_its_own_memory(size):
    pool, outside = npu.MemPool(), empty(size).data_ptr()
    with npu.use_mem_pool(pool):
        inside = empty(size).data_ptr()
        assert pool.use_count() == 2
    assert inside != outside
    assert segment_of(empty(size))["segment_pool_id"] == (0, 0)
    with npu.use_mem_pool(pool):
        assert empty(size).data_ptr() == inside
    assert (len(pool.snapshot()), pool.use_count()) == (1, 1)


def test_pools_nest_and_belong_to_a_thread_and_keep_streams_apart():
    outer, inner, side, made = npu.MemPool(), npu.MemPool(), npu.Stream(), []
    with npu.use_mem_pool(outer):
        with pytest.raises(KeyError), npu.use_mem_pool(inner):  # noqa: PT012
            made.append(empty(8))
            raise KeyError
        made.append(empty(8))
        with npu.stream(side):
            made.append(empty(8))
        thread = threading.Thread(target=lambda: made.append(empty(8)))
        thread.start()
        thread.join()
    usual = npu.current_stream().npu_stream
    assert [(own["segment_pool_id"], own["stream"]) for own in map(segment_of, made)] == [
        (inner.id, usual),
        (outer.id, usual),
        (outer.id, side.npu_stream),
        ((0, 0), usual),
    ]


def test_tensors_outlive_their_pool_whose_idle_memory_goes_back():
    pool = npu.MemPool()
    with npu.use_mem_pool(pool):
        kept = torch.arange(5, device="npu") * 2
        empty(30 * MIB)
    number, before = pool.id, npu.memory_reserved()
    del pool
    assert npu.memory_reserved() <= before - 30 * MIB
    assert kept.tolist() == [0, 2, 4, 6, 8]
    del kept
    npu.empty_cache()
    assert npu.memory_snapshot(number) == []


def test_a_snapshot_adds_up_to_the_statistics(tmp_path):
    gc.collect()
    pool, x = npu.MemPool(), torch.ones(300, device="npu")
    graph, out = captured(lambda: x + 1, pool=pool.id)
    assert segment_of(out)["segment_pool_id"] == graph.pool() == pool.id
    block = block_of(x.data_ptr())
    assert (block["state"], block["requested_size"], block["size"]) == (
        "active_allocated",
        1200,
        1536,
    )
    npu.empty_cache()
    npu.memory._dump_snapshot(tmp_path / "snapshot")
    segments, stats = (
        pickle.loads((tmp_path / "snapshot").read_bytes())["segments"],
        npu.memory_stats(),
    )
    for key, gauge in (("total", "reserved"), ("allocated", "allocated"), ("active", "active")):
        assert sum(own[f"{key}_size"] for own in segments) == stats[f"{gauge}_bytes.all.current"]
    for segment in segments:
        ends = [block["address"] + block["size"] for block in segment["blocks"]]
        assert [block["address"] for block in segment["blocks"]] == [segment["address"], *ends[:-1]]


def test_the_summary_shows_the_statistics():
    kept = empty(5 * MIB)
    rows = [
        [cell.strip() for cell in line.split("|")] for line in npu.memory_summary().splitlines()
    ]
    current = {row[1]: row[2] for row in rows}
    number, unit = current["Allocated memory"].split()
    assert int(number) == npu.memory_allocated() >> {"KiB": 10, "MiB": 20}[unit]
    counted = npu.memory_stats_as_nested_dict(kept.device)["allocation"]["all"]["current"]
    assert int(current["Allocations"]) == counted


def test_emptying_the_hosts_cache_frees_only_idle_pinned_memory():
    npu.host_empty_cache()
    before = npu.host_memory_stats()
    kept = torch.ones(9).pin_memory()
    torch.empty(40 * MIB, dtype=torch.uint8, pin_memory=True)
    empty(3 * MIB)
    cached, reserved = npu.host_memory_stats()["allocated_bytes.current"], npu.memory_reserved()
    npu.host_empty_cache()
    after = npu.host_memory_stats()
    assert after["allocated_bytes.current"] == cached - 40 * MIB
    assert after["active_requests.current"] == before["active_requests.current"] + 1
    assert (npu.memory_reserved(), kept.sum().item()) == (reserved, 9)


def test_raw_blocks_count_until_they_are_deleted():
    address = npu.caching_allocator_alloc(700, stream=npu.current_stream().npu_stream)
    assert block_of(address)["requested_size"] == 700
    before = npu.memory_allocated()
    npu.caching_allocator_delete(address)
    assert npu.memory_allocated() == before - 1024
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        npu.caching_allocator_delete(address)


def test_other_allocators_are_refused():
    for call in (
        lambda: npu.MemPool(object()),
        lambda: npu.NPUPluggableAllocator("a.so", "a", "b"),
    ):
        with pytest.raises(NotImplementedError, match="no pluggable allocators"):
            call()
