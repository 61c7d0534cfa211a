"""The "hccl" backend of `torch.distributed`, which is Gloo on the device's memory."""

from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from torch_cairn import _C, _ignored

_TIMEOUT = timedelta(minutes=30)


class _HcclBackends(type):
    def __instancecheck__(cls, instance: object) -> bool:
        backend: Any = torch._C._distributed_c10d.Backend
        return isinstance(instance, backend) and instance.name() == "hccl"


class ProcessGroupHCCL(metaclass=_HcclBackends):
    """Makes a backend, for code that builds its own process groups."""

    class Options:
        """What tunes a card's communicators. None of it changes a collective's result."""

        backend = "hccl"

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.hccl_config: dict[str, Any] = {}
            self.global_ranks_in_group: list[int] = []
            self.group_id = ""
            self._timeout = _TIMEOUT

    def __new__(cls, store: Any, rank: int, size: int, options: Any = _TIMEOUT) -> Any:
        """`options` may be only a timeout."""
        if isinstance(options, timedelta):
            return _over_gloo(store, rank, size, options, None)
        return _over_gloo(store, rank, size, getattr(options, "_timeout", _TIMEOUT), options)


def _over_gloo(store: Any, rank: int, size: int, timeout: timedelta, options: object) -> Any:
    _ignored.check_environment()
    if isinstance(options, ProcessGroupHCCL.Options):
        for key in options.hccl_config:
            _ignored.say_once(f"hccl_config[{key!r}]", "its collectives run on Gloo")
        if options.is_high_priority_stream:
            _ignored.say_once("is_high_priority_stream", "all its streams have one priority")
    elif options is not None:
        raise NotImplementedError(
            f"Cairn's hccl backend takes ProcessGroupHCCL.Options as pg_options, not {options!r}"
        )
    return _C.over_gloo(distributed.ProcessGroupGloo(store, rank, size, timeout))


def _create(group: Any, options: object) -> Any:
    return _over_gloo(group.store, group.group_rank, group.group_size, group.timeout, options)


def is_hccl_available() -> bool:
    return distributed.is_available() and distributed.is_gloo_available()


def register() -> None:
    vars(distributed)["is_hccl_available"] = is_hccl_available
    if is_hccl_available():
        vars(distributed)["ProcessGroupHCCL"] = ProcessGroupHCCL
        distributed.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
