"""Lays tensors end to end in one, so that one op can work on them all."""

from collections.abc import Sequence

import torch


def npu_combine_tensors(
    list_of_tensor: Sequence[torch.Tensor], require_copy_value: bool = True
) -> torch.Tensor | None:
    """Each tensor becomes a part of the result, with its values or else with zeros."""
    if any(tensor is None for tensor in list_of_tensor):
        raise RuntimeError("Tensors to combine must not have `None`.")
    if len({tensor.dtype for tensor in list_of_tensor}) > 1:
        raise RuntimeError("Tensors to combine must have the same dtype.")
    devices = {tensor.device for tensor in list_of_tensor}
    if len(devices) > 1 or any(device.type != "npu" for device in devices):
        raise RuntimeError(f"Tensors to combine must be on NPU, and on one, but got {devices}.")
    sizes = [tensor.numel() for tensor in list_of_tensor]
    if sum(sizes) == 0:
        return None
    combined = list_of_tensor[0].new_zeros(sum(sizes))
    for tensor, part in zip(list_of_tensor, combined.split(sizes), strict=True):
        if require_copy_value:
            part.view(tensor.shape).copy_(tensor.detach())
        tensor.data = part.view(tensor.shape)
    return combined


def get_part_combined_tensor(
    combined_tensor: torch.Tensor | None, index: int, size: int
) -> torch.Tensor | None:
    if combined_tensor is None or size == 0:
        return None
    return combined_tensor.narrow(0, index, size)


def is_combined_tensor_valid(
    combined_tensor: torch.Tensor | None, list_of_tensor: Sequence[torch.Tensor | None]
) -> bool:
    """Whether each tensor still lies in it."""
    start = 0 if combined_tensor is None else combined_tensor.data_ptr()
    size = 0 if combined_tensor is None else combined_tensor.nbytes
    return all(own is not None and 0 <= own.data_ptr() - start < size for own in list_of_tensor)
