"""Greedy decoding and sampling, as in transformers' `_sample`, with a few ops for each token.

That loop launches some thirty small ops a token, and each finds the CPU's caches emptied by the
weights. This one keeps its bookkeeping in Python lists, and prepares the model's inputs once.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as every_module
from transformers import generation
from transformers.generation import utils

from torch_cairn import _C
from torch_cairn._optimize.steps import Forward, Step, Steps

_LOOP_METHODS = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# The tensors that this loop knows how to carry from token to token.
_KNOWN_INPUTS = {"attention_mask", "position_ids", "inputs_embeds", "cache", "encoder_outputs"}
_KNOWN_INPUTS |= {"decoder_attention_mask", "decoder_position_ids"}


class _Text:
    """The tokens so far, which are joined into one tensor only when something reads that."""

    def __init__(self, ids: Tensor) -> None:
        self._parts, self.length = [ids], ids.shape[1]

    def append(self, tokens: Tensor) -> None:
        self._parts.append(tokens)
        self.length += 1

    def ids(self) -> Tensor:
        if len(self._parts) > 1:
            self._parts = [torch.cat(self._parts, dim=-1)]
        return self._parts[0]


Processor = Callable[[_Text, Tensor], Tensor]


def fits(model: Any, base: Any, ids: Tensor, options: dict[str, Any]) -> bool:
    """Whether `sample` does all that `base._sample` would with these keyword arguments."""
    config = options["generation_config"]
    hooks = [model._forward_hooks, model._forward_pre_hooks]
    hooks += [every_module._global_forward_hooks, every_module._global_forward_pre_hooks]
    inputs = options.keys() - inspect.signature(base._sample).parameters.keys() - _KNOWN_INPUTS
    return (
        all(getattr(base, name) is getattr(utils.GenerationMixin, name) for name in _LOOP_METHODS)
        and not vars(model).keys() & {"forward", "_compiled_call_impl", *_LOOP_METHODS}
        and not any(hooks)
        and ids.dim() == 2
        and ids.device == model.device
        and not (config.output_attentions or config.output_hidden_states or config.is_assistant)
        and not options.get("synced_gpus")
        and bool(options.get("use_cache"))
        and all(isinstance(options[name], int | None) for name in inputs)
        and not model.is_remote_code()
    )


def _as_it_is(processor: Any) -> Processor:
    return lambda text, scores: processor(text.ids(), scores)


def _no_end_before(length: int, ends: Tensor) -> Processor:
    @functools.cache
    def is_end(vocabulary: int, device: torch.device) -> Tensor:
        return torch.isin(torch.arange(vocabulary, device=device), ends.to(device))

    def process(text: _Text, scores: Tensor) -> Tensor:
        if text.length >= length:
            return scores
        return scores.masked_fill(is_end(scores.shape[-1], scores.device), -math.inf)

    return process


def _on_finite_scores(warper: Any) -> Processor:
    """Top-p sorts all the scores, though top-k has left only a few that have any weight."""

    def process(text: _Text, scores: Tensor) -> Tensor:
        count = max(int((scores != -math.inf).sum(-1).amax()), warper.min_tokens_to_keep)
        # In the order of their tokens, ties fall as they would in the whole vocabulary.
        tokens = scores.topk(min(count, scores.shape[-1])).indices.sort().values
        return scores.scatter(1, tokens, warper(text.ids(), scores.gather(1, tokens)))

    return process


def _processors(given: Any) -> list[Processor]:
    """The same functions, without the list's look at each one's signature for each token."""
    if type(given) is not generation.LogitsProcessorList or any(
        len(inspect.signature(own.__call__).parameters) > 2 for own in given
    ):
        return [_as_it_is(given)]
    processors: list[Processor] = []
    for before, own in zip([None, *given], given, strict=False):
        if type(own) is generation.MinLengthLogitsProcessor:
            own = _no_end_before(own.min_length, own.eos_token_id)
        elif type(own) is generation.MinNewTokensLengthLogitsProcessor:
            own = _no_end_before(own.prompt_length_to_skip + own.min_new_tokens, own.eos_token_id)
        elif (
            type(before) is generation.TopKLogitsWarper
            and type(own) is generation.TopPLogitsWarper
            and own.filter_value == -math.inf
        ):
            own = _on_finite_scores(own)
        else:
            own = _as_it_is(own)
        processors.append(own)
    return processors


class _Stopping:
    """Which rows have finished. The usual two criteria are checked without any op."""

    def __init__(self, criteria: Any, rows: int) -> None:
        self.finished = [False] * rows
        self.pads = any(hasattr(own, "eos_token_id") for own in criteria)
        self._ends: set[int] = set()
        self._lengths, self._others = [], generation.StoppingCriteriaList()
        for own in criteria:
            if type(own) is generation.EosTokenCriteria:
                self._ends.update(own.eos_token_id.flatten().tolist())
            elif type(own) is generation.MaxLengthCriteria:
                self._lengths.append(own)
            else:
                self._others.append(own)

    def update(self, text: _Text, tokens: list[int], scores: object) -> None:
        done = [token in self._ends for token in tokens]
        for own in self._lengths:
            if text.length >= own.max_length:
                done = [True] * len(tokens)
            elif text.length - 1 == own.max_position_embeddings:
                own(text.ids(), scores)  # for its warning
        others = self._others(text.ids(), scores).tolist() if self._others else done
        self.finished = [any(row) for row in zip(self.finished, done, others, strict=True)]


class _Decoder:
    """The forward pass for each token after the prompt. It also readies its own next inputs.

    If it `picks`, that includes the likeliest tokens. Otherwise the caller writes `tokens`.
    """

    def __init__(self, steps: Steps, forward: Forward, inputs: dict[str, Any], picks: bool) -> None:
        self._steps, self._forward, self._inputs, self._picks = steps, forward, inputs, picks
        self.tokens: Tensor = inputs[f"{steps.prefix}input_ids"]
        self._unmasked = 0  # tokens that the mask among the inputs has no columns for yet
        self._step: Step | None = None

    def _run_and_advance(self, model: Any, **inputs: Any) -> dict[str, Any]:
        output = self._forward(model, **inputs, return_dict=True)
        if (positions := inputs.get(f"{self._steps.prefix}position_ids")) is not None:
            positions.add_(1)
        logits = output.logits[:, -1]
        if not self._picks:
            return {"cache": output.get("cache"), "result": logits.to(torch.float32, copy=True)}
        tokens = logits.argmax(-1, keepdim=True)
        self.tokens.copy_(tokens)
        return {"cache": output.get("cache"), "result": tokens}

    def run(self, checks: bool) -> Tensor:
        """The tokens that it picks, or else the logits."""
        output = self._step and self._step.run(checks)
        if not output:
            name = f"{self._steps.prefix}attention_mask"
            if (mask := self._inputs.get(name)) is not None:
                self._inputs[name] = torch.nn.functional.pad(mask, (0, self._unmasked), value=1)
            output = self._steps.run(self._run_and_advance, self._inputs, ("sample", self._picks))
            self._inputs["cache"] = output["cache"]
            self._unmasked, self._step, self._steps.latest = 0, self._steps.latest, None
        self._unmasked += 1
        result: Tensor = output["result"]
        return result

    def close(self) -> None:
        self._step = None  # a cycle, which would keep the cache's memory


@functools.cache
def _chooser(samples: bool, device: int) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """Over a vocabulary, generated code is several times as fast as these ops are alone."""

    def choose(scores: Tensor) -> tuple[Tensor]:
        if samples:
            return (torch.multinomial(scores.softmax(-1), 1),)
        return (scores.argmax(-1, keepdim=True),)

    return _C.Plans(choose, False, device).run


def _runs_users_code(*callbacks: Any) -> bool:
    """Which may change the model between tokens."""
    return any(
        kind is generation.PrefixConstrainedLogitsProcessor
        or not kind.__module__.startswith("transformers.")
        for kind in {type(own) for own in callbacks if own is not None}
    )


def sample(
    steps: Steps,
    forward: Forward,
    ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **options: Any,
) -> Any:
    model, config, text = steps.model, generation_config, _Text(ids)
    processors, stopping = _processors(logits_processor), _Stopping(stopping_criteria, len(ids))
    checks = _runs_users_code(*logits_processor, *stopping_criteria, streamer)
    is_dict, has_encoder = config.return_dict_in_generate, model.config.is_encoder_decoder
    all_scores: Any = () if is_dict and config.output_scores else None
    all_logits: Any = () if is_dict and config.output_logits else None
    picks = not (processors or config.do_sample) and all_scores is None and all_logits is None
    choose = _chooser(bool(config.do_sample), ids.device.index)
    output = model._prefill(ids, config, options)
    options = model._update_model_kwargs_for_generation(output, options, has_encoder)
    result, decoder = output.logits[:, -1].to(torch.float32, copy=True), None
    del output
    with contextlib.ExitStack() as stack:
        while True:
            if decoder and picks:
                tokens = result
            else:
                scores = result
                for process in processors:
                    scores = process(text, scores)
                if all_scores is not None:
                    all_scores += (scores,)
                if all_logits is not None:
                    all_logits += (result,)
                (tokens,) = choose(scores)
            if stopping.pads and any(stopping.finished):
                finished = torch.tensor(stopping.finished, device=ids.device)[:, None]
                tokens = torch.where(finished, config._pad_token_tensor.view(-1, 1), tokens)
            if decoder and tokens is not result:
                decoder.tokens.copy_(tokens)
            chosen = [token for (token,) in tokens.tolist()]
            text.append(tokens)
            stopping.update(text, chosen, all_scores)
            if streamer is not None:
                streamer.put(torch.tensor(chosen, device="cpu"))
            if all(stopping.finished):
                break
            if not decoder:
                inputs = model.prepare_inputs_for_generation(text.ids(), 1, **options)
                decoder = _Decoder(steps, forward, inputs, picks)
                stack.callback(decoder.close)
            result = decoder.run(checks)
    if streamer is not None:
        streamer.end()
    if not is_dict:
        return text.ids()
    kind = utils.GenerateEncoderDecoderOutput if has_encoder else utils.GenerateDecoderOnlyOutput
    return kind(sequences=text.ids(), scores=all_scores, logits=all_logits, cache=options["cache"])
