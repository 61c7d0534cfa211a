"""torch_npu.testing, as tests written for a card use it."""

import io
import unittest
import warnings
from collections import OrderedDict
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import torch_npu
from torch_npu.testing import common_distributed, common_utils, decorator, testcase

CASE = testcase.TestCase()


def failing_unless(passes):
    return nullcontext() if passes else pytest.raises(AssertionError)


def off_by(error, count, size=20_000, dtype=torch.float32):
    """Ones, of which `count` are wrong."""
    wrong = torch.ones(size, dtype=dtype)
    wrong[:count] += error
    return wrong.npu(), torch.ones(size, dtype=dtype)


@pytest.mark.parametrize(
    ("make", "passes"),
    [
        (lambda: off_by(0.5, 2), True),
        (lambda: off_by(0.5, 3), False),
        (lambda: off_by(5e-5, 20_000), True),
        (lambda: off_by(0.5, 20, dtype=torch.float16), True),
        (lambda: off_by(0.5, 21, dtype=torch.float16), False),
        (lambda: off_by(0.5, 1, dtype=torch.bfloat16), False),
        (lambda: off_by(torch.nan, 1), False),
        (lambda: off_by(torch.inf, 1, size=2), False),
        (lambda: off_by(1, 1, size=2, dtype=torch.int32), False),
        (lambda: (torch.arange(20_000) > 0, torch.ones(20_000).bool()), False),
        (lambda: (np.float32([np.nan, np.inf, 0]),) * 2, True),
        (lambda: (np.ones(2, np.float32), np.ones(2)), False),
        (lambda: (np.ones(2), np.ones((1, 2))), False),
        (lambda: (torch.ones(2).half().npu(), [1, 1]), True),
        (lambda: ((1.0, [torch.Size([2])]), [1.00001, [(2,)]]), True),
    ],
)
def test_a_few_elements_may_exceed_the_relative_tolerance(make, passes):
    with failing_unless(passes):
        CASE.assertRtolEqual(*make())


@pytest.mark.parametrize(
    ("make", "options", "passes"),
    [
        (lambda: (torch.tensor([0.1]).half().npu(), torch.tensor([0.1])), {}, True),
        (lambda: (torch.tensor([0.1]).half(), torch.tensor([0.1])), {}, False),
        (lambda: (torch.ones(1), torch.ones(1).double()), {"exact_dtype": True}, False),
        (lambda: (torch.eye(2).npu(), [torch.eye(2)[0], (0, 1)]), {}, True),
        (lambda: (torch.eye(2).to_sparse(), torch.eye(2).to_sparse() * 2), {}, False),
        (lambda: (torch.ones(1).npu(), np.True_), {}, True),
        (lambda: (range(2), {0: 0, 1: 1.000001}.values()), {}, True),
        (lambda: (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)), {}, False),
        (lambda: (2**70, 2**70 + 1), {}, False),
        (lambda: (float("inf"), float("inf")), {"allow_inf": True}, True),
        (lambda: (float("nan"), 1.0), {}, False),
        (lambda: ({1, 9}, {9, 1}), {}, True),
        (lambda: (["ab", None], ["ab", 0]), {}, False),
    ],
)
def test_values_of_every_kind_compare(make, options, passes):
    with failing_unless(passes):
        CASE.assertEqual(*make(), **options)


def test_the_other_assertions():
    def warn():
        warnings.warn("careful", stacklevel=1)

    CASE.assertRtolEqual(torch.ones(2).half(), torch.ones(2), auto_trans_dtype=True)
    CASE.assertAlmostEqual(torch.ones(2).npu(), torch.ones(2) + 0.005, 2)
    CASE.assertWarnsRegex(warn, "care")
    for context in (CASE.assertWarns(UserWarning), CASE.maybeWarnsRegex(UserWarning, "care")):
        with context:
            warn()
    for call in (
        lambda: CASE.assertWarns(list),
        lambda: CASE.assertNotWarn(warn),
        lambda: CASE.assertObjectIn([], [[]]),
        lambda: CASE.assertNotEqual(torch.ones(2).npu(), torch.ones(2)),
    ):
        with pytest.raises(AssertionError):
            call()
    sparse, indices, values = CASE.genSparseTensor((3, 2), 1, 4, is_uncoalesced=True)
    CASE.assertEqual(CASE.safeToDense(sparse), torch.zeros(3, 2).index_add(0, indices[0], values))


def test_inputs_are_the_same_on_both_devices():
    on_cpu, moved = common_utils.create_common_tensor([np.float16, 29, (16, 32)], 2, 3)
    assert (moved.dtype, torch_npu.get_npu_format(moved)) == (torch.float16, 29)
    assert on_cpu.equal(moved.cpu())
    assert 2 <= on_cpu.min() < on_cpu.max() <= 3
    assert common_utils.create_common_tensor([np.int32, -1, ()], 0, 9)[1].shape == ()
    on_cpu, moved = common_utils.create_dtype_tensor((99,), torch.int64, 0, -1, 1, no_zero=True)
    assert (moved.dtype, set(moved.tolist())) == (torch.int32, {-1, 1})
    for expected, actual in common_utils.test_2args_broadcast(torch.add):
        np.testing.assert_array_equal(actual, expected)


def test_a_frozen_generator_draws_the_same_again():
    with common_utils.freeze_rng_state():
        first = torch.rand(3)
    assert first.equal(torch.rand(3))


def test_a_marked_method_becomes_a_test_for_each_choice():
    seen = []

    @decorator.instantiate_tests
    class Tests(testcase.TestCase):
        @decorator.Dtypes(torch.half, torch.float)
        @decorator.Formats(0, 29)
        def test_op(self, device, dtype, npu_format):
            seen.append((self._testMethodName, device, dtype, npu_format))

        @common_distributed.skipIfUnsupportMultiNPU(2)
        def test_two_devices(self):
            self.fail()

        @common_utils.SkipIfNoLapack()
        @common_distributed.skipIfUnsupportMultiNPU(1)
        def test_sleep(self):
            seen.append((self.npu_device, common_utils.get_cycles_per_ms() <= 1e6))

    suite = unittest.defaultTestLoader.loadTestsFromTestCase(Tests)
    result = unittest.TextTestRunner(io.StringIO()).run(suite)
    assert (result.wasSuccessful(), len(result.skipped)) == (True, 1)
    assert seen == [
        ("test_op_float16_0", "npu", torch.half, 0),
        ("test_op_float16_29", "npu", torch.half, 29),
        ("test_op_float32_0", "npu", torch.float, 0),
        ("test_op_float32_29", "npu", torch.float, 29),
        ("npu:0", True),
    ]


@decorator.instantiate_tests
class TestUnderPytest(testcase.TestCase):
    @decorator.Dtypes(torch.half)
    def test_parameters_are_no_fixtures(self, device, dtype):
        assert (device, dtype) == ("npu", torch.half)


def test_with_comms_gives_a_method_a_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    class Rank:
        world_size, rank, file_name = 1, 0, tmp_path / "store"
        destroy_pg = staticmethod(torch.distributed.destroy_process_group)

        @common_distributed.with_comms
        def run(self):
            self.backend = torch.distributed.get_backend()

    rank = Rank()
    rank.run()
    assert (rank.device_type, rank.backend) == ("npu", "hccl")
    assert not torch.distributed.is_initialized()
