"""Chooses what generates a graph's kernels: Cairn's own compiler, or Inductor's Triton backend."""

import os
import shutil
import sys
import warnings
from typing import Any

from torch_cairn import _C
from torch_cairn._ignored import variable

CAIRN, TRITON = "cairn", "default"

# Inductor's option that holds the outcome, and so carries it into cache keys and backward graphs.
OUTCOME = "npu_chosen_backend"

_VARIABLE = "TORCHINDUCTOR_NPU_BACKEND"
_MEANINGS = {TRITON: TRITON, CAIRN: CAIRN, "mlir": CAIRN, "dvm": CAIRN}

# This runs as the device starts. `torch_npu` is among the modules only if its import started it.
_IS_STARTED_BY_TORCH_NPU = sys.modules.get("torch_npu") is not None


def _config() -> Any:
    return sys.modules["torch._inductor.config"]


def add_options() -> None:
    from torch.utils._config_module import Config, _ConfigEntry

    for name in ("npu_backend", OUTCOME):
        _config()._config[name] = _ConfigEntry(Config(default=None, value_type=str), name)


def _asked_for() -> str | None:
    name, value = "npu_backend", _config().npu_backend
    if value is None:
        name, value = _VARIABLE, variable(_VARIABLE).lower() or None
    if value is not None and not (isinstance(value, str) and value in _MEANINGS):
        raise ValueError(f"{name} should be one of {', '.join(_MEANINGS)}, not {value!r}")
    return None if value is None else _MEANINGS[value]


def _what_triton_lacks() -> str | None:
    import triton_cairn

    if not triton_cairn.is_supported():
        return f"triton {triton_cairn.TRITON_RELEASE}"
    compiler = os.path.expanduser(variable("CAIRN_CC") or "cc")
    return "a C compiler" if compiler.lower() == "none" or not shutil.which(compiler) else None


def _has_ram_budget() -> bool:
    from torch_cairn.npu import placement

    return _C.tier_figures(placement.Tier.RAM_HOT)[0] != placement._NO_BUDGET


def _compile_again_under_a_budget() -> None:
    """A Triton kernel cannot be cut into tiles, so a budget that comes later may not hold it."""
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import TracingContext

    def no_ram_budget(builder: Any, guard: Any) -> None:
        root = builder.guard_manager.root
        root.add_lambda_guard(lambda _: not _has_ram_budget(), ["npu has no RAM budget"], None)

    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(no_ram_budget))


def choose() -> str:
    asked = _asked_for()
    if asked == CAIRN or (asked is None and (not _IS_STARTED_BY_TORCH_NPU or _has_ram_budget())):
        return CAIRN
    lacking = _what_triton_lacks()
    if lacking and asked:
        warnings.warn(f"The npu backend {TRITON!r} needs {lacking}; using {CAIRN!r}", stacklevel=2)
    if not lacking and not asked:
        _compile_again_under_a_budget()
    return CAIRN if lacking else TRITON


def is_triton_chosen() -> bool:
    """For the graph that is being compiled."""
    return bool(getattr(_config(), OUTCOME) == TRITON)
