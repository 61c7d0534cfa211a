"""Which experts each token chooses, and whether they were in RAM, without asking Cairn's pager.

The experts' modules note the router's choices in a buffer, which a replay does too. Between tokens,
`mincore` says which pages of their weights are in RAM. An expert that is evicted within a token,
before its layer runs, has thus counted as resident, and loading it again counts against Cairn.
"""

import mmap
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from resident import pages_in_ram


@dataclass
class Choices:
    """Sums over tokens and layers."""

    count: int = 0
    hits: int = 0  # of experts that were wholly in RAM
    repeats: int = 0  # of experts that the token before had chosen too
    missing_bytes: int = 0


def _note_choices(experts: Any, count: int) -> None:
    base: Any = type(experts)

    def forward(self: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Any:
        self.chosen.copy_(chosen[-1])
        return base.forward(self, hidden, chosen, shares)

    experts.register_buffer("chosen", torch.zeros(count, dtype=torch.long, device="npu"), False)
    experts.__class__ = type(base.__name__, (base,), {"forward": forward})  # a hook stops replays


def _missing_bytes(stack: Tensor, pages: Any, expert: int) -> int:
    size = stack.nbytes // len(stack)
    start = stack.data_ptr() % mmap.PAGESIZE + expert * size
    own = pages[start // mmap.PAGESIZE : (start + size) // mmap.PAGESIZE]
    return int((~own).sum()) * mmap.PAGESIZE


class Routing:
    def __init__(self, model: nn.Module) -> None:
        self._layers: list[Any] = [
            own for name, own in model.named_modules() if name.endswith(".experts")
        ]
        for experts in self._layers:
            _note_choices(experts, experts.config.num_experts_per_tok)
        self._before: list[tuple[set[int], list[tuple[Tensor, Any]]]] = []

    def after_token(self, sums: Choices | None) -> None:
        """Adds that token's choices to `sums`, and looks at RAM for the next."""
        chosen = [set(experts.chosen.tolist()) for experts in self._layers]
        if sums:
            for now, (earlier, stacks) in zip(chosen, self._before, strict=True):
                missing = [sum(_missing_bytes(*own, expert) for own in stacks) for expert in now]
                sums.count += len(now)
                sums.hits += missing.count(0)
                sums.repeats += len(now & earlier)
                sums.missing_bytes += sum(missing)
        self._before = [
            (now, [(own, pages_in_ram(own.data_ptr(), own.nbytes)) for own in experts.parameters()])
            for now, experts in zip(chosen, self._layers, strict=True)
        ]
