"""A language model's rows: Cairn against llama.cpp, in speed, accuracy and memory."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

import engine_turns
import limits
from cairn_engine import Cairn
from jobs import Engine, Job, Tokens
from lines import line, ratios, verdict
from llama_engine import Llama
from llama_files import gguf_file
from prose import passages
from rows import quiet_transformers
from turns import new_process

# llama.cpp's formats for each of Cairn's. The first is the one whose accuracy is to be matched.
FORMATS = {"int4": ("Q4_0", "Q4_K_M", "IQ4_NL"), "int8": ("Q8_0",), "bf16": ("F16",)}

SHORT_PROMPT, LONG_PROMPT, CONTEXT, BATCH = 8, 512, 2000, 4
PASSAGE = 256  # tokens of each passage, for the KL divergence
# A turn of decoding reads about this much, which takes a second or two, within these many tokens.
TURN_BYTES, FEWEST_TOKENS, MOST_TOKENS = 32e9, 16, 96
PROMPT_ROUNDS = 3  # at most, since a turn takes many seconds
HEATS, HEAT_PROMPT = 3, 128  # the rounds that choose llama.cpp's format, and their long prompt
SLACK = 1.25  # a peer drops out once its best turn is this much longer than another's
# Two quantisations of a model disagree by a fraction of a nat, and a wrong token costs about ten.
MOST_SHORTFALL = 2.5

Times = dict[tuple[Engine, Job], list[float]]
T = TypeVar("T")


class Contest:
    """The rows of one model in one of Cairn's formats. Its processes start when first needed."""

    def __init__(self, size: str, weights: str, folder: Path, rounds: int) -> None:
        self.name, self.label = f"HuggingFaceTB/SmolLM2-{size}-Instruct", f"{size} {weights}"
        self.own, self.folder, self.rounds = Cairn(self.name, weights), folder, rounds
        library = quiet_transformers()
        self.passages = passages(library.AutoTokenizer.from_pretrained(self.name))
        with torch.device("meta"):
            config = library.AutoConfig.from_pretrained(self.name)
            self.parameters: int = library.AutoModelForCausalLM.from_config(config).num_parameters()
        weight_bytes = self.parameters * {"int4": 0.6, "int8": 1.1, "bf16": 2}[weights]
        tokens = min(max(int(TURN_BYTES / weight_bytes), FEWEST_TOKENS), MOST_TOKENS)
        self.short_job = Job((self.passages[0][:SHORT_PROMPT],), tokens)
        self.winners: dict[Job, Llama] = {}
        self.processes: dict[str, ProcessPoolExecutor] = {}

    def close(self) -> None:
        for process in self.processes.values():
            process.shutdown()

    def _call(self, function: Callable[..., T], engine: Engine, *arguments: Any) -> T:
        if engine.weights not in self.processes:
            self.processes[engine.weights] = new_process(engine.device)
        return self.processes[engine.weights].submit(function, engine, *arguments).result()

    def _llama(self, weights: str) -> Llama:
        return Llama(gguf_file(self.folder, self.name, weights), weights)

    def _formats(self) -> list[Llama]:
        """K-quants have a second GEMM, which only weights that are not repacked reach."""
        formats = [self._llama(weights) for weights in FORMATS[self.own.weights]]
        return formats + [replace(own, repacks=False) for own in formats if "_K" in own.weights]

    def _finalists(self, heat: Job) -> list[Llama]:
        """The fastest format, with each kind of attention. A format does not change what attention
        costs, so a short job chooses it."""
        if heat not in self.winners:
            formats = self._formats()
            is_open = len(formats) > 1
            self.winners[heat] = self._race([], formats, heat, HEATS)[1] if is_open else formats[0]
        return [replace(self.winners[heat], flash_attention=flash) for flash in (True, False)]

    def _check(self, engine: Engine, job: Job, judge: Llama) -> None:
        """Rounding may change a greedy choice, so llama.cpp reads Cairn's tokens and scores them.
        Cairn also captures its graphs here."""
        answers = self._call(engine_turns.answers, engine, job)
        for prompt, answer in zip(job.prompts, answers, strict=True):
            gap = self._call(engine_turns.shortfall, judge, replace(job, prompts=(prompt,)), answer)
            if len(answer) != job.new_tokens or not gap <= MOST_SHORTFALL:
                sys.exit(f"{self.label}: {engine} gave {answer}, {gap:.1f} nats short of {judge}")

    def _take_turn(self, times: Times, engine: Engine, job: Job) -> None:
        times.setdefault((engine, job), []).append(self._call(engine_turns.take_turn, engine, job))

    def _race(
        self, ours: list[Cairn], peers: list[Llama], job: Job, rounds: int
    ) -> tuple[Times, Llama, list[float]]:
        """Gives the turns' seconds, the fastest peer, and each round's bandwidth in bytes."""
        for own in ours:
            self._check(own, job, peers[0])
        times: Times = {}
        bandwidths = []
        for _ in range(rounds):
            # The likely winner's turn is next to Cairn's.
            engines: list[Engine] = [*reversed(peers), *ours]
            for engine in engines:
                self._take_turn(times, engine, job)
            bandwidths.append(limits.gigabytes_a_second() * 1e9)
            best = {peer: min(times[peer, job]) for peer in peers}
            near = [peer for peer in peers if best[peer] <= SLACK * min(best.values())]
            peers = sorted(near, key=best.__getitem__)
        for process in self.processes.values():
            process.submit(engine_turns.forget_jobs).result()
        return times, min(peers, key=lambda peer: median(times[peer, job])), bandwidths

    def _speed_line(
        self,
        work: str,
        tokens: int,
        own: list[float],
        other: tuple[str, list[float]],
        target: float,
    ) -> str:
        name, its = other
        rounds = ratios(own, its)
        speeds = f"{tokens / median(own):.1f}", name, f"{tokens / median(its):.1f}"
        met = verdict(f"{target}x", median(rounds) >= target)
        return line(f"{self.label}, {work}", "tokens/s", *speeds, rounds, met)

    def memory(self) -> Iterator[str]:
        peak = self._call(engine_turns.added_peak, self.own, self.short_job)
        size = self._call(engine_turns.weight_bytes, self.own)
        figures = f"{peak / 1e6:.0f}", "its weights", f"{size / 1e6:.0f}"
        met = verdict("at most 1.15x", peak <= 1.15 * size)
        yield line(f"{self.label}, peak memory", "MB", *figures, [peak / size], met)

    def decoding(self) -> Iterator[str]:
        job = self.short_job
        times, peer, bandwidths = self._race([self.own], self._finalists(job), job, self.rounds)

        def share(engine: Engine) -> float:
            read = job.new_tokens * self._call(engine_turns.weight_bytes, engine)
            return median(ratios(times[engine, job], [read / own for own in bandwidths]))

        def figure(engine: Engine) -> str:
            return f"{job.new_tokens / median(times[engine, job]):.1f} ({share(engine):.0%})"

        rounds = ratios(times[self.own, job], times[peer, job])
        is_near_limit = share(self.own) >= 0.85
        if self.own.weights == "int4":
            met = verdict("1.3x or 85%", median(rounds) >= 1.3 or is_near_limit)
        else:
            met = f"{verdict('1x', median(rounds) >= 1)}; {verdict('85%', is_near_limit)}"
        unit = f"tokens/s (share of {median(bandwidths) / 1e9:.0f} GB/s)"
        work = f"{self.label}, {job.new_tokens} tokens"
        yield line(work, unit, figure(self.own), str(peer), figure(peer), rounds, met)

    def cached(self) -> Iterator[str]:
        text = self.passages[0]
        job = Job((text[CONTEXT : CONTEXT + 1],), self.short_job.new_tokens, text[:CONTEXT])
        times, peer, _ = self._race([self.own], self._finalists(self.short_job), job, self.rounds)
        own, other = times[self.own, job], (str(peer), times[peer, job])
        yield self._speed_line(f"{CONTEXT:,} tokens cached", job.new_tokens, own, other, 1)

    def batch(self) -> Iterator[str]:
        one = self.short_job
        many = replace(one, prompts=tuple(own[:SHORT_PROMPT] for own in self.passages[:BATCH]))
        for job in (many, one):
            self._check(self.own, job, self._llama(FORMATS[self.own.weights][0]))
        times: Times = {}
        for job in (many, one) * self.rounds:
            self._take_turn(times, self.own, job)
        own = [seconds / BATCH for seconds in times[self.own, many]]
        other = "a batch of one", times[self.own, one]
        yield self._speed_line(f"a batch of {BATCH}", one.new_tokens, own, other, 2.5)

    def prompt(self) -> Iterator[str]:
        job, dense = Job((self.passages[0][:LONG_PROMPT],), 1), Cairn(self.name, "bf16")
        rounds = min(self.rounds, PROMPT_ROUNDS)
        peers = self._finalists(Job((self.passages[0][:HEAT_PROMPT],), 1))
        times, peer, _ = self._race([self.own, dense], peers, job, rounds)
        work, own = f"{LONG_PROMPT}-token prompt", times[self.own, job]
        yield self._speed_line(work, LONG_PROMPT, own, (str(peer), times[peer, job]), 1.3)
        yield self._speed_line(work, LONG_PROMPT, own, (str(dense), times[dense, job]), 1)

    def accuracy(self) -> Iterator[str]:
        texts: list[Tokens] = [own[:PASSAGE] for own in self.passages]
        digest = hashlib.sha256(repr(texts).encode()).hexdigest()[:8]
        reference = self.folder / f"{Path(self.name).name}-reference-{digest}.pt"
        if not reference.exists():
            with new_process("cpu") as process:
                process.submit(engine_turns.write_reference, self.name, texts, reference).result()

        def measure(engine: Engine) -> tuple[float, float, str]:
            nats = self._call(engine_turns.divergence, engine, texts, reference)
            bits = round(8 * self._call(engine_turns.weight_bytes, engine) / self.parameters, 2)
            return nats, bits, f"{nats:.4f} ({bits:.2f})"

        unit = "nats (bits a weight)"
        if self.own.weights == "bf16":
            yield line(f"{self.label}, KL divergence", unit, measure(self.own)[2], "", "", [], "")
            return
        peer = self._llama(FORMATS[self.own.weights][0])
        most_nats, most_bits, its = measure(peer)
        for activations in (torch.bfloat16, torch.float32):
            nats, bits, own = measure(replace(self.own, activations=activations))
            met = verdict("at most 1x", nats <= most_nats)
            met += f"; {verdict('no more bits', bits <= most_bits)}"
            work = f"{self.label}, KL, {str(activations).removeprefix('torch.')} activations"
            yield line(work, unit, own, str(peer), its, [nats / most_nats], met)


# In the order in which they run. Memory comes first, since it needs a new process.
ROWS: dict[str, dict[str, Callable[[Contest], Iterator[str]]]] = {
    "int4": {
        "memory": Contest.memory,
        "decoding": Contest.decoding,
        "cached": Contest.cached,
        "batch": Contest.batch,
        "prompt": Contest.prompt,
        "KL": Contest.accuracy,
    },
    "int8": {"memory": Contest.memory, "decoding": Contest.decoding, "KL": Contest.accuracy},
    "bf16": {"decoding": Contest.decoding, "KL": Contest.accuracy},
}
