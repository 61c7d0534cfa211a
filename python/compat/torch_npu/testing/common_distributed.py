"""For tests with a rank on each of several devices, which ASCEND_RT_VISIBLE_DEVICES provides."""

import contextlib
import functools
import os
import unittest
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import distributed

from torch_cairn import npu

Method = Callable[..., Any]


class TestSkip(NamedTuple):
    exit_code: int
    message: str


TEST_SKIPS = {
    "multi-npu": TestSkip(75, "Multi-NPU condition not satisfied"),
    **{f"multi-npu-{n}": TestSkip(75, f"Need at least {n} ASCEND devices") for n in range(1, 9)},
    "hccl": TestSkip(76, "The hccl backend is not available"),
    "known_issues": TestSkip(77, "Known not to work"),
}


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Method], Method]:
    """Counts the devices when the test runs, since its file may still change them."""

    def decorate(test: Method) -> Method:
        @functools.wraps(test)
        def run(*args: Any, **kwargs: Any) -> Any:
            if npu.device_count() < max(npu_number_needed, 1):
                raise unittest.SkipTest(
                    f"Needs {npu_number_needed} devices; list them in ASCEND_RT_VISIBLE_DEVICES"
                )
            return test(*args, **kwargs)

        return run

    return decorate


def init_pg(
    backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://"
) -> None:
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"Backend {backend} not supported!")
    if backend == "hccl":
        if npu.device_count() < world_size:
            raise RuntimeError(f"Need at least {world_size} ASCEND devices")
        npu.set_device(rank)
    distributed.init_process_group(backend, f"file://{file_name}", rank=rank, world_size=world_size)


def with_comms(func: Method | None) -> Method:
    """Runs a method of PyTorch's DTensorTestBase in a group: on the CPU, if devices are too few."""
    if func is None:
        raise RuntimeError("Test function is None.")

    @functools.wraps(func)
    def run(self: Any, *args: Any, **kwargs: Any) -> None:
        on_npu = npu.device_count() >= self.world_size
        with contextlib.suppress(AttributeError):  # a property, which chooses by the same rule
            self.device_type = "npu" if on_npu else "cpu"
        init_pg("hccl" if on_npu else "gloo", self.world_size, self.rank, self.file_name)
        npu.manual_seed(0)
        func(self, *args, **kwargs)
        self.destroy_pg()

    return run


def _reset_dynamo() -> None:
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


@contextlib.contextmanager
def _dynamo_dist_per_rank_init(rank: int, world_size: int, init_pg_: bool = True) -> Iterator[None]:
    npu.set_device(rank)
    os.environ.setdefault("MASTER_ADDR", "localhost")
    os.environ.setdefault("MASTER_PORT", "6789")
    with contextlib.ExitStack() as stack:
        if init_pg_:
            distributed.init_process_group("hccl", rank=rank, world_size=world_size)
            stack.callback(distributed.destroy_process_group)
        _reset_dynamo()
        stack.callback(_reset_dynamo)
        yield
