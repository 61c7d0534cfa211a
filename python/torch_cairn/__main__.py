"""`python -m torch_cairn demo`."""

import argparse
import re
import sys
from pathlib import Path

_DEMO = "Train a small GPT, or generate with a real model, on the cpu and npu devices."


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _text_of(paths: list[Path] | None) -> bytes:
    if paths:
        return b"\n".join(path.read_bytes() for path in paths)
    from pydoc_data.topics import topics

    return re.sub(r"[^A-Za-z.,]+", " ", " ".join(topics.values())).encode()


def main() -> None:
    commands = argparse.ArgumentParser(prog="python -m torch_cairn")
    parser = commands.add_subparsers(required=True).add_parser(
        "demo", help=_DEMO, description=_DEMO
    )
    job = parser.add_mutually_exclusive_group()
    job.add_argument(
        "--text",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="to train on, in place of Python's help",
    )
    job.add_argument("--model", help="a model's name on the Hugging Face Hub, or its folder")
    parser.add_argument("--steps", type=_positive, default=1000, help="training steps")
    parser.add_argument("--tokens", type=_positive, default=32, help="tokens to generate")
    parser.add_argument("--prompt", default="A cairn is a pile of stones that")
    parser.add_argument("--budget", help="run --model within this much RAM, such as 256M")
    options = commands.parse_args()
    if options.budget and not options.model:
        parser.error("--budget needs --model")
    try:
        if options.budget:
            from torch_cairn.demo.budget import generate_within

            generate_within(options.budget, options.model, options.prompt, options.tokens)
        elif options.model:
            from torch_cairn.demo.generate import generate

            generate(options.model, options.prompt, options.tokens)
        else:
            from torch_cairn.demo.train import train

            train(_text_of(options.text), options.steps)
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"demo: {error}")


if __name__ == "__main__":
    main()
