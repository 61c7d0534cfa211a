"""Lets Python find Cairn's `torch_npu`, but only where it finds no other.

The package is installed inside this one, so it can overwrite nothing of Huawei's, and pip never
takes either for the other. A .pth file imports this module, which therefore imports little.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from importlib.metadata import Distribution, DistributionFinder


class _LastResort:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch_npu":
            return None
        return PathFinder.find_spec(name, [os.path.dirname(__file__)])

    @staticmethod
    def find_distributions(context: "DistributionFinder.Context") -> "Iterable[Distribution]":
        """Libraries ask for the version of `torch_npu` by name, to see whether it is there."""
        if (context.name or "").lower().replace("-", "_") != "torch_npu":
            return []
        from importlib.metadata import distributions

        return distributions(name="torch-npu-cairn")


sys.meta_path.append(_LastResort)
