"""Train a small GPT, or generate with a real model, on the cpu and npu devices."""

import argparse
import sys
from pathlib import Path


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_cairn.demo", description=__doc__)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--text", nargs="+", type=Path, metavar="FILE", help="text to train on")
    job.add_argument("--model", help="a model's name on the Hugging Face Hub, or its folder")
    parser.add_argument("--steps", type=_positive, default=1000, help="training steps")
    parser.add_argument("--tokens", type=_positive, default=32, help="tokens to generate")
    parser.add_argument("--prompt", default="A cairn is a pile of stones that")
    parser.add_argument("--budget", help="run --model within this much RAM, such as 256M")
    options = parser.parse_args()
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

            train(b"\n".join(path.read_bytes() for path in options.text), options.steps)
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"demo: {error}")


if __name__ == "__main__":
    main()
