"""The one method of a storage that PyTorch runs on its bare address, whatever its device."""

import torch

_byteswap = torch.UntypedStorage._byteswap

# What is swapped at once, so that the copy stays small under a RAM budget.
_SLICE_BYTES = 1 << 20


def _byteswap_with_ops(self: torch.UntypedStorage, size: int) -> None:
    if self.device.type != "npu":
        _byteswap(self, size)
        return
    if size not in (1, 2, 4, 8) or self.nbytes() % size != 0:
        raise RuntimeError(f"Cannot swap {self.nbytes()} bytes in elements of {size} bytes")
    if size > 1:
        whole = torch.empty(0, dtype=torch.uint8, device=self.device).set_(self)
        for elements in whole.view(-1, size).split(_SLICE_BYTES // size):
            elements.copy_(elements.flip(1))


def register() -> None:
    torch.UntypedStorage._byteswap = _byteswap_with_ops  # type: ignore[method-assign,assignment]
