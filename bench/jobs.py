"""What a language model is asked to do, and what any engine that runs it offers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Job:
    """Continue each prompt greedily. Every run reads the prompts, but the context is cached."""

    prompts: tuple[Tokens, ...]
    new_tokens: int
    context: Tokens = ()


Generate = Callable[[], list[list[int]]]  # gives each prompt's new tokens


class Engine(Protocol):
    """A description, small enough to send to a process. Its methods run in that process."""

    def __hash__(self) -> int: ...

    @property
    def weights(self) -> str:
        """The format's name. Engines with the same one share a process."""

    @property
    def device(self) -> str: ...

    def warm_up(self) -> None:
        """Load the libraries, and not the model."""

    def weight_bytes(self) -> int: ...

    def prepare(self, job: Job) -> Generate: ...

    def logits(self, tokens: Tokens) -> Tensor:
        """For each token, in float32 on the CPU."""
