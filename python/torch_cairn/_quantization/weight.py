"""A quantised weight, as a tensor that stands in for the float one.

It has the float weight's shape, dtype and device, so layers keep their classes and their code. The
ops in `FUNCTIONS` and `OPERATORS` use its packed bytes, and any other sees its dequantised values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_cairn._quantization.formats import Format, packed_shape
from torch_cairn._quantization.read_only import ReadOnly, refuse_write

# A handler takes the op's own arguments, and returns NotImplemented to decline.
Handler = Callable[..., Any]
FUNCTIONS: dict[object, Handler] = {}  # Python's functions, above autograd
OPERATORS: dict[object, Handler] = {}  # ATen's operators, below it

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def handles(table: dict[object, Handler], *ops: object) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(ops, handler))
        return handler

    return register


class QuantizedWeight(Tensor):
    """A matrix of `rows` outputs by `columns` inputs, or a stack of them if `packed` has 3 axes.

    If `transposed`, the tensor's last two axes are the inputs and then the outputs.
    """

    packed: Tensor
    format: Format
    rows: int
    columns: int
    transposed: bool

    def __new__(
        cls,
        packed: Tensor,
        format: Format,
        rows: int,
        columns: int,
        dtype: torch.dtype,
        transposed: bool = False,
    ) -> "QuantizedWeight":
        shape, strides = [rows, columns], [columns, 1]
        if transposed:
            shape, strides = shape[::-1], strides[::-1]
        if packed.dim() == 3:
            shape, strides = [packed.shape[0], *shape], [rows * columns, *strides]
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=packed.device)

    def __init__(
        self,
        packed: Tensor,
        format: Format,
        rows: int,
        columns: int,
        dtype: torch.dtype,
        transposed: bool = False,
    ) -> None:
        if type(packed) is Tensor:  # not one of the compiler's, whose sizes may be symbols
            check_packed(packed, format, rows, columns)
        self.packed, self.format, self.rows, self.columns = packed, format, rows, columns
        self.transposed = transposed

    def but(self, **changes: Any) -> "QuantizedWeight":
        """Another tensor, which shares whatever is not changed."""
        fields = {name: getattr(self, name) for name in (*_FIELDS, "dtype")}
        return QuantizedWeight(**fields | changes)

    def as_parameter(self) -> torch.nn.Parameter:
        return torch.nn.Parameter(self, requires_grad=False)

    def look_up(self, indices: Tensor | None) -> Tensor:
        """These rows of one matrix, or all of them."""
        dtype = self.dtype if self.dtype in KERNEL_DTYPES else torch.float32
        values: Tensor = torch.ops.cairn.dequantize.default(
            self.packed, self.format, self.rows, self.columns, indices, dtype
        )
        return values.to(self.dtype)

    def dequantize(self) -> Tensor:
        """The values, in a plain tensor with the same strides."""
        if self.packed.dim() == 2:
            values = self.look_up(None)
        elif self.packed.shape[0] == 0:
            values = self.packed.new_empty(0, self.rows, self.columns, dtype=self.dtype)
        else:
            values = torch.stack([self.but(packed=own).look_up(None) for own in self.packed])
        return values.mT if self.transposed else values

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if (handler := FUNCTIONS.get(func)) is not None:
                result = handler(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            result = func(*args, **kwargs)
            return result if torch.compiler.is_compiling() else _guard_views(result)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
                with torch.inference_mode(False):  # a view shares its base's version counter
                    return _dispatch(func, args, kwargs)
            return _dispatch(func, args, kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["packed"], (self.format, self.rows, self.columns, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], shape: object, strides: object
    ) -> "QuantizedWeight":
        return QuantizedWeight(inner["packed"], *context)

    def _stable_hash_for_caching(self) -> str:
        """What the compiler's caches know it by."""
        return repr((self.shape, self.device, self.packed.stride(), self.__tensor_flatten__()))

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device='{self.device}', format={self.format})"
        )

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        copy = self.but(packed=self.packed.clone())
        return copy.as_parameter() if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return _rebuild, (self.packed, self.__tensor_flatten__()[1], is_parameter)


_FIELDS = ("packed", "format", "rows", "columns", "transposed")


def _rebuild(packed: Tensor, context: tuple[Any, ...], is_parameter: bool) -> Tensor:
    weight = QuantizedWeight(packed, *context)
    return weight.as_parameter() if is_parameter else weight


def check_packed(packed: Tensor, format: Format, rows: int, columns: int) -> None:
    expected = packed_shape(format, rows, columns)
    if packed.dtype != torch.uint8 or packed.dim() > 3 or packed.shape[-2:] != expected:
        raise ValueError(
            f"{rows} x {columns} weights of {format.bits} bits with a group size of "
            f"{format.group} pack into uint8 of shape {list(expected)}, "
            f"but these are {packed.dtype} of shape {list(packed.shape)}"
        )


def _written(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return tree_leaves(
        [
            args[place] if place < len(args) else kwargs.get(formal.name)
            for place, formal in enumerate(op._schema.arguments)
            if formal.alias_info is not None and formal.alias_info.is_write
        ]
    )


def _dispatch(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op in OPERATORS and (result := OPERATORS[op](*args, **kwargs)) is not NotImplemented:
        return result
    if any(isinstance(own, QuantizedWeight) for own in _written(op, args, kwargs)):
        refuse_write(op.overloadpacket.__name__)
    # Inference mode leaves ops such as `to` and `chunk` whole.
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    args, kwargs = tree_map_only(QuantizedWeight, QuantizedWeight.dequantize, (args, kwargs))
    return op(*args, **kwargs)


def _guard_views(result: Any) -> Any:
    """A view that cannot stay packed is a copy, so a write to it would be lost."""
    if type(result) in (tuple, list):
        return type(result)(map(_guard_views, result))
    if type(result) is Tensor and isinstance(result._base, QuantizedWeight):
        return ReadOnly.of(result)
    return result


@handles(FUNCTIONS, Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(weight: Tensor, value: Tensor) -> None:
    if not isinstance(weight, QuantizedWeight):
        weight.data = QuantizedWeight.dequantize(value)  # type: ignore[arg-type]
    elif isinstance(value, QuantizedWeight):
        weight.data = value
        vars(weight).update({name: getattr(value, name) for name in _FIELDS})
    else:
        refuse_write("assignment to `data`")


@handles(FUNCTIONS, Tensor.__setitem__)
def _set_item(target: Tensor, index: object, value: object) -> Any:
    if isinstance(target, QuantizedWeight):
        refuse_write("item assignment")
    return NotImplemented


@handles(FUNCTIONS, Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _stay_frozen(weight: Tensor, requires_grad: bool = True) -> Any:
    if requires_grad and isinstance(weight, torch.nn.Parameter):
        raise RuntimeError(
            "a quantised weight cannot require a gradient: train an adapter such as peft's LoRA, "
            "or name the layer in `skip` when you quantise"
        )
    return NotImplemented


@handles(FUNCTIONS, Tensor.share_memory_)
def _share_memory(weight: QuantizedWeight) -> Tensor:
    weight.packed.share_memory_()
    return weight


def _on_values(method: Handler) -> Handler:
    return lambda weight, *args, **kwargs: method(weight.dequantize(), *args, **kwargs)


# These read a tensor's memory directly.
for _method in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__):
    FUNCTIONS[_method] = _on_values(_method)

_stock_swap = torch.utils.swap_tensors


def _swap_tensors(t1: Tensor, t2: Tensor) -> None:
    """`Module.to` swaps tensor subclasses, which PyTorch refuses once `torch.compile` has seen them
    or while a view lives. A float parameter takes new `data` in those cases, and so do these."""
    are_quantized = isinstance(t1, QuantizedWeight) and isinstance(t2, QuantizedWeight)
    if are_quantized and torch._has_compatible_shallow_copy_type(t1, t2):
        t1.data, t2.data = t2.data, t1.data
    else:
        _stock_swap(t1, t2)


torch.utils.swap_tensors = _swap_tensors
