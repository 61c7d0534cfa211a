"""Quantises one weight."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_cairn import npu
from torch_cairn._quantization.formats import PANEL, Format, packed_shape
from torch_cairn._quantization.weight import KERNEL_DTYPES, QuantizedWeight

# The values of a band: few enough that the heap keeps little, and enough to share among threads.
BAND = 1 << 19


def check_finite(name: str, values: Tensor) -> None:
    if values.is_meta or values.numel() == 0:
        return
    values = values.detach()
    ends = torch.stack([values.amin(), values.amax()]).cpu().float()  # a mask would take memory
    if not ends.isfinite().all():
        kind = "NaN" if ends.isnan().any() else "an infinity, or a value beyond float32"
        raise ValueError(f"cannot quantise {name}: it holds {kind}")


def _empty(
    shape: Sequence[int], format: Format, transposed: bool, dtype: torch.dtype, device: torch.device
) -> QuantizedWeight:
    rows, columns = (shape[-1], shape[-2]) if transposed else shape[-2:]
    size = *shape[:-2], *packed_shape(format, rows, columns)
    packed = torch.empty(size, dtype=torch.uint8, device=device)
    return QuantizedWeight(packed, format, rows, columns, dtype, transposed)


def pack_in_bands(
    read: Callable[[tuple[int | slice, ...]], Tensor],
    shape: Sequence[int],
    format: Format,
    transposed: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> QuantizedWeight:
    """`read(index)` gives that part of the float weight.

    It waits for the device, so that a failure is raised while the caller still has that weight.
    """
    weight = _empty(shape, format, transposed, dtype, device)
    if weight.packed.is_meta:
        return weight
    panels = max(1, BAND // (PANEL * weight.columns))
    for expert in [(own,) for own in range(shape[0])] if len(shape) == 3 else [()]:
        for first in range(0, weight.packed.shape[-2], panels):
            rows = slice(first * PANEL, min((first + panels) * PANEL, weight.rows))
            band = read((*expert, slice(None), rows)).T if transposed else read((*expert, rows))
            band = band if band.dtype in KERNEL_DTYPES else band.float()
            target = weight.packed[(*expert, slice(first, first + panels))]
            target.copy_(torch.ops.cairn.quantize(band, format))
    if device.type == "npu":
        npu.current_stream(device).synchronize()
    return weight


def pack(values: Tensor, format: Format, transposed: bool) -> QuantizedWeight:
    """The values must be finite."""
    read = values.detach().__getitem__
    return pack_in_bands(read, values.shape, format, transposed, values.dtype, values.device)
