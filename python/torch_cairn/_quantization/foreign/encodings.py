"""How torch_npu's quantised ops encode their dtypes and scales."""

import torch
from torch import Tensor

INT4 = torch.quint4x2  # stands for int4 in an argument; tensors hold eight to an int32

# An `int` argument gets a dtype as its number in PyTorch. torch_npu's own are CANN's plus 256.
_NUMBERS: dict[torch.dtype, tuple[int | torch.dtype, ...]] = {
    torch.uint8: (0, 13, 260, torch.quint8),
    torch.int8: (1, 12, 258, torch.qint8),
    torch.int32: (3, 14, 259, torch.qint32),
    torch.int64: (4, 265, 266),
    torch.float16: (5, 257),
    torch.float32: (6, 256),
    torch.float64: (7, 267),
    torch.bfloat16: (15, 283),
    INT4: (16, 285),
}
_DTYPES = {name: dtype for dtype, names in _NUMBERS.items() for name in (dtype, *names)}

_SCALE_MASK = 0xFFFFE000  # a card keeps 19 bits of a float32
_OFFSET_SHIFT, _OFFSET_BITS, _MARK = 37, 9, 1 << 46

Dtype = torch.dtype | int


def dtype_in(op: str, name: str, given: Dtype | None, *known: torch.dtype) -> torch.dtype:
    """The dtype that an argument names, which must be a known one. None names the first."""
    dtype = known[0] if given is None else _DTYPES.get(given)
    if dtype is None or dtype not in known:
        raise NotImplementedError(
            f"Cairn's {op} does not take {name}={given} here, only {', '.join(map(str, known))}"
        )
    return dtype


def check_stored_as(op: str, name: str, given: Dtype | None, tensor: Tensor) -> None:
    """Such an argument says that a tensor holds another dtype, such as a microscaling one."""
    if given is not None:
        dtype_in(op, name, given, tensor.dtype, *([INT4] if tensor.dtype == torch.int32 else []))


def encode_scale(scale: Tensor, offset: Tensor | None, rounds: bool) -> Tensor:
    """An int64 for each float32 scale, with any offset in it as a small integer."""
    bits = scale.view(torch.int32).long()
    if rounds:  # to even
        bits = bits + (0xFFF + ((bits >> 13) & 1))
    words = (bits & _SCALE_MASK) | _MARK
    if offset is None:
        return words
    limit = 1 << _OFFSET_BITS - 1
    field = offset.round().clamp(-limit, limit - 1).long() & (2 * limit - 1)
    return words | (field << _OFFSET_SHIFT)


def decode_scale(scale: Tensor) -> Tensor:
    """A float scale as it is, and a view of the float32 in an int64 one."""
    if scale.dtype != torch.int64:
        return scale
    return scale.unsqueeze(-1).view(torch.float32)[..., 0]


def decode_offset(scale: Tensor) -> Tensor:
    return (scale << (64 - _OFFSET_SHIFT - _OFFSET_BITS)) >> (64 - _OFFSET_BITS)
