"""A build works with the one PyTorch release that it was made for, so its wheel asks for that."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    return {"dependencies": [f"torch=={version('torch').partition('+')[0]}", "tqdm>=4.66"]}
