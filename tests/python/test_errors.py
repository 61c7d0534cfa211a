"""Bad input raises what the CPU raises, and the device works afterwards."""

import pytest
import torch
from torch.nn import functional as F

AT_THE_CALL = {
    "shapes": lambda x: x + x[:, :2],
    "in_place_shape": lambda x: x[0].add_(x),
    "in_place_dtype": lambda x: x.long().add_(0.5),
    "overlap": lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
    "expanded_output": lambda x: x[:1].expand(3, 4).add_(1),
    "bool_subtraction": lambda x: x.bool() - x.bool(),
    "matmul_shapes": lambda x: x @ x,
    "matmul_dtypes": lambda x: x @ x.t().double(),
    "dimension": lambda x: x.sum(2),
    "repeated_dimension": lambda x: x.sum((0, 0)),
    "empty_max": lambda x: x[:0].amax(0),
    "integer_mean": lambda x: x.long().mean(),
    "float_index": lambda x: x[x[0]],
    "topk": lambda x: x.topk(5),
    "cat": lambda x: torch.cat([x, x.t()]),
    "fill_overflow": lambda x: x.half().fill_(1e9),
    "negative_size": lambda x: x.new_empty(-1),
    "uniform_range": lambda x: x.uniform_(1, 0),
    "too_many_samples": lambda x: x.multinomial(5),
    "norm_shape": lambda x: F.layer_norm(x, (3,)),
    "copy_shape": lambda x: x.copy_(x.t().clone()),
    "out_after_bad_shapes": lambda x: torch.add(x + 1, x.t() + 1, out=x),
    "out_is_the_source": lambda x: torch.scatter(x * 0, 0, x.long(), x, out=x),
    "item": lambda x: x.item(),
}


@pytest.mark.parametrize("name", AT_THE_CALL)
def test_the_cpus_error_is_raised_and_nothing_is_lost(name, mode):
    x = torch.rand(3, 4)
    placed = x.npu()
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        AT_THE_CALL[name](x)
    with pytest.raises(expected.type) as actual:
        AT_THE_CALL[name](placed)
    assert str(actual.value) == str(expected.value)
    assert torch.equal(placed.cpu(), x)


@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.mm,
        torch.igamma,
        torch.Tensor.add_,
        lambda a, b: torch.cat([a, b]),
        torch.copysign,
    ],
)
def test_devices_do_not_mix(mix):
    for pair in [("npu", "cpu"), ("cpu", "npu")]:
        with pytest.raises(RuntimeError, match="same device"):
            mix(*(torch.eye(2, device=device) for device in pair))


def test_there_is_one_device():
    for use in (lambda: torch.ones(1, device="npu:1"), lambda: torch.npu.set_device(1)):
        with pytest.raises(RuntimeError, match="Invalid device npu:1"):
            use()
    with pytest.raises(ValueError, match="Expected an npu device"):
        torch.npu.synchronize("cpu")


WHEN_RUN = {
    "embedding": (lambda x, i: F.embedding(i, x), IndexError, "aten::embedding: index 9"),
    "gather": (lambda x, i: x.gather(1, i[None]), IndexError, "aten::gather: index 9"),
    "target": (lambda x, i: F.nll_loss(x, i, reduction="none"), IndexError, "nll_loss"),
    "divide": (lambda x, i: i // i, RuntimeError, "ZeroDivisionError"),
    "weights": (lambda x, i: (-x).multinomial(1), RuntimeError, "element < 0"),
}


@pytest.mark.parametrize("name", WHEN_RUN)
def test_a_bad_value_is_reported_once(name, mode):
    function, kind, text = WHEN_RUN[name]
    x, index = torch.ones(2, 3, device="npu"), torch.tensor([0, 9], device="npu")
    with pytest.raises(kind, match=text) as raised:
        function(x, index).cpu()
    assert ("ASCEND_LAUNCH_BLOCKING=1" in str(raised.value)) == (mode > 0)
    assert (x + 1).sum().item() == 12


@pytest.mark.parametrize("read", ["cpu", "tolist", "i0", "__repr__", "nonzero", "__deepcopy__"])
def test_a_failed_ops_output_cannot_be_read_until_it_is_overwritten(read):
    failed = torch.ones(3, device="npu")[torch.tensor([5], device="npu")]
    with pytest.raises(IndexError):
        torch.npu.synchronize()
    derived = failed * 2
    for tensor in (failed, derived, derived.view(1, 1)):
        with pytest.raises(RuntimeError, match=r"invalid until it is overwritten.*index 5"):
            tensor.__deepcopy__({}).cpu() if read == "__deepcopy__" else getattr(tensor, read)()
    with pytest.raises(RuntimeError, match="invalid"):
        derived.item()
    torch.special.i1(torch.zeros(1, device="npu"), out=derived)
    failed.fill_(4)
    assert (failed.item(), derived.item()) == (4, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_failed_slice_spoils_only_itself(dtype):
    cache = torch.zeros(3, 5, 4, device="npu", dtype=dtype)
    failed = cache[0][torch.tensor([0, 1, 5], device="npu")]
    with pytest.raises(IndexError):
        torch.npu.synchronize()
    cache[:, 2] = failed
    cache[:, 3:] += 1
    with pytest.raises(RuntimeError, match="invalid"):
        cache.cpu()
    cache[:, 2] = cache[:, 3] * 2
    assert cache.sum().item() == 3 * 4 * (2 + 2)


def test_a_bad_index_in_mode_0_leaves_the_target_as_it_was():
    torch.npu.set_task_queue_enable(0)
    x = torch.zeros(3, device="npu")
    with pytest.raises(IndexError):
        x[torch.tensor([0, 9])] = 1
    assert x.tolist() == [0, 0, 0]


def test_a_half_done_host_call_is_invalid():
    x = torch.zeros(3, device="npu")
    with pytest.raises(IndexError):
        x.index_fill_(0, torch.tensor([0, 9], device="npu"), 5)
    with pytest.raises(RuntimeError, match="aten::index_fill_"):
        x.cpu()


def test_a_failed_host_calls_output_is_invalid():
    out = torch.zeros(2, device="npu")
    with pytest.raises(IndexError):
        torch.take(out + 1, torch.tensor([0, 7], device="npu"), out=out)
    with pytest.raises(RuntimeError, match="aten::take"):
        out.cpu()


def test_running_out_of_memory_loses_nothing(mode):
    kept = torch.arange(1000, device="npu")
    torch.npu.empty_cache()
    _, total = torch.npu.mem_get_info()
    torch.npu.set_per_process_memory_fraction((torch.npu.memory_reserved() + (8 << 20)) / total)
    try:
        for grow in (kept.new_empty, kept.resize_, lambda n: kept[:1].expand(n).i0()):
            with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
                grow(1 << 27)
    finally:
        torch.npu.set_per_process_memory_fraction(1.0)
    assert torch.equal(kept.cpu(), torch.arange(1000))
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 50, device="npu")
