"""Run and fine-tune models that are far larger than the RAM budget, and print Markdown tables.

Each run has a new process, and starts with the model's files dropped from the page cache. Its
resident memory is counted from an idle process, which has done the same work on a tiny model.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

import checkpoints
import disk
from jobs import Tokens
from lines import cells, heading
from paged_decoding import Decoding, with_accelerate, with_cairn
from paged_tuning import RANK, Course, tune
from prose import passages
from rows import quiet_transformers
from turns import new_process

MIB = 1 << 20
MOST_WRITTEN, MOST_ABOVE_BUDGET = 32 * MIB, 128 * MIB
MOST_FIRST_TOKEN, LEAST_OF_DISK = 1.3, 0.85
MOST_LOADED, LEAST_OVER_ACCELERATE = 1.15, 5
LEAST_TUNING_SPEED = 0.7

PROMPT = 16
# The tokens that are timed. A dense model's all read the same, and a mixture's do not.
DENSE_TOKENS, EXPERT_TOKENS = 4, 24
MOST_REPEATS = 0.5  # of the choices. With more, the row would say little about loading experts

WAYS = ("npu, eager", "npu, `optimize`", "Accelerate")
T = TypeVar("T")


def _in_new_process(device: str, function: Callable[..., T], *arguments: Any) -> T:
    with new_process(device) as process:
        return process.submit(function, *arguments).result()


def _judged(text: str, is_met: bool) -> str:
    return f"{text}, {'met' if is_met else '**missed**'}"


def _mib(size: float) -> str:
    return f"{size / MIB:,.0f}"


def _line(figure: str, own: Iterable[str], other: str = "", target: str = "") -> str:
    return cells(figure, *own, other, target)


def _peaks(peaks: Iterable[int], budget: int, *others: str) -> str:
    most = budget + MOST_ABOVE_BUDGET
    own = [_judged(_mib(peak), peak <= most) for peak in peaks]
    return cells("Peak MiB above an idle process", *own, *others, f"at most {_mib(most)}")


def _passage(checkpoint: Path) -> Tokens:
    return passages(quiet_transformers().AutoTokenizer.from_pretrained(checkpoint))[0]


def _decode(
    checkpoint: Path, budget: int, prompt: Tokens, count: int
) -> tuple[list[Decoding], Decoding]:
    job = (checkpoint, budget, prompt)
    own = [_in_new_process("npu", with_cairn, *job, count, way) for way in (False, True)]
    return own, _in_new_process("cpu", with_accelerate, *job, count // 2)


def _decoding_lines(own: list[Decoding], other: Decoding, budget: int) -> Iterator[str]:
    def agreement(run: Decoding) -> str:
        same = [a == b for a, b in zip(run.tokens, other.tokens, strict=False)]
        return f"{sum(same)} of {len(same)}"

    written = [_judged(_mib(run.written), run.written < MOST_WRITTEN) for run in own]
    yield _line("MiB written", written, _mib(other.written), f"under {_mib(MOST_WRITTEN)}")
    yield _peaks([run.peak for run in own], budget, "")
    yield _line("Tokens that are Accelerate's", map(agreement, own))
    first = [f"{run.first_token:.1f}" for run in (*own, other)]
    yield cells("Seconds from `from_pretrained` to the first token", *first, "")
    speeds = f"{other.speed:.2f}; {other.warm_speed:.2f} from the page cache"
    yield _line("Tokens/s", [f"{run.speed:.2f}" for run in own], speeds)
    yield _line("MiB loaded a token", [_mib(run.loaded) for run in own])


def _time_the_disk(files: list[Path]) -> tuple[float, str]:
    """The seconds that reading the files once takes, and a sentence about that."""
    disk.drop_from_cache(files)
    times, size = disk.seconds_to_read(files), disk.total_size(files)
    once = min(times.values())
    rates = " and ".join(f"{size / own / 1e6:,.0f} MB/s on {n}" for n, own in times.items())
    return once, f"\nDirect reads give {rates} threads, so one pass takes {once:.1f} s."


def dense(options: argparse.Namespace) -> Iterator[str]:
    checkpoint, budget = checkpoints.folder_of(options.model), options.budget * MIB
    files, model = checkpoints.weight_files(checkpoint), checkpoints.on_meta(checkpoint)
    words, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    read = sum(own.nbytes for own in model.parameters() if own is head or own is not words)
    if read <= budget:
        sys.exit(f"{options.model} fits in the budget: a token reads {_mib(read)} MiB")
    once, rates = _time_the_disk(files)
    allowed = disk.total_size(files) / once / (read - budget)
    yield f"{rates} A token reads {_mib(read)} MiB, so the disk allows {allowed:.2f} tokens/s."
    yield heading(f"{Path(options.model).name} under {_mib(budget)} MiB", *WAYS, "Target")
    own, other = _decode(checkpoint, budget, _passage(checkpoint)[:PROMPT], DENSE_TOKENS)
    yield from _decoding_lines(own, other, budget)
    starts, shares = [run.first_token / once for run in own], [run.speed / allowed for run in own]
    yield _line(
        "First token, over reading the model once",
        [_judged(f"{start:.2f}x", start <= MOST_FIRST_TOKEN) for start in starts],
        f"{other.first_token / once:.2f}x",
        f"at most {MOST_FIRST_TOKEN}x",
    )
    yield _line(
        "Speed, of what the disk allows",
        [_judged(f"{share:.0%}", share >= LEAST_OF_DISK) for share in shares],
        f"{other.speed / allowed:.0%}",
        f"{LEAST_OF_DISK:.0%}",
    )


def experts(options: argparse.Namespace) -> Iterator[str]:
    if options.experts:
        checkpoint = checkpoints.folder_of(options.experts)
    else:
        checkpoint = checkpoints.random_experts(options.folder, options.layers)
    files = checkpoints.weight_files(checkpoint)
    size = disk.total_size(files)
    budget = size // 4
    yield _time_the_disk(files)[1]
    name = Path(options.experts or checkpoint).name
    yield heading(f"{name}, {_mib(size)} MiB, under {_mib(budget)}", *WAYS, "Target")
    own, other = _decode(checkpoint, budget, tuple(range(1, PROMPT + 1)), EXPERT_TOKENS)
    choices = [run.choices for run in own]
    if any(sums.repeats > MOST_REPEATS * sums.count or not sums.missing_bytes for sums in choices):
        sys.exit(f"{name}: its tokens keep choosing the same experts")
    yield from _decoding_lines(own, other, budget)
    missing = [sums.missing_bytes / EXPERT_TOKENS for sums in choices]
    yield _line("MiB of chosen experts not in RAM, a token", map(_mib, missing))
    yield _line("Choices that were in RAM", [f"{sums.hits / sums.count:.0%}" for sums in choices])
    repeats = [f"{sums.repeats / sums.count:.0%}" for sums in choices]
    yield _line("Choices that the token before made too", repeats)
    loads = [run.loaded / least for run, least in zip(own, missing, strict=True)]
    yield _line(
        "Loaded, over what was chosen and not in RAM",
        [_judged(f"{load:.2f}x", load <= MOST_LOADED) for load in loads],
        target=f"at most {MOST_LOADED}x",
    )
    gains = [run.speed / other.speed for run in own]
    yield _line(
        "Speed over Accelerate's",
        [_judged(f"{gain:.1f}x", gain >= LEAST_OVER_ACCELERATE) for gain in gains],
        target=f"{LEAST_OVER_ACCELERATE}x",
    )


def lora(options: argparse.Namespace) -> Iterator[str]:
    checkpoint, budget = checkpoints.folder_of(options.model), options.budget * MIB
    steps, length, passage = options.steps, options.tokens, _passage(checkpoint)
    passage *= steps * length // len(passage) + 1
    texts = tuple(passage[step * length : (step + 1) * length] for step in range(steps))
    title = f"LoRA of rank {RANK} on {Path(options.model).name}, {length} tokens a step"
    yield heading(title, f"Under {_mib(budget)} MiB", "Resumed under it", "No budget", "Target")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        first, resumed, free = (
            _in_new_process("npu", tune, checkpoint, ram, Course(texts, Path(folder, run), last))
            for ram, run, last in (
                (budget, "a", steps // 2),
                (budget, "a", steps),
                (None, "b", steps),
            )
        )
    runs = (first, resumed, free)
    yield cells(
        "Seconds of each step", *(", ".join(f"{s:.1f}" for s in r.seconds) for r in runs), ""
    )
    yield cells("Last loss", *(f"{run.losses[-1]:.4f}" for run in runs), "")
    yield _peaks([first.peak, resumed.peak], budget, _mib(free.peak))
    is_same = (resumed.losses, resumed.digest) == (free.losses, free.digest)
    bits = _judged("the same" if is_same else "different", is_same)
    yield cells("Bits of the losses, adapters and optimiser", "", bits, "", "the same")
    share = sum(free.seconds) / sum(first.seconds + resumed.seconds)
    speed = _judged(f"{share:.0%}", share >= LEAST_TUNING_SPEED)
    yield cells("Speed of all steps, over no budget", "", speed, "", f"{LEAST_TUNING_SPEED:.0%}")


TABLES = {"budget:dense": dense, "budget:experts": experts, "budget:LoRA": lora}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="keeps the random mixture of experts, and gets budget.md")
    add("words", nargs="*", help=f"to choose among {', '.join(TABLES)}")
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a hub name or a folder")
    add("--budget", type=int, default=1024, metavar="MIB", help="for that model")
    add(
        "--layers",
        type=int,
        default=4,
        help="of the random mixture, which gets a quarter of its size",
    )
    add("--experts", metavar="MODEL", help="a mixture to run in its place")
    add("--steps", type=int, choices=range(2, 1000), default=2, metavar="N", help="of fine-tuning")
    add("--tokens", type=int, default=512, help="in each step")
    return parser.parse_args()


def main() -> None:
    options = _options()
    words = options.words or ["budget"]
    chosen = [table for name, table in TABLES.items() if any(word in name for word in words)]
    if not chosen:
        print(f"No row under a budget matches. They are: {'; '.join(TABLES)}")
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"\nPyTorch {torch.__version__}, {torch.get_num_threads()} threads", flush=True)
    with (options.folder / "budget.md").open("w") as page:
        for table in chosen:
            for line in table(options):
                print(line, flush=True)
                print(line, file=page, flush=True)


if __name__ == "__main__":
    main()
