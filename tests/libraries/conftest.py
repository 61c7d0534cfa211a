import os
import sys
from pathlib import Path

import pytest
import torch

import torch_npu  # noqa: F401

# Set before a library reads them, and for the processes that the tests start too.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
sys.path.append(str(Path(__file__).parents[1] / "python"))
pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CAIRN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def clean_device():
    """Every test starts seeded, and must leave no error on any stream."""
    torch.manual_seed(0)
    yield
    torch.npu.synchronize()
