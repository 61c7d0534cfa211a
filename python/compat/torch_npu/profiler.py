"""`torch.profiler`, with the device's timeline added to its trace."""

import enum
import functools
import gzip
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerAction

from torch_cairn import _C, npu
from torch_cairn._ignored import say_once
from torch_cairn.npu.mstx import domain_filters
from torch_npu._missing import missing, refuse_given

__all__ = [
    "AiCMetrics",
    "ExportType",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "profile",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = enum.Enum("ProfilerLevel", "Level0 Level1 Level2 Level_none")
ExportType = enum.Enum("ExportType", "Text Db")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    "AiCoreNone PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB MemoryAccess "
    "ResourceConflictRatio L2Cache",
)


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


@functools.wraps(torch.profiler.schedule, assigned=("__module__",))
def schedule(
    wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0, **others: int
) -> Callable[[int], ProfilerAction]:
    """As PyTorch's, but it takes positional arguments, with `active` before `warmup`."""
    made: Callable[[int], ProfilerAction] = torch.profiler.schedule(
        wait=wait, warmup=warmup, active=active, repeat=repeat, skip_first=skip_first, **others
    )
    return made


class _ExperimentalConfig:
    """Every level records all that Cairn has, mstx's ranges too. A card's counters must be off."""

    def __init__(
        self,
        profiler_level: ProfilerLevel = ProfilerLevel.Level0,
        aic_metrics: AiCMetrics = AiCMetrics.AiCoreNone,
        export_type: ExportType | list[ExportType] = ExportType.Text,
        data_simplification: bool = True,
        *,
        mstx: bool = False,
        msprof_tx: bool = False,
        mstx_domain_include: Iterable[str] | None = None,
        mstx_domain_exclude: Iterable[str] | None = None,
        **others: object,
    ) -> None:
        self._included = set(mstx_domain_include or ())
        self._excluded = set(mstx_domain_exclude or ())
        refuse_given("_ExperimentalConfig", **others)
        if aic_metrics != AiCMetrics.AiCoreNone:
            raise NotImplementedError(f"Cairn has no AI cores, so no aic_metrics={aic_metrics}")
        if export_type not in (ExportType.Text, [ExportType.Text]):
            say_once("ExportType.Db", "it writes its traces as text")

    def _records(self, domain: str) -> bool:
        return domain in self._included if self._included else domain not in self._excluded


def tensorboard_trace_handler(
    dir_name: str | None = None, worker_name: str | None = None, analyse_flag: bool = True
) -> Callable[[Any], None]:
    """Writes each cycle's trace into the folder. There is nothing left to analyse later."""
    handler: Callable[[Any], None] = torch.profiler.tensorboard_trace_handler(
        os.fspath(dir_name or "."), worker_name
    )
    return handler


def _finish_queued_work() -> None:
    if npu.is_initialized() and not npu.is_current_stream_capturing():
        for index in range(npu.device_count()):
            npu.synchronize(index)


class profile(torch.profiler.profile):
    """Takes the arguments of `torch.profiler.profile`, and this module's activities."""

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        experimental_config: _ExperimentalConfig | None = None,
        **options: Any,
    ) -> None:
        self._wanted = supported_activities() if activities is None else set(activities)
        if not self._wanted or not self._wanted <= supported_activities():
            raise ValueError(f"activities should be among {supported_activities()}")
        self._folder = tempfile.TemporaryDirectory(prefix="cairn-profile-")
        self._timeline = Path(self._folder.name, "npu.json")
        self._handle: int | None = None
        self._began = 0
        self._records = (experimental_config or _ExperimentalConfig())._records
        recorded = [torch.profiler.ProfilerActivity.CPU]
        if ProfilerActivity.NPU in self._wanted:
            recorded.append(torch.profiler.ProfilerActivity.PrivateUse1)
        super().__init__(activities=recorded, **options)

    def start_trace(self) -> None:
        _finish_queued_work()
        super().start_trace()
        domain_filters.append(self._records)
        if ProfilerActivity.NPU in self._wanted:
            self._handle = _C.start_profile(os.fsencode(self._timeline))
            self._began = time.time_ns()

    def stop_trace(self) -> None:
        handle, self._handle = self._handle, None
        domain_filters[:] = [own for own in domain_filters if own != self._records]
        try:
            _finish_queued_work()
        finally:
            super().stop_trace()
            if handle is not None:
                _C.stop_profile(handle)

    def export_chrome_trace(self, path: Any, *options: Any, **named: Any) -> None:
        """One file, for Perfetto, with PyTorch's ops and the device's tracks on one clock."""
        on_cpu = Path(self._folder.name, "cpu.json")
        super().export_chrome_trace(str(on_cpu), *options, **named)
        trace = json.loads(on_cpu.read_bytes())
        if ProfilerActivity.CPU not in self._wanted:
            trace["traceEvents"] = []
        if ProfilerActivity.NPU in self._wanted:
            shift = (self._began - trace.get("baseTimeNanoseconds", 0)) / 1000
            for event in json.loads(self._timeline.read_bytes()):
                if "ts" in event:
                    event["ts"] = round(event["ts"] + shift, 3)
                trace["traceEvents"].append(event)
        with (gzip.open if str(path).endswith(".gz") else open)(path, "wt") as file:
            json.dump(trace, file)


def __getattr__(name: str) -> None:
    raise missing(__name__, name)
