"""A card's storage formats. Here a format is a tag on a storage, and moves no byte."""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from torch_npu._missing import refuse_given
from torch_npu._ops.library import operator
from torch_npu._ops.programs import is_transformed


class Format(IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


# A card stores these in row-major order, so it casts between them without a copy.
_BASE_FORMATS = (Format.NCHW, Format.NHWC, Format.ND, Format.NCDHW)

# A storage's Python object, with its attributes, lives as long as the storage.
_TAG = "_npu_format"


def _default_format(rank: int) -> Format:
    return {4: Format.NCHW, 5: Format.NCDHW}.get(rank, Format.ND)


def _requested(acl_format: int, tensor: Tensor) -> Format:
    if acl_format not in list(Format):
        raise RuntimeError(f"{acl_format} is not a format: torch_npu.Format lists them")
    if acl_format == Format.UNDEFINED:
        return get_npu_format(tensor)
    if acl_format == Format.FRACTAL_NZ and tensor.dim() < 2:
        return Format.ND
    return Format(acl_format)


def _tagged(tensor: Tensor, tag: Format) -> Tensor:
    setattr(tensor.untyped_storage(), _TAG, tag)
    return tensor


def _is_traced() -> bool:
    """A traced tensor has no storage to tag."""
    return torch.compiler.is_compiling() or is_transformed()


@operator("(Tensor self) -> int")
@_disable_dynamo
def get_npu_format(self: Tensor) -> Format:
    """What the tensor's storage was cast to, or else the format for its rank."""
    whole = self if self._base is None else self._base
    return getattr(self.untyped_storage(), _TAG, _default_format(whole.dim()))


# The two dtypes say how a card would pack the elements.
_PACKING = "int? customize_dtype=None, int? input_dtype=None"


@operator(f"(Tensor self, int acl_format, {_PACKING}) -> Tensor")
@operator(f".Tensor(Tensor self, Tensor dst, {_PACKING}) -> Tensor")
def npu_format_cast(
    self: Tensor,
    acl_format: int | Tensor,
    customize_dtype: int | torch.dtype | None = None,
    input_dtype: int | torch.dtype | None = None,
) -> Tensor:
    """The same values in a format, or in another tensor's. It copies where a card would."""
    if _is_traced():
        return self.clone()
    if isinstance(acl_format, Tensor):
        acl_format = get_npu_format(acl_format)
    old, new = get_npu_format(self), _requested(acl_format, self)
    is_in_place = old == new or (old in _BASE_FORMATS and new in _BASE_FORMATS)
    return _tagged(self if is_in_place else self.clone(), new)


@operator(f".acl_format(Tensor(a!) self, int acl_format, {_PACKING}) -> Tensor(a!)")
@operator(f"(Tensor(a!) self, Tensor src, {_PACKING}) -> Tensor(a!)")
def npu_format_cast_(
    self: Tensor,
    acl_format: int | Tensor,
    customize_dtype: int | torch.dtype | None = None,
    input_dtype: int | torch.dtype | None = None,
) -> Tensor:
    """Changes the tensor's format. Given a tensor, it takes that one's values and keeps its own."""
    if isinstance(acl_format, Tensor):
        return self.copy_(acl_format)
    return self if _is_traced() else _tagged(self, _requested(acl_format, self))


@operator(
    "(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
    "bool? pin_memory=None, int acl_format=2, int? base_addr_aligned_kb=None) -> Tensor"
)
def empty_with_format(
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | int | None = None,
    pin_memory: bool | None = None,
    acl_format: int = 2,
    base_addr_aligned_kb: int | None = None,
) -> Tensor:
    """`torch.empty`, on npu by default. A base format gives way to one that fits the rank."""
    refuse_given("empty_with_format", base_addr_aligned_kb=base_addr_aligned_kb)
    device = "npu" if device is None else device
    tensor = torch.empty(size, dtype=dtype, layout=layout, device=device, pin_memory=pin_memory)
    if _is_traced():
        return tensor
    tag, rank = _requested(acl_format, tensor), tensor.dim()
    if tag in (Format.ND, Format.NCHW) or (tag == Format.NCDHW and rank != 5):
        tag = Format.NCHW if rank == 4 else Format.ND
    return _tagged(tensor, tag)
