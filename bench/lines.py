"""The lines of tables, in Markdown."""

import statistics

HEADER = (
    "| Work | Unit | Cairn | Against | Its figure | Ratio | Range | Target |\n" + "|---" * 8 + "|"
)


def cells(*texts: str) -> str:
    return f"| {' | '.join(texts)} |"


def heading(*titles: str) -> str:
    return f"\n{cells(*titles)}\n{'|---' * len(titles)}|"


def ratios(own_seconds: list[float], other_seconds: list[float]) -> list[float]:
    """Cairn's speed over the other's, in each round."""
    return [other / own for own, other in zip(own_seconds, other_seconds, strict=True)]


def verdict(target: str, is_met: bool) -> str:
    return target if is_met else f"{target}, **missed**"


def line(
    work: str, unit: str, own: str, other: str, its: str, rounds: list[float], target: str
) -> str:
    spread = f"{min(rounds):.2f}-{max(rounds):.2f}" if len(rounds) > 1 else ""
    ratio = f"{statistics.median(rounds):.2f}x" if rounds else ""
    return cells(work, unit, own, other, its, ratio, spread, target)
