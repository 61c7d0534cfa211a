"""PyPI's liger-kernel, unchanged: its default kernels, and those that it has for Ascend."""

import importlib.util
from pathlib import Path

import pytest

import liger_checks
from support import import_triton, output_of

import_triton()
pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("liger_kernel"), reason="liger-kernel is not installed"
)


@pytest.mark.usefixtures("no_stray_reads")
@pytest.mark.parametrize("check", liger_checks.CHECKS, ids=lambda check: check.__name__)
def test_the_default_kernels(transformers, check):
    from liger_kernel import ops

    assert "_ascend" not in ops.LigerRopeFunction.__module__
    check(ops)


def test_the_ascend_kernels():
    source = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import liger_checks
        liger_checks.check_ascend()
    """
    printed = output_of(source)
    assert printed.split() == [check.__name__ for check in liger_checks.CHECKS]
