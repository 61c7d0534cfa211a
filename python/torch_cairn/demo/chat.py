"""A conversation with a model: a line of input is a message, and answers are streamed."""

import contextlib
import io
import itertools
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

import torch_cairn
from torch_cairn._hub.loading import load_model, load_tokenizer

Message = dict[str, str]


class MessageTooLongError(ValueError):
    pass


def _tell(text: str) -> None:
    """Standard output has the answers alone."""
    print(f"[{text}]", file=sys.stderr)


class Conversation:
    """The messages so far, and a cache of the tokens that the model has already read."""

    def __init__(self, model: Any, tokenizer: Any, answer_tokens: int) -> None:
        self.model, self.tokenizer, self.answer_tokens = model, tokenizer, answer_tokens
        config = model.config.get_text_config(decoder=True)
        self.context: int = getattr(config, "max_position_embeddings", None) or sys.maxsize
        self.history: list[Message] = []
        self.cache: Any = None
        self.cached: list[int] = []

    def _encode(self, messages: list[Message]) -> list[int]:
        encoded = self.tokenizer.apply_chat_template(
            messages,
            add_generation_prompt=True,
            return_dict=True,
            tokenizer_kwargs={"verbose": False},  # of a length that is about to be cut
        )
        return list(encoded["input_ids"])

    def _fit(self, message: Message) -> tuple[list[Message], list[int]]:
        """As much of the history as leaves room to answer, with the message; and their tokens."""
        messages = [*self.history, message]
        prompt = self._encode(messages)
        if len(prompt) > self.context - min(self.answer_tokens, self.context // 4):
            # Whatever follows a cut must be read again, so one cut makes room for many turns.
            while len(messages) > 1 and len(prompt) > self.context // 2:
                messages = messages[2:]
                prompt = self._encode(messages)
        if len(prompt) >= self.context:
            raise MessageTooLongError(
                f"That message takes {len(prompt):,} tokens, which leaves none of the model's "
                f"{self.context:,} for an answer. Send a shorter one."
            )
        if dropped := len(self.history) + 1 - len(messages):
            _tell(f"To fit {self.context:,} tokens, the oldest {dropped} messages are forgotten.")
        return messages, prompt

    def _rewind(self, prompt: list[int]) -> None:
        """Keep what the cache shares with the prompt, whose last token must still be read. They
        differ after a cut, and where the template or the tokenizer respells an answer."""
        from transformers import DynamicCache

        pairs = zip(self.cached, prompt[:-1], strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        cache, stale = self.cache, len(self.cached) - shared
        # Sliding windows and recurrent states have forgotten what they would go back to.
        if not shared or (stale and any((*cache.is_sliding, *cache.is_linear))):
            self.cache = DynamicCache(config=self.model.config)
        elif stale:
            cache.crop(-stale)

    def answer(self, text: str, is_stopped: Callable[[], bool]) -> None:
        from transformers import TextStreamer

        messages, prompt = self._fit({"role": "user", "content": text})
        self._rewind(prompt)
        inputs = torch.tensor([prompt], device=self.model.device)
        limit = min(self.answer_tokens, self.context - len(prompt))

        def stop(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return tokens.new_full((1,), is_stopped(), dtype=torch.bool)

        tokens = self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            cache=self.cache,
            use_cache=True,
            cache_implementation=None,
            num_beams=1,
            max_length=None,
            max_new_tokens=limit,
            pad_token_id=0,
            streamer=TextStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True),
            stopping_criteria=[stop],
        )[0].tolist()
        self.cached, new = tokens[:-1], tokens[len(prompt) :]
        answer = self.tokenizer.decode(new, skip_special_tokens=True)
        self.history = [*messages, {"role": "assistant", "content": answer}]
        if len(new) == limit:
            reason = "--tokens" if limit == self.answer_tokens else "the model's context"
            _tell(f"The answer has reached the {limit:,} tokens that {reason} allows.")


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Gives whether Ctrl-C was pressed. An exception could come between two layers of the cache,
    so only a second press raises one."""
    is_pressed = False

    def press(*_: object) -> None:
        nonlocal is_pressed
        if is_pressed:
            raise KeyboardInterrupt
        is_pressed = True

    previous = signal.signal(signal.SIGINT, press)
    try:
        yield lambda: is_pressed
    finally:
        signal.signal(signal.SIGINT, previous)


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from sys.stdin
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (it gives input() its editing keys)
    _tell("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError):
        while True:
            print()
            yield input("> ")
    print()


def chat(name: str, quantize: str | None, answer_tokens: int) -> None:
    tokenizer = load_tokenizer(name)
    if not tokenizer.chat_template:
        raise ValueError(
            f"{name} has no chat template, so it was not made for conversation. Choose an "
            f"instruction-tuned model, or continue a text with: demo --model {name} --prompt TEXT"
        )
    model = torch_cairn.optimize(load_model(name, "npu", quantize=quantize))
    conversation = Conversation(model, tokenizer, answer_tokens)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # whatever their encoding cannot express
    for text in filter(None, map(str.strip, _lines())):
        try:
            with _deferred_interrupt() as is_stopped:
                conversation.answer(text, is_stopped)
        except MessageTooLongError as error:
            _tell(str(error))
