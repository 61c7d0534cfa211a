"""The table that the demos end with."""

from collections.abc import Iterable


def print_row(label: str, figures: Iterable[float]) -> None:
    print(f"{label:14}" + "".join(f"{figure:10.1f}" for figure in figures))


def print_comparison(label: str, figures: dict[str, float], speeds: dict[str, float]) -> None:
    """One column for each way of running. The first is what the others are measured against."""
    base = next(iter(speeds.values()))
    print(f"\n{'':14}" + "".join(f"{way:>10}" for way in figures))
    print_row(label, figures.values())
    print(f"{'speed-up':14}" + "".join(f"{speed / base:9.2f}x" for speed in speeds.values()))
