"""`python -m torch_cairn demo` and `python -m torch_cairn chat`."""

import argparse
import re
import sys
from pathlib import Path

_DEMO = "Train a small GPT, or generate with a real model, on the cpu and npu devices."
_CHAT = "Talk with a model on the npu device. Each line of input is a message."
_MODEL = "a model's name on the Hugging Face Hub, its folder, or a .gguf file"


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _text_of(paths: list[Path] | None) -> bytes:
    if paths:
        return b"\n".join(path.read_bytes() for path in paths)
    from pydoc_data.topics import topics

    return re.sub(r"[^A-Za-z.,]+", " ", " ".join(topics.values())).encode()


def _demo(options: argparse.Namespace) -> None:
    job = options.model, options.prompt, options.tokens
    if options.budget:
        from torch_cairn.demo.budget import generate_within

        generate_within(options.budget, *job, options.quantize)
    elif options.quantize:
        from torch_cairn.demo.generate import generate_quantized

        generate_quantized(*job, options.quantize)
    elif options.model:
        from torch_cairn.demo.generate import generate

        generate(*job)
    else:
        from torch_cairn.demo.train import train

        train(_text_of(options.text), options.steps)


def _chat(options: argparse.Namespace) -> None:
    from torch_cairn.demo.chat import chat

    chat(options.model, options.quantize, options.tokens)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m torch_cairn")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help=_DEMO, description=_DEMO)
    demo.set_defaults(run=_demo)
    job = demo.add_mutually_exclusive_group()
    job.add_argument(
        "--text",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="to train on, in place of Python's help",
    )
    job.add_argument("--model", help=_MODEL)
    demo.add_argument("--steps", type=_positive, default=1000, help="training steps")
    demo.add_argument("--tokens", type=_positive, default=32, help="tokens to generate")
    demo.add_argument("--prompt", default="A cairn is a pile of stones that")
    demo.add_argument("--budget", help="run --model within this much RAM, such as 256M")

    chat = commands.add_parser("chat", help=_CHAT, description=_CHAT)
    chat.set_defaults(run=_chat)
    chat.add_argument("model", help=_MODEL)
    chat.add_argument("--tokens", type=_positive, default=1024, help="the most in one answer")

    for command in (demo, chat):
        command.add_argument("--quantize", choices=("int4", "int8"), help="the model's weights")
    options = parser.parse_args()
    for flag in ("budget", "quantize"):
        if options.command == "demo" and getattr(options, flag) and not options.model:
            demo.error(f"--{flag} needs --model")
    return options


def main() -> None:
    options = _parse()
    try:
        options.run(options)
    except (ImportError, OSError, ValueError, RuntimeError) as error:
        sys.exit(f"{options.command}: {error}")
    except KeyboardInterrupt:
        sys.excepthook = lambda *_: None  # Python still ends by the signal, with no traceback
        raise


if __name__ == "__main__":
    main()
