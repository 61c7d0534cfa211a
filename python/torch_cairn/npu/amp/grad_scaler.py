"""Loss scaling on npu."""

from typing import Any

import torch


class GradScaler(torch.amp.GradScaler):
    """After one optimiser's gradients overflow, every optimiser's step is skipped until `update`.

    With `dynamic=False`, steps that overflow are still skipped, but the scale never changes.
    """

    # All optimisers share this flag, which stays on the device so that fused steps need no wait.
    _overflow: torch.Tensor | None = None

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> dict[torch.device, torch.Tensor]:
        found = super()._unscale_grads_(*args, **kwargs)
        for flag in found.values():
            if self._overflow is None:
                self._overflow = flag
            else:
                self._overflow.clamp_(min=flag.to(self._overflow.device))
        if not found or self._overflow is None:
            return found
        return {self._overflow.device: self._overflow}

    def update(self, new_scale: Any = None) -> None:
        if new_scale is None and not self._dynamic and self._scale is not None:
            new_scale = self._scale.clone()
        super().update(new_scale)
        self._overflow = None

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state | {"dynamic": self._dynamic} if state else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._dynamic = state_dict.get("dynamic", self._dynamic)
