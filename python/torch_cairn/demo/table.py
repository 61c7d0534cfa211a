"""The table that both demos end with."""


def print_comparison(label: str, figures: dict[str, float], speeds: dict[str, float]) -> None:
    """One column for each way of running. The first is what the others are measured against."""
    base = next(iter(speeds.values()))
    print(f"\n{'':14}" + "".join(f"{way:>10}" for way in figures))
    print(f"{label:14}" + "".join(f"{figure:10.1f}" for figure in figures.values()))
    print(f"{'speed-up':14}" + "".join(f"{speed / base:9.2f}x" for speed in speeds.values()))
