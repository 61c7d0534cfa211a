import gc
import sys
import warnings

import pytest
import torch

import torch_cairn
import triton_cairn
from redis_server import Server

pytest.register_assert_rewrite("support")


def pytest_collection_modifyitems(items):
    """A tensor that outlives its test may be spilled by a later one, and keeps the pager on."""
    items.sort(key=lambda item: item.get_closest_marker("before_placement") is None)


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAIRN_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture(autouse=True)
def clean_device():
    """Every test starts seeded and in mode 1, and must leave no error on any stream."""
    torch.manual_seed(0)
    torch.npu.set_task_queue_enable(1)
    yield
    torch.npu.synchronize()


@pytest.fixture(params=[0, 1, 2], ids="mode{}".format)
def mode(request):
    torch.npu.set_task_queue_enable(request.param)
    return request.param


@pytest.fixture(scope="session")
def transformers():
    """As it is without torch_npu, which would make npu its default device."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch_npu", None)
        import transformers

        assert not transformers.utils.is_torch_npu_available()
        yield transformers


@pytest.fixture(autouse=True)
def visible_torch_npu(request, monkeypatch):
    """`transformers` hides it for the rest of the session, and its own tests import its parts."""
    if hasattr(request.module, "torch_npu") and "transformers" not in request.fixturenames:
        monkeypatch.setitem(sys.modules, "torch_npu", request.module.torch_npu)


@pytest.fixture
def fresh_dynamo():
    """Dynamo remembers shapes by code object, and gives up on code that it has seen too often."""
    if not torch_cairn._compile.IS_SUPPORTED:
        pytest.skip("torch.compile on npu needs a later PyTorch")
    torch.compiler.reset()


@pytest.fixture(params=["cairn", "default"], ids=["cairn", "triton"])
def either_backend(request, monkeypatch):
    """Of `torch.compile`, in this process and in those that the test starts."""
    if request.param == "default" and not triton_cairn.is_supported():
        pytest.skip("needs Triton")
    monkeypatch.setenv("TORCHINDUCTOR_NPU_BACKEND", request.param)
    return request.param


@pytest.fixture
def no_stray_reads(capfd):
    """No Triton kernel may warn that it has read out of bounds."""
    yield
    torch.npu.synchronize()
    assert "reads out of bounds" not in capfd.readouterr().err


@pytest.fixture
def placement(tmp_path):
    """Spills into the test's folder, and leaves the pager as it was."""
    module = torch.npu.placement
    gc.collect()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tmpfs")
        module.configure(spill_dir=tmp_path / "spill földer")
    yield module
    gc.collect()
    module.configure(None, spill_dir=None, disk_dir=None, peer=None, spill_to=None, budgets=None)


@pytest.fixture
def start_server(tmp_path):
    """Starts Redis servers, which end with the test."""
    servers = []

    def start(*options):
        servers.append(Server(tmp_path, *options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
