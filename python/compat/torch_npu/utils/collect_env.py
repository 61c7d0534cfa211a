"""The versions that bug reports and feature checks ask for."""

import torch

__all__ = ["get_cann_version", "get_torch_npu_version"]


def get_cann_version() -> str:
    return str(vars(torch.version)["cann"])


def get_torch_npu_version() -> str:
    """torch_npu's releases are numbered after the PyTorch that they work with."""
    return torch.__version__.partition("+")[0] + "+cairn"
