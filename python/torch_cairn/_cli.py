"""The `cairn` command, which is a C program that ships beside the extension module."""

import os
import sys
from pathlib import Path

from torch_cairn import _C


def main() -> None:
    program = Path(_C.__file__).with_name("cairn")
    os.execv(program, ["cairn", *sys.argv[1:]])
