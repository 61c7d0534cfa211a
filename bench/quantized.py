"""Time quantised models against llama.cpp and ONNX Runtime, and print a Markdown table.

Each contender has a process of its own, on the same cores. Their results are compared, and they
then take turns.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import torch

import encoders
import language
from lines import HEADER

SIZES = ("135M", "360M", "1.7B")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the peers' models, and gets quantized.md")
    parser.add_argument("words", nargs="*", help='to choose rows; "quantized" chooses all')
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES[1:], help="of SmolLM2")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    return parser.parse_args()


def _measure(options: argparse.Namespace, is_chosen: Callable[[str], bool]) -> Iterator[str]:
    for size in options.sizes:
        for weights, rows in language.ROWS.items():
            if chosen := [row for name, row in rows.items() if is_chosen(f"{weights} {name}")]:
                contest = language.Contest(size, weights, options.folder, options.rounds)
                with closing(contest):
                    for row in chosen:
                        yield from row(contest)
    if inputs := [own for own in encoders.ROWS if is_chosen(own.label)]:
        yield from encoders.measure(inputs, options.folder, options.rounds)


def main() -> None:
    options = _options()

    def is_chosen(name: str) -> bool:
        return not options.words or any(word in f"quantized {name}" for word in options.words)

    names = [f"{weights} {name}" for weights, rows in language.ROWS.items() for name in rows]
    names += [row.label for row in encoders.ROWS]
    if not any(map(is_chosen, names)):
        print(f"No row of quantised models matches. They are: {'; '.join(names)}")
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"\nPyTorch {torch.__version__}, {torch.get_num_threads()} threads, ", end="")
    print(f"{options.rounds} rounds\n\n{HEADER}", flush=True)
    with (options.folder / "quantized.md").open("w") as table:
        print(HEADER, file=table)
        for line in _measure(options, is_chosen):
            print(line, flush=True)
            print(line, file=table, flush=True)


if __name__ == "__main__":
    main()
