"""Print what the build needs to know about the installed PyTorch, as a CMake list."""

from pathlib import Path

import torch

root = Path(torch.__file__).parent
prefix = root.parents[3]  # <prefix>/lib/python3.x/site-packages/torch
print(torch.__version__, int(torch.compiled_with_cxx11_abi()), root, prefix, sep=";")
