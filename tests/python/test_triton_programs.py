"""Random Triton kernels give what NumPy does."""

import os

import pytest

from triton_programs import check


@pytest.mark.parametrize("seed", range(300 if os.environ.get("CAIRN_TEST_SOAK") else 6))
def test_a_random_kernel_agrees_with_numpy(seed, tmp_path):
    check(seed, tmp_path)
