"""Extends the tools that list the devices they know, each once it has been imported."""

import importlib

from torch_cairn._extensions import higher_order_ops, profiler_events
from torch_cairn._import_hooks import after_import

# Lightning comes whole, and as two packages of their own.
_FABRICS = ("lightning.fabric", "lightning_fabric")
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")


def _extend(module: str, own: str, function: str) -> None:
    """Once `module` is there, calls a function of one of this package's modules with it."""

    def call() -> None:
        extension = importlib.import_module(f"{__name__}.{own}")
        getattr(extension, function)(importlib.import_module(module))

    after_import(module, call)


def register() -> None:
    higher_order_ops.pass_through_autocast()
    profiler_events.name_figures()
    _extend("torch.nn.attention.flex_attention", "flex_attention", "extend")
    _extend("torchvision.ops", "torchvision_ops", "extend")
    _extend("transformers.cache_utils", "offloaded_cache", "extend")
    for package in _FABRICS:
        _extend(f"{package}.connector", "lightning_connectors", "extend_fabric")
        _extend(f"{package}.strategies.ddp", "lightning_parts", "extend_ddp")
        _extend(f"{package}.utilities.device_dtype_mixin", "lightning_parts", "extend_modules")
    for package in _TRAINERS:
        connector = f"{package}.trainer.connectors.accelerator_connector"
        _extend(connector, "lightning_connectors", "extend_trainer")
        _extend(f"{package}.strategies.ddp", "lightning_parts", "extend_ddp")
        _extend(f"{package}.utilities.memory", "lightning_parts", "extend_out_of_memory")
        _extend(f"{package}.utilities.seed", "lightning_parts", "extend_isolate_rng")
