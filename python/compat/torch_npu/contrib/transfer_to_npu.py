"""Importing this module makes code that was written for CUDA use the npu device."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.jit import _builtins
from torch.utils import _device

from torch_cairn import _C, npu
from torch_cairn._import_hooks import after_import

_NAMES = re.compile(r"cuda(:\d+)?|torch\.cuda\.\w+Tensor|(\w+:\w+,)*(cuda:)?nccl(,\w+:\w+)*")

_MORE_FACTORIES = [
    *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    "normal",
    "from_dlpack",
    "load",
    "get_device_module",
    "get_autocast_dtype",
    "is_autocast_enabled",
]
_TENSOR_METHODS = [
    "to",
    "type",
    *(f"new_{kind}" for kind in ("empty", "empty_strided", "full", "ones", "tensor", "zeros")),
]


def _translated(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("npu", value.index) if value.type == "cuda" else value
    if isinstance(value, str) and _NAMES.fullmatch(value):
        return value.replace("cuda", "npu").replace("nccl", "hccl")
    if type(value) is dict:  # a map_location, which may meet either name in a file
        items = {key: _translated(item) for key, item in value.items()}
        return {_translated(key): item for key, item in items.items()} | items
    return value


def _translating(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        named = {name: _translated(value) for name, value in kwargs.items()}
        if isinstance(named.get("device_ids"), list):
            named["device_ids"] = list(map(_translated, named["device_ids"]))
        return function(*map(_translated, args), **named)

    return call


def _redirect(owner: Any, *names: str) -> None:
    for name in names:
        original = getattr(owner, name)
        setattr(owner, name, _translating(original))
        if inspect.ismodule(owner):  # where pickle will look for it
            getattr(owner, name).__module__, getattr(owner, name).__qualname__ = (
                owner.__name__,
                name,
            )
        if operator := _builtins._find_builtin(original):  # so that TorchScript still knows it
            _builtins._register_builtin(getattr(owner, name), operator)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_translated(device))


def _redirect_profiler() -> None:
    kinds, original = torch.profiler.ProfilerActivity, torch.profiler.profile.__init__

    @functools.wraps(original)
    def start(self: Any, *, activities: Any = None, **options: Any) -> None:
        if activities is not None:
            activities = [kinds.PrivateUse1 if own == kinds.CUDA else own for own in activities]
        original(self, activities=activities, **options)

    torch.profiler.profile.__init__ = start  # type: ignore[method-assign]


def _redirect_distributed() -> None:
    distributed = torch.distributed
    _redirect(distributed, "init_process_group", "new_group")
    _redirect(distributed.distributed_c10d, "_new_group_with_tag")
    _redirect(distributed.ProcessGroup, "_get_backend")
    _redirect(distributed.device_mesh.DeviceMesh, "__init__")
    _redirect(torch.nn.parallel.DistributedDataParallel, "__init__")
    vars(distributed)["is_nccl_available"] = vars(distributed)["is_hccl_available"]
    fsdp = "torch.distributed.fsdp.fully_sharded_data_parallel"
    after_import(fsdp, lambda: _redirect(sys.modules[fsdp].FullyShardedDataParallel, "__init__"))


def _redirect_arguments() -> None:
    # `with torch.device(...)` knows the factories as they are now, and keeps that list.
    for factory in _device._device_constructors():
        for module in (torch, torch.fft):
            for name in [name for name, value in vars(module).items() if value is factory]:
                _redirect(module, name)
    _redirect(torch, *_MORE_FACTORIES)
    _redirect(torch.Tensor, *_TENSOR_METHODS)
    # A lazy module's parameters refuse every other method until they have a shape.
    vars(torch.nn.parameter)["UninitializedTensorMixin"]._allowed_methods.append(torch.Tensor.to)
    _redirect(torch.nn.Module, "to", "to_empty")
    _redirect(torch.random, "fork_rng")
    for kind in (_device.DeviceContext, torch.autocast, torch.amp.GradScaler):
        _redirect(kind, "__init__")
    _redirect(torch.amp, "custom_fwd", "custom_bwd")
    _redirect(torch.UntypedStorage, "__new__")
    for builtin in (torch.Event, torch.Stream):
        _C.filter_constructor(builtin, _translating(lambda *args, **kwargs: (args, kwargs)))
    vars(torch)["Generator"] = Generator


def _is_available() -> bool:
    """PyTorch and Triton already know of npu, and would go on to look for a real GPU. Dynamo's
    variables ask on behalf of the code that they trace."""
    caller = sys._getframe(1).f_globals.get("__name__", "")
    knows_npu = caller.startswith(("torch.", "triton.backends."))
    return (not knows_npu or caller.startswith("torch._dynamo.variables")) and npu.is_available()


def _refusing(original: Callable[..., Any], what: str) -> Callable[..., None]:
    @functools.wraps(original)
    def refuse(*args: object, **kwargs: object) -> None:
        raise NotImplementedError(f"{what} has no twin in Cairn's transfer_to_npu")

    return refuse


def _restore_on_npu(storage: Any, location: str) -> Any:
    """What a real GPU saved."""
    return storage.npu(torch.device(_translated(location))) if location.startswith("cuda") else None


def _with_message(function: Callable[..., Any]) -> Callable[..., Any]:
    """NVTX's functions call it `msg`."""

    def call(*args: object, **kwargs: object) -> Any:
        return function(*args, *kwargs.values())

    return call


def _redirect_module() -> None:
    twins = {name: getattr(npu, name) for name in npu.__all__ if not name.startswith("_")}
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory, torch.cuda.streams):
        for name, original in list(vars(module).items()):
            twin = twins.get(name)
            if callable(twin):
                setattr(module, name, twin if isinstance(twin, type) else _translating(twin))
            elif inspect.isfunction(original) and name in torch.cuda.memory.__all__:
                setattr(module, name, _refusing(original, f"torch.cuda.{name}"))
    _redirect(npu.Stream, "__new__")
    _redirect(npu.device, "__init__")
    vars(torch.cuda).update(
        CUDAGraph=npu.NPUGraph,
        default_generators=npu.default_generators,
        is_available=_is_available,
        # By default, none of CUDA's features.
        get_device_capability=lambda device=None: npu.get_device_capability() or (0, 0),
        _lazy_init=_refusing(torch.cuda._lazy_init, "This use of CUDA"),
    )
    for name in ("mark", "range_push", "range_pop", "range_start", "range_end"):
        setattr(torch.cuda.nvtx, name, _with_message(getattr(npu.mstx, name)))
    for name in ("GradScaler", "autocast", "custom_fwd", "custom_bwd"):
        setattr(torch.cuda.amp, name, getattr(npu.amp, name))


def _redirect_methods() -> None:
    for kind in (torch.Tensor, torch.nn.Module, torch.UntypedStorage, torch.TypedStorage):
        kind.cuda = _translating(kind.npu)  # type: ignore[method-assign, union-attr]
    torch.serialization.register_package(19, lambda storage: None, _restore_on_npu)  # CUDA's is 20
    torch.Tensor.is_cuda = torch.Tensor.is_npu  # type: ignore[attr-defined]


_redirect_arguments()
_redirect_profiler()
_redirect_distributed()
_redirect_module()
_redirect_methods()
