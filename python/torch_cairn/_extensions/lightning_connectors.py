"""Registers the accelerator, and mends the choices in which Lightning knows only its own."""

import sys
from types import ModuleType
from typing import Any

from torch_cairn import npu
from torch_cairn._extensions.lightning_accelerator import (
    accelerator_class,
    are_there,
    indices_of,
    is_npu,
)
from torch_cairn._extensions.wrapping import Function, wrap

# Lightning runs these strategies on any accelerator.
_PORTABLE = ("auto", "ddp", "SingleDeviceStrategy", "DDPStrategy")


class _Connector:
    """What differs between Trainer's connector and Fabric's is the names of their fields."""

    def __init__(self, module: ModuleType, precision: str, plugin: str) -> None:
        self.module, self.precision, self.plugin = module, precision, plugin

    def extend(self, connector: type, registry: Any, package: str) -> None:
        if "npu" in registry:
            return  # another package's, which has its own way with the rest
        registry.register("npu", accelerator_class(package), description="Cairn's npu device")
        wrap(connector, "_check_config_and_set_final_flags", self.note_auto)
        wrap(connector, "_set_parallel_devices_and_init_accelerator", self.choose_accelerator)
        wrap(connector, "_choose_strategy", self.choose_strategy)
        wrap(connector, "_check_and_init_precision", self.choose_precision)

    def note_auto(self, stock: Function, connector: Any, *args: Any, **kwargs: Any) -> None:
        stock(connector, *args, **kwargs)
        connector._accelerator_is_auto = connector._accelerator_flag == "auto"

    def obstacle(self, connector: Any) -> str | None:
        """What keeps a program that left the accelerator open on the CPU."""
        strategy, devices = connector._strategy_flag, connector._devices_flag
        name = strategy if isinstance(strategy, str) else type(strategy).__name__
        if not are_there(indices_of(devices)):
            return f"devices={devices!r}, and npu has {npu.device_count()}"
        if not name.startswith(_PORTABLE):
            return f"the strategy is {name}"
        if getattr(strategy, "_process_group_backend", None) not in (None, "hccl"):
            return "the strategy names another backend than hccl"
        if name == "SingleDeviceStrategy" and strategy.root_device.type != "npu":
            return "the strategy names another device"
        if getattr(getattr(connector, self.plugin), "device", "npu") != "npu":
            return "the precision plugin names another device"
        return None

    def choose_accelerator(self, stock: Function, connector: Any) -> None:
        means_npu = "torch_npu.contrib.transfer_to_npu" in sys.modules
        if connector._accelerator_flag == "cuda" and means_npu:
            connector._accelerator_flag = "npu"
        is_left_on_cpu = connector._accelerator_is_auto and connector._accelerator_flag == "cpu"
        if is_left_on_cpu and npu.is_available():
            if reason := self.obstacle(connector):
                self.module.rank_zero_warn(f"NPU available but not used, because {reason}.")
            else:
                connector._accelerator_flag = "npu"
        stock(connector)
        if is_npu(connector.accelerator):
            self.module.rank_zero_info("NPU available: True (Cairn), used: True")

    def choose_strategy(self, stock: Function, connector: Any) -> Any:
        strategy = stock(connector)
        single = self.module.SingleDeviceStrategy
        if is_npu(connector.accelerator) and type(strategy) is single:
            return single(device=connector._parallel_devices[0])
        return strategy

    def choose_precision(self, stock: Function, connector: Any) -> Any:
        precision = getattr(connector, self.precision)
        is_mixed = precision in ("16-mixed", "bf16-mixed") and not getattr(connector, self.plugin)
        has_its_own = isinstance(connector.strategy, self.module.DeepSpeedStrategy)
        if is_npu(connector.accelerator) and is_mixed and not has_its_own:
            setattr(connector, self.plugin, self.module.MixedPrecision(precision, "npu"))
        return stock(connector)


def extend_trainer(module: ModuleType) -> None:
    package = module.__name__.partition(".trainer.")[0]
    _Connector(module, "_precision_flag", "_precision_plugin_flag").extend(
        module._AcceleratorConnector, module.AcceleratorRegistry, package
    )


def extend_fabric(module: ModuleType) -> None:
    package = module.__name__.removesuffix(".connector")
    _Connector(module, "_precision_input", "_precision_instance").extend(
        module._Connector, module.ACCELERATOR_REGISTRY, package
    )
