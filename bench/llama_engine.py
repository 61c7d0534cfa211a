"""llama.cpp through its C API, with one `llama_decode` and one argmax a token."""

import ctypes
import functools
import logging
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from jobs import Generate, Job, Tokens


@functools.cache
def bindings() -> Any:
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama_cpp.llama_backend_init()
    return llama_cpp


@functools.cache
def _model(path: Path, repacks: bool) -> Any:
    options = bindings().llama_model_default_params()
    options.use_extra_bufts = repacks
    # A mapped file's pages could leave RAM while the others take their turns.
    options.load_mode = bindings().LLAMA_LOAD_MODE_NONE
    model = bindings().llama_model_load_from_file(os.fsencode(path), options)
    if not model:
        raise RuntimeError(f"llama.cpp could not load {path}; delete it to have it written again")
    return model


class _Sequence:
    """One sequence of at most `length` tokens, and its cache."""

    def __init__(self, model: Any, length: int, flash_attention: bool) -> None:
        self.library = library = bindings()
        options = library.llama_context_default_params()
        options.n_ctx = options.n_batch = length
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = (
            library.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if flash_attention
            else library.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self.context = library.llama_init_from_model(model, options)
        if not self.context:
            raise RuntimeError(f"llama.cpp could not make a context of {length} tokens")
        weakref.finalize(self, library.llama_free, self.context)
        self.vocabulary = library.llama_vocab_n_tokens(library.llama_model_get_vocab(model))

    def keep(self, count: int) -> None:
        self.library.llama_memory_seq_rm(self.library.llama_get_memory(self.context), 0, count, -1)

    def extend(self, tokens: Sequence[int], outputs: int = 1) -> Any:
        """Gives the logits of the last `outputs` tokens, which last until the next call."""
        count = len(tokens)
        ids = (ctypes.c_int32 * count)(*tokens)
        wanted = (ctypes.c_int8 * count)(*(i >= count - outputs for i in range(count)))
        batch = self.library.llama_batch_get_one(ids, count)
        batch.logits = wanted
        if status := self.library.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = self.library.llama_get_logits(self.context)
        return numpy.ctypeslib.as_array(logits, (outputs, self.vocabulary))


class _Generation:
    def __init__(self, sequence: _Sequence, job: Job) -> None:
        self.sequence, self.job = sequence, job
        # Without a context, one token still starts the threads before anything is timed.
        sequence.extend(job.context or job.prompts[0][:1])

    def __call__(self) -> list[list[int]]:
        (prompt,) = self.job.prompts
        self.sequence.keep(len(self.job.context))
        answer = [int(self.sequence.extend(prompt).argmax())]
        while len(answer) < self.job.new_tokens:
            answer.append(int(self.sequence.extend(answer[-1:]).argmax()))
        return [answer]


@dataclass(frozen=True)
class Llama:
    path: Path
    weights: str
    flash_attention: bool = False
    repacks: bool = True
    device = "cpu"

    def __str__(self) -> str:
        flash = ", flash attention" if self.flash_attention else ""
        return f"llama.cpp {self.weights}{flash}{'' if self.repacks else ', not repacked'}"

    def _sequence(self, length: int) -> _Sequence:
        return _Sequence(_model(self.path, self.repacks), length, self.flash_attention)

    def warm_up(self) -> None:
        bindings()

    def weight_bytes(self) -> int:
        return int(bindings().llama_model_size(_model(self.path, self.repacks)))

    def prepare(self, job: Job) -> Generate:
        length = len(job.context) + len(job.prompts[0]) + job.new_tokens
        return _Generation(self._sequence(length), job)

    def logits(self, tokens: Tokens) -> Tensor:
        sequence = self._sequence(len(tokens))
        return torch.tensor(sequence.extend(tokens, len(tokens)))


def shortfall(generation: Generate, prompt: Tokens, answer: list[int]) -> float:
    """By how many nats llama.cpp prefers its own choice to each token of an answer, on average."""
    assert isinstance(generation, _Generation)
    generation.sequence.keep(len(generation.job.context))
    logits = generation.sequence.extend([*prompt, *answer[:-1]], len(answer))
    return float((logits.max(1) - logits[range(len(answer)), answer]).mean())
