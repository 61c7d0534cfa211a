"""Greedy decoding and sampling, as in transformers' `_sample`, with a few ops for each token.

That loop launches some thirty small ops a token, and each finds the CPU's caches emptied by the
weights. This one keeps its bookkeeping in Python lists, and prepares the model's inputs once.
"""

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

from torch_cairn._optimize.steps import Step, Steps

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
    hooks = (model._forward_hooks, model._forward_pre_hooks)
    hooks += (every_module._global_forward_hooks, every_module._global_forward_pre_hooks)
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
    """The model's forward pass for each token after the prompt."""

    def __init__(self, steps: Steps, inputs: dict[str, Any], checks: bool) -> None:
        self._steps, self._inputs, self._checks = steps, inputs, checks
        self._tokens = inputs[f"{steps.prefix}input_ids"]
        self._positions = inputs.get(f"{steps.prefix}position_ids")
        self._unmasked = 0  # tokens that the mask among the inputs has no columns for yet
        self._step: Step | None = None

    def feed(self, tokens: Tensor) -> None:
        """It queues its ops before the tokens are known."""
        self._tokens.copy_(tokens)
        if self._positions is not None:
            self._positions.add_(1)
        self._unmasked += 1
        if self._step and not self._step.advance():
            self._step = None

    def logits(self) -> Tensor:
        if self._step and (logits := self._step.run(self._checks)) is not None:
            return logits
        if (mask := self._inputs.get(name := f"{self._steps.prefix}attention_mask")) is not None:
            self._inputs[name] = torch.nn.functional.pad(mask, (0, self._unmasked), value=1)
        self._unmasked, self._steps.latest = 0, None
        output = self._steps.model(**self._inputs, return_dict=True)
        self._inputs["cache"], self._step = output.get("cache"), self._steps.latest
        last: Tensor = output.logits
        return last


def _runs_users_code(*callbacks: Any) -> bool:
    """Which may change the model between tokens."""
    return any(
        kind is generation.PrefixConstrainedLogitsProcessor
        or not kind.__module__.startswith("transformers.")
        for kind in {type(own) for own in callbacks if own is not None}
    )


def sample(
    steps: Steps,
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
    output = model._prefill(ids, config, options)
    options = model._update_model_kwargs_for_generation(output, options, has_encoder)
    logits, decoder = output.logits, None
    del output
    while True:
        scores = logits = logits[:, -1]
        if processors or is_dict or config.do_sample:  # the largest is the same in any dtype
            scores = logits = logits.to(torch.float32, copy=True)
        for process in processors:
            scores = process(text, scores)
        if all_scores is not None:
            all_scores += (scores,)
        if all_logits is not None:
            all_logits += (logits,)
        if config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1)
        else:
            tokens = scores.argmax(-1, keepdim=True)
        if stopping.pads and any(stopping.finished):
            finished = torch.tensor(stopping.finished, device=ids.device)[:, None]
            tokens = torch.where(finished, config._pad_token_tensor.view(-1, 1), tokens)
        text.append(tokens)
        if decoder:
            decoder.feed(tokens)
        chosen = [token for (token,) in tokens.tolist()]
        stopping.update(text, chosen, all_scores)
        if streamer is not None:
            streamer.put(torch.tensor(chosen, device="cpu"))
        if all(stopping.finished):
            break
        if not decoder:
            inputs = model.prepare_inputs_for_generation(text.ids(), 1, **options)
            decoder = _Decoder(steps, inputs, checks)
        logits = decoder.logits()
    if streamer is not None:
        streamer.end()
    if not is_dict:
        return text.ids()
    kind = utils.GenerateEncoderDecoderOutput if has_encoder else utils.GenerateDecoderOnlyOutput
    return kind(sequences=text.ids(), scores=all_scores, logits=all_logits, cache=options["cache"])
