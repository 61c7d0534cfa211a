"""Overloads and arguments that only CUDA has a kernel for, written in plain ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_cairn._cuda_ops import attention, layers, linalg, products

_library = torch.library.Library("aten", "IMPL")


def _add(kernels: dict[str, Callable[..., Any]], *keys: str) -> None:
    for name, kernel in kernels.items():
        for key in keys:
            _library.impl(name, kernel, key)


def _add_before_host_call(name: str, kernel: Callable[..., Any]) -> None:
    fallback = torch.library.get_kernel(f"aten::{name}", "PrivateUse1")

    def run(keys: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
        return kernel(functools.partial(fallback.call_boxed, keys), *arguments, **options)

    _library.impl(name, run, "PrivateUse1", with_keyset=True)


def register() -> None:
    # A kernel at autograd's level is followed op by op, by autograd and by torch.compile alike.
    _add(attention.COMPOSITE | layers.COMPOSITE, "PrivateUse1", "AutogradPrivateUse1")
    for part in (attention, layers, products):
        _add(part.KERNELS, "PrivateUse1")
    for name, kernel in linalg.BEFORE_HOST_CALL.items():
        _add_before_host_call(name, kernel)
    products.register_fake_kernel()
