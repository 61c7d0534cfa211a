"""The "hccl" backend of `torch.distributed`, which is Gloo on the device's memory."""

from typing import Any

from torch import distributed

from torch_cairn import _C


def _create(group: Any, options: object) -> Any:
    if options is not None:
        raise NotImplementedError("Cairn's hccl backend takes no pg_options")
    return _C.over_gloo(
        distributed.ProcessGroupGloo(group.store, group.group_rank, group.group_size, group.timeout)
    )


def is_hccl_available() -> bool:
    return distributed.is_available() and distributed.is_gloo_available()


def register() -> None:
    vars(distributed)["is_hccl_available"] = is_hccl_available
    if is_hccl_available():
        distributed.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
