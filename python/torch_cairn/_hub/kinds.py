"""The export command: tells a model's kind from its config, and chooses its entry points."""

import dataclasses
import inspect
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torch_cairn
from torch_cairn._hub.loading import load_config, load_model

# Each doubles the one before, so that padding at most doubles a call's work.
_LENGTHS = (16, 32, 64, 128, 256, 512)
# The tokens in one call of a decoder. Attention changes kernels above 16 queries, so a prompt that
# is padded to the next of these meets the same kernel as it would whole.
_PIECES = (1, 4, 16, 32, 64, 128, 256)
# Each session has a cache for the whole context, which at a model's own limit can take gigabytes.
_CONTEXT = 4096
_IMAGE_SIDE = 224

_TEXT_HEADS = (
    "MASKED_LM",
    "PRETRAINING",
    "QUESTION_ANSWERING",
    "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLASSIFICATION",
)

Example = dict[str, Tensor]


@dataclasses.dataclass
class Sizes:
    """The command's flags. None stands for the default."""

    batch: list[int] | None = None
    lengths: list[int] | None = None
    image_size: list[int] | None = None
    context: int | None = None


@dataclasses.dataclass
class _Entries:
    module: nn.Module
    examples: list[Example]
    summary: list[str]
    methods: dict[str, Any] | None = None


def _either(sizes: list[int]) -> str:
    return "|".join(map(str, sizes))


def _most_tokens(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    limit: int = getattr(config, "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        limit -= padding + 1  # RoBERTa's positions start after that row
    return limit if limit > 0 else None


def _check_length(flag: str, length: int, limit: int | None) -> None:
    if limit and length > limit:
        raise ValueError(f"{flag} {length} is more than the model's {limit} positions")


def _tokens(model: Any, batch: int, length: int) -> Tensor:
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    return torch.randint(vocabulary, (batch, length), generator=torch.Generator()).to("npu")


def _encoder(model: Any, sizes: Sizes) -> _Entries:
    limit = _most_tokens(model)
    lengths = sorted(set(sizes.lengths or [min(own, limit or own) for own in _LENGTHS]))
    _check_length("--lengths", lengths[-1], limit)
    batches = sorted(set(sizes.batch or [1]))
    model.config.use_cache = False
    has_types = "token_type_ids" in inspect.signature(model.forward).parameters
    has_types &= getattr(model.config, "type_vocab_size", 0) > 0
    examples = []
    for batch, length in itertools.product(batches, lengths):
        places = torch.arange(length, device="npu").repeat(batch, 1)
        mask = (places <= length * 3 // 4).long()
        examples.append({"input_ids": _tokens(model, batch, length), "attention_mask": mask})
        if has_types:
            types = places * model.config.type_vocab_size // length
            examples.append(examples[-1] | {"token_type_ids": types})
    names = "input_ids, attention_mask" + ("[, token_type_ids]" if has_types else "")
    summary = f"forward({names}): each int64 [{_either(batches)}, {_either(lengths)}]"
    return _Entries(model, examples, [summary])


def _image_shape(model: Any) -> tuple[int, int, int]:
    """Reads the processor's settings, since running it would need Pillow."""
    from transformers.models.auto.image_processing_auto import get_image_processor_config

    if timm_shape := getattr(model.config, "pretrained_cfg", {}).get("input_size"):
        return timm_shape[0], timm_shape[1], timm_shape[2]
    config = getattr(model.config, "vision_config", model.config)
    processor = get_image_processor_config(model.name_or_path)
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = crop or processor.get("size") or getattr(config, "image_size", None) or _IMAGE_SIDE
    if isinstance(size, dict):
        side = size.get("shortest_edge") or size.get("longest_edge") or _IMAGE_SIDE
        size = size.get("height") or side, size.get("width") or side
    height, width = (size, size) if isinstance(size, int) else size
    return getattr(config, "num_channels", 3), height, width


def _image_model(model: Any, sizes: Sizes) -> _Entries:
    channels, height, width = _image_shape(model)
    height, width = sizes.image_size or (height, width)
    batches = sorted(set(sizes.batch or [1]))
    images = [torch.randn(own, channels, height, width, dtype=model.dtype) for own in batches]
    dtype = str(model.dtype).removeprefix("torch.")
    summary = f"forward(pixel_values): {dtype} [{_either(batches)}, {channels}, {height}, {width}]"
    return _Entries(model, [{"pixel_values": own.to("npu")} for own in images], [summary])


def _decoder(model: Any, sizes: Sizes) -> _Entries:
    from torch_cairn._hub.decoder import PADDING, Decoder

    limit = _most_tokens(model)
    context = sizes.context or min(_CONTEXT, limit or _CONTEXT)
    _check_length("--context", context, limit)
    pieces = sorted({min(own, context) for own in _PIECES})
    examples = [{"input_ids": _tokens(model, 1, own)} for own in pieces]
    for example in examples:  # the export's check reads them one after another
        example["input_ids"][:, context // len(pieces) :] = PADDING
    summary = [
        f"forward(input_ids): int64 [1, {_either(pieces)}], padded with {PADDING}",
        f"reset(): empties the cache, which holds {context} tokens",
    ]
    return _Entries(Decoder(model, context, pieces[-1]).eval(), examples, summary, {"reset": ()})


@dataclasses.dataclass
class _Kind:
    title: str
    flags: tuple[str, ...]
    entries: Callable[[Any, Sizes], _Entries]


_ENCODER = _Kind("an encoder", ("batch", "lengths"), _encoder)
_IMAGE_CLASSIFIER = _Kind("an image classifier", ("batch", "image_size"), _image_model)
_IMAGE_ENCODER = dataclasses.replace(_IMAGE_CLASSIFIER, title="an image encoder")
_DECODER = _Kind("a decoder", ("context",), _decoder)


def _classes(config: Any, *tasks: str) -> set[str]:
    """The names of transformers' classes for these tasks. The task "" is the model with no head."""
    from transformers.models.auto import modeling_auto

    found: set[str] = set()
    for task in tasks:
        table = getattr(modeling_auto, f"MODEL_{task and f'FOR_{task}_'}MAPPING_NAMES")
        names = table.get(config.model_type, ())
        found.update([names] if isinstance(names, str) else names)
    return found


def _kind_of(name: str) -> tuple[_Kind, str]:
    """With it comes the class to load, which has the head that the checkpoint was saved with."""
    config = load_config(name)
    saved = (config.architectures or [""])[0]

    def is_saved_for(*tasks: str) -> bool:
        classes = _classes(config, *tasks)
        return saved in classes if saved else bool(classes)

    if is_saved_for("IMAGE_CLASSIFICATION"):
        return _IMAGE_CLASSIFIER, saved or "AutoModelForImageClassification"
    if is_saved_for("TEXT_ENCODING") and (saved or not config.is_encoder_decoder):
        return _ENCODER, saved or "AutoModelForTextEncoding"
    if not config.is_encoder_decoder:
        if _classes(config, "CAUSAL_LM") and is_saved_for("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"):
            return _DECODER, "AutoModelForCausalLM"
        if _classes(config, "MASKED_LM", "CAUSAL_LM") and is_saved_for("", *_TEXT_HEADS):
            return _ENCODER, saved or "AutoModel"
        has_text = config.get_text_config() is not config
        if _classes(config, "IMAGE_CLASSIFICATION") and is_saved_for("") and not has_text:
            return _IMAGE_ENCODER, saved
    raise ValueError(
        f"{name} is a {saved or config.model_type}, and this command takes only encoders, image "
        "classifiers and decoders. For another kind, call torch_cairn.export with example inputs"
    )


def export(name: str, path: Path, quantize: str | None, sizes: Sizes) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent}")
    kind, class_name = _kind_of(name)
    for flag, value in vars(sizes).items():
        if value and flag not in kind.flags:
            raise ValueError(f"{name} is {kind.title}, which takes no --{flag.replace('_', '-')}")
    model = load_model(name, "npu", quantize=quantize, class_name=class_name)
    if quantize and not any(hasattr(weight, "packed") for weight in model.parameters()):
        print(f"{name} has no layer that can be quantised, so it stays float", file=sys.stderr)
    entries = kind.entries(model, sizes)
    torch_cairn.export(entries.module, entries.examples, path, methods=entries.methods)
    size = path.stat().st_size / 2**20
    print(f"Wrote {path} ({size:,.1f} MiB): {type(model).__name__}, {kind.title}")
    for line in entries.summary:
        print(f"  {line}")
