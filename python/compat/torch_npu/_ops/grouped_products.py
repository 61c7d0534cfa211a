"""The kinds of product in `npu_grouped_matmul`: of floats, of integers, and of floats by integers.

Each multiplies one group's rows, or all rows at once by groups whose ends stay on the device.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_cairn._quantization.foreign import layouts, products
from torch_npu._ops.checks import check_floats, check_shape
from torch_npu._ops.groups import RowGroups
from torch_npu._ops.integers import int8_matmul, is_tracked, scale_sums
from torch_npu._ops.programs import ops

NAME = "npu_grouped_matmul"


class PerGroup:
    """An argument with a tensor for each group, or one whose first axis is the groups, or none."""

    def __init__(self, name: str, tensors: Sequence[Tensor], count: int, is_stacked: bool) -> None:
        self.name, self.tensors, self.count = name, list(tensors), count
        self.is_stacked = len(tensors) == 1 and is_stacked
        given = tensors[0].shape[0] if self.is_stacked and tensors[0].dim() else len(tensors)
        if tensors and given != count:
            raise RuntimeError(f"{NAME} has {count} weights, but {name} is for {given} groups")

    @staticmethod
    def of_weights(tensors: Sequence[Tensor]) -> "PerGroup":
        is_stacked = len(tensors) == 1 and tensors[0].dim() == 3
        count = tensors[0].shape[0] if is_stacked else len(tensors)
        return PerGroup("weight", tensors, count, is_stacked)

    def beside(self, name: str, tensors: Sequence[Tensor] | None) -> "PerGroup":
        """Another argument for these weights."""
        is_stacked = self.is_stacked or self.count > 1
        return PerGroup(name, tensors or (), self.count, is_stacked)

    def __getitem__(self, group: int) -> Tensor:
        return self.tensors[0][group] if self.is_stacked else self.tensors[group]

    def get(self, group: int) -> Tensor | None:
        return self[group] if self.tensors else None

    def _fitted(self, rows: Tensor, width: int) -> Tensor:
        rows = rows.flatten(1) if rows.dim() > 1 else rows[:, None]
        if rows.shape[1] != 1 and rows.shape[1] != width:
            raise RuntimeError(
                f"{NAME}: {self.name} has {rows.shape[1]} values for a group of {width} columns"
            )
        return rows

    def row(self, group: int, width: int) -> Tensor | None:
        """One group's value, or its value for each column."""
        return self._fitted(self[group][None], width)[0] if self.tensors else None

    def table(self, width: int) -> Tensor | None:
        """Every group's `row`."""
        if not self.tensors:
            return None
        return self._fitted(
            self.tensors[0] if self.is_stacked else torch.stack(self.tensors), width
        )


class FloatProducts:
    def __init__(self, weight: PerGroup, bias: PerGroup) -> None:
        self.weight, self.bias = weight, bias

    def of_group(self, group: int, x: Tensor, row_scale: Tensor | None) -> Tensor:
        bias = self.bias.get(group)
        bias = None if bias is None else bias.to(x.dtype)
        return torch.nn.functional.linear(x, self.weight[group].mT, bias)

    def of_all(self, x: Tensor, row_scale: Tensor | None, ends: Tensor) -> Tensor:
        biases = [own.to(x.dtype) for own in self.bias.tensors]
        y: Tensor = ops.grouped_matmul(x, self.weight.tensors, biases, ends)
        return y


class IntegerProducts:
    """The rows are int8, and the weights int8 or int4."""

    def __init__(
        self, weight: PerGroup, bias: PerGroup, scale: PerGroup, dtype: torch.dtype
    ) -> None:
        self.weight, self.bias, self.scale, self.dtype = weight, bias, scale, dtype

    def of_group(self, group: int, x: Tensor, row_scale: Tensor | None) -> Tensor:
        sums = int8_matmul(x, layouts.unpacked_weight(NAME, self.weight[group], x.shape[-1]))
        scale, bias = self.scale.row(group, sums.shape[-1]), self.bias.row(group, sums.shape[-1])
        return scale_sums(sums, self.dtype, scale, row_scale, bias)

    def of_all(self, x: Tensor, row_scale: Tensor | None, ends: Tensor) -> Tensor:
        weights = [layouts.unpacked_weight(NAME, own, x.shape[-1]) for own in self.weight.tensors]
        sums: Tensor = ops.grouped_matmul(x, weights, [], ends)
        scale, bias = self.scale.table(sums.shape[-1]), self.bias.table(sums.shape[-1])
        if self.dtype == torch.int32 and bias is None:
            return sums
        groups = RowGroups(ends, x.shape[0])
        scale, bias = groups.spread_any(scale), groups.spread_any(bias)
        return groups.fill_rest(scale_sums(sums, self.dtype, scale, row_scale, bias))


class WeightOnlyProducts:
    """The weights are `(integer + offset) * scale`, and results are float32."""

    def __init__(self, weight: PerGroup, bias: PerGroup, scale: PerGroup, offset: PerGroup) -> None:
        if not scale.tensors:
            raise RuntimeError(f"{NAME}: floats times integer weights need an antiquant_scale")
        check_floats(NAME, *scale.tensors, *offset.tensors, *bias.tensors)
        for own, other in zip(offset.tensors, scale.tensors, strict=False):
            check_shape(NAME, "antiquant_offset", own, other.shape)
        self.weight, self.bias, self.scale, self.offset = weight, bias, scale, offset

    def _group_size(self, group: int, depth: int, width: int) -> int:
        """How many of the weight's rows share a scale."""
        shape: torch.Size = torch.atleast_2d(self.scale[group]).shape
        if len(shape) != 2 or shape[0] == 0 or depth % shape[0] or shape[1] not in (1, width):
            raise RuntimeError(
                f"{NAME}: an antiquant_scale should be [{width}], or [groups, {width}] with groups "
                f"that divide {depth}, not {list(self.scale[group].shape)}"
            )
        return depth // shape[0]

    def _dense(self, group: int, depth: int) -> Tensor:
        integers = layouts.unpacked_weight(NAME, self.weight[group], depth)
        size = self._group_size(group, depth, integers.shape[-1])
        return layouts.dequantized(integers, self.scale[group], self.offset.get(group), size)

    def of_group(self, group: int, x: Tensor, row_scale: Tensor | None) -> Tensor:
        y = (x.float() @ self._dense(group, x.shape[-1])).float()
        bias = self.bias.row(group, y.shape[-1])
        return y if bias is None else y + bias

    def _of_stack(self, x: Tensor, ends: Tensor, groups: RowGroups) -> Tensor | None:
        """Reads only the chosen experts, in place or from a packed copy, if a kernel can."""
        factors = [own for own in (self.scale, self.offset) if own.tensors]
        if is_tracked(x) or not all(own.is_stacked for own in (self.weight, *factors)):
            return None
        stack, depth = self.weight.tensors[0], x.shape[-1]
        axis = layouts.packed_axis(NAME, stack, depth)
        width = stack.shape[-1] * (8 if axis == -1 else 1)
        size = self._group_size(0, depth, width)
        if axis is None and size == depth:
            y = products.through_int8(
                x, lambda rows: ops.grouped_matmul(rows, [stack], [], 2 * ends)
            )
            offset = groups.spread_any(self.offset.table(width))
            y = y if offset is None else y + x.sum(-1, keepdim=True) * offset
            return y * groups.spread(self.scale.tensors[0].reshape(self.scale.count, -1))
        if size < depth and size % layouts.CHUNK:
            return None
        nibble_axis = None if axis is None else -1 - axis  # of a weight's transpose
        layout = layouts.Layout(8 if axis is None else 4, size + -size % layouts.CHUNK, nibble_axis)
        tables = [own.tensors[0].reshape(own.count, depth // size, -1).mT for own in factors]
        return products.per_group_linear(x, layout, (stack.mT, *tables), None, ends)

    def of_all(self, x: Tensor, row_scale: Tensor | None, ends: Tensor) -> Tensor:
        x, groups = x.float(), RowGroups(ends, x.shape[0])
        y = self._of_stack(x, ends, groups)
        if y is None:
            dense = [self._dense(group, x.shape[-1]) for group in range(self.weight.count)]
            y = ops.grouped_matmul(x, dense, [], ends)
        bias = groups.spread_any(self.bias.table(y.shape[-1]))
        return groups.fill_rest(y if bias is None else y + bias)


Products = FloatProducts | IntegerProducts | WeightOnlyProducts
