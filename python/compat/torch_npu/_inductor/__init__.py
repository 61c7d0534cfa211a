"""On a card, importing this adds npu to Inductor. Cairn does that as Inductor is imported."""

from torch_npu._missing import missing


def __getattr__(name: str) -> None:
    raise missing(__name__, name)
