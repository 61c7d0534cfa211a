"""The commands of `python -m torch_cairn`: demo, chat and export."""

import argparse
import codecs
import contextlib
import functools
import io
import sys
from pathlib import Path

_DEMO = "Answer a question, continue a text or train a small GPT, on the cpu and npu devices."
_CHAT = "Talk with a model on the npu device. Each line of input is a message."
_EXPORT = "Save an encoder, an image classifier or a decoder as one file, which runs from C."
_MODEL = "a model's name on the Hugging Face Hub, its folder, or a .gguf file"

_QUESTION, _ANSWER_TOKENS = "What is gravity?", 56
_START, _TOKENS = "A cairn is a pile of stones that", 32
_STEPS = 300


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _text_of(paths: list[Path] | None) -> bytes:
    if paths:
        return b"\n".join(path.read_bytes() for path in paths)
    with contextlib.redirect_stdout(io.StringIO()):
        import this

    return codecs.decode(this.s, "rot13").encode()


def _train(options: argparse.Namespace) -> None:
    from torch_cairn.demo.train import train

    train(_text_of(options.text), options.steps or _STEPS)


def _answer(options: argparse.Namespace) -> None:
    from torch_cairn.demo import answer

    try:
        folder = answer.fetch()
    except answer.UnavailableError as error:
        print(f"The demo would ask {answer.MODEL} a question, but {error}.")
        print("It trains a small model instead.\n", flush=True)
        _train(options)
    else:
        answer.answer(folder, options.prompt or _QUESTION, options.tokens or _ANSWER_TOKENS)


def _demo(options: argparse.Namespace) -> None:
    tokens = options.tokens or _TOKENS
    job = options.model, _START if options.prompt is None else options.prompt, tokens
    if options.budget:
        from torch_cairn.demo.budget import generate_within

        generate_within(options.budget, *job, options.quantize)
    elif options.quantize:
        from torch_cairn.demo.generate import generate_quantized

        generate_quantized(*job, options.quantize)
    elif options.model:
        from torch_cairn.demo.generate import generate

        generate(*job)
    elif options.text or options.steps:
        _train(options)
    else:
        _answer(options)


def _chat(options: argparse.Namespace) -> None:
    from torch_cairn.demo.chat import chat

    chat(options.model, options.quantize, options.tokens)


def _export(options: argparse.Namespace) -> None:
    from torch_cairn._hub.kinds import Sizes, export

    sizes = Sizes(options.batch, options.lengths, options.image_size, options.context)
    export(options.model, options.path, options.quantize, sizes)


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
        help="train a small GPT on these, in place of the Zen of Python",
    )
    job.add_argument("--model", help=_MODEL)
    demo.add_argument("--steps", type=_positive, help=f"train a small GPT (default: {_STEPS})")
    demo.add_argument("--tokens", type=_positive, help="tokens to generate")
    demo.add_argument("--prompt", help="the question, or with --model the text to continue")
    demo.add_argument("--budget", help="run --model within this much RAM, such as 256M")

    chat = commands.add_parser("chat", help=_CHAT, description=_CHAT)
    chat.set_defaults(run=_chat)
    chat.add_argument("model", help=_MODEL)
    chat.add_argument("--tokens", type=_positive, default=1024, help="the most in one answer")

    export = commands.add_parser("export", help=_EXPORT, description=_EXPORT)
    export.set_defaults(run=_export)
    export.add_argument("model", help=_MODEL)
    export.add_argument("path", type=Path, help="the file to write")
    size = functools.partial(export.add_argument, type=_positive, metavar="N")
    size("--batch", nargs="+", help="an encoder's or image classifier's batch sizes (default: 1)")
    size("--lengths", nargs="+", help="an encoder's lengths in tokens (default: 16 32 ... 512)")
    size("--image-size", nargs=2, metavar=("HEIGHT", "WIDTH"), help="(default: its processor's)")
    size("--context", help="the most tokens that a decoder's cache holds (default: up to 4096)")

    for command in (demo, chat, export):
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
