"""Conversions to and from 8-bit floats, which must give the CPU's bits."""

import pytest
import torch

from support import FLOATS, assert_same_bits, no_host_calls, on_npu

FORMATS = [
    getattr(torch, f"float8_{name}")
    for name in ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"]
]
CODES = torch.arange(256).byte()


def assert_same_bytes(x, dtype):
    placed = on_npu(x)
    with no_host_calls():
        results = placed.to(dtype).cpu(), x.to("npu", dtype).cpu(), placed.to("cpu", dtype)
    for result in results:
        assert torch.equal(*(y.contiguous().view(torch.uint8) for y in (result, x.to(dtype))))


@pytest.mark.parametrize("dtype", FORMATS)
def test_every_code_is_decoded(dtype):
    codes = CODES.view(dtype).view(16, 16).t()
    for target in (torch.float32, torch.bool, *FORMATS):
        assert_same_bytes(codes, target)
    with no_host_calls():
        for target in FLOATS:
            assert_same_bits(codes.npu().to(target), codes.to(target))


@pytest.mark.parametrize("dtype", FORMATS)
def test_values_round_to_the_cpus_codes(dtype):
    """Every tie is a bfloat16, so its neighbours in float32 are among these."""
    halves = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    bits = (halves[:, None] << 16) + torch.tensor([-1, 0, 1], dtype=torch.int32)
    assert_same_bytes(bits.view(torch.float32), dtype)
    for source in (torch.bfloat16, torch.float16):
        assert_same_bytes(halves.short().view(source), dtype)
    for x in (torch.randn(9, 11).double().t() * 99, torch.arange(-500, 500), torch.ones(0)):
        assert_same_bytes(x, dtype)
