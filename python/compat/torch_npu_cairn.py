"""Lets Python find Cairn's `torch_npu` and `tbe`, but only where it finds no others.

They are installed inside this package, so they can overwrite nothing of Huawei's, and pip never
takes either for the other. A .pth file imports this module, which therefore imports little.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from importlib.metadata import Distribution, DistributionFinder


def _others() -> list[str]:
    return [folder for folder in sys.path if folder != os.path.dirname(__file__)]


class _LastResort:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # Beside Huawei's torch_npu, a missing tbe means that CANN is not set up, and must say so.
        if name != "torch_npu" and (name != "tbe" or PathFinder.find_spec("torch_npu", _others())):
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
