"""Exact int8 products, against int64 ones on the CPU."""

import pytest
import torch

from support import captured, no_host_calls


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def assert_is_product(actual, a, b):
    expected = (a.cpu().long() @ b.cpu().long()).int()
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "sizes", [(1, 70, 33), (5, 0, 3), (0, 4, 3), (40, 1701, 70), (2, 1701, 531)]
)
def test_int_mm_is_native_and_exact(sizes):
    rows, depth, columns = sizes
    a = int8(rows, depth).npu()
    weights = [int8(depth, columns).npu(), int8(columns, depth).npu().T]
    for b in (*weights, int8(depth, 1).npu().expand(-1, columns)):
        out = torch.empty(rows, columns, dtype=torch.int32, device="npu")
        with no_host_calls():
            result = torch._int_mm(a, b)
            assert torch._int_mm(a, b, out=out) is out
        assert_is_product(result, a, b)
        assert_is_product(out, a, b)


def test_a_row_times_a_row_major_weight_is_exact_beyond_float32():
    a, b = torch.full((1, 4099), -127).char(), int8(4099, 1030) | -125
    assert_is_product(torch._int_mm(a.npu(), b.npu()), a, b)


def test_int_mm_replays_with_its_scales_as_an_epilogue():
    a, b, scales = int8(30, 100).npu(), int8(100, 80).npu(), torch.rand(80).npu()
    graph, result = captured(lambda: torch._int_mm(a, b) * scales)
    a.copy_(int8(30, 100))
    graph.replay()
    expected = (a.cpu().long() @ b.cpu().long()) * scales.cpu()
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0)


def test_other_products_of_integers_stay_as_on_the_cpu():
    a, b = int8(3, 40), int8(40, 5)
    assert torch.equal((a.npu() @ b.npu()).cpu(), a @ b)
    assert_is_product(torch._int_mm(a.byte().npu(), b.npu()), a.byte(), b)
    with pytest.raises(RuntimeError, match="size"):
        torch._int_mm(a.npu(), a.npu())
    with pytest.raises(RuntimeError, match="dtype"):
        torch._int_mm(a.npu(), b.npu(), out=torch.empty(3, 5, device="npu"))
