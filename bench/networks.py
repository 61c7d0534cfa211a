"""Vision, speech, text and recurrent networks, built from their configurations."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from rows import quiet_transformers


class Source(Protocol):
    """A library's way to make, save and load a model."""

    def model_class(self) -> Any:
        """Imports all that the model needs."""

    def build(self) -> nn.Module: ...

    def save(self, model: Any, folder: Path) -> None: ...

    def load(self, folder: Path, device: str) -> nn.Module: ...


@dataclass(frozen=True)
class StateDict:
    """A model whose users build it, and then load its state."""

    model_class: Callable[[], Callable[[], nn.Module]]

    def build(self) -> nn.Module:
        return self.model_class()()

    def save(self, model: Any, folder: Path) -> None:
        torch.save(model.state_dict(), folder / "state.pt")

    def load(self, folder: Path, device: str) -> nn.Module:
        with torch.device("meta"):
            model = self.build()
        model.load_state_dict(torch.load(folder / "state.pt", map_location=device), assign=True)
        return model


@dataclass(frozen=True)
class Transformers:
    family: str
    name: str
    sizes: dict[str, Any]
    options: dict[str, Any]

    def model_class(self) -> Any:
        module = getattr(quiet_transformers().models, self.family)
        return getattr(getattr(module, f"modeling_{self.family}"), self.name)

    def build(self) -> Any:
        return self.model_class()(self.model_class().config_class(**self.sizes), **self.options)

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)

    def load(self, folder: Path, device: str) -> Any:
        return self.model_class().from_pretrained(folder, device_map=device, **self.options)


class UNet:
    def model_class(self) -> Any:
        quiet_transformers()
        os.environ["DIFFUSERS_VERBOSITY"] = "error"
        from diffusers import UNet2DModel

        return UNet2DModel

    def build(self) -> Any:
        return self.model_class()(
            sample_size=32,
            block_out_channels=(64, 128, 128),
            down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
            attention_head_dim=32,
        )

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)

    def load(self, folder: Path, device: str) -> Any:
        return self.model_class().from_pretrained(folder).to(device)


def _timm_class(name: str) -> Callable[[], nn.Module]:
    import timm

    return partial(timm.create_model, name)


def timm_model(name: str) -> StateDict:
    return StateDict(partial(_timm_class, name))


def _bert(**sizes: int) -> Transformers:
    return Transformers("bert", "BertModel", sizes, {"add_pooling_layer": False})


def _normal(*shape: int) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: (torch.randn(shape),)


def _tokens(*shape: int) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: (torch.randint(1000, 30000, shape),)


class MainResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Any:
        result = self.model(*inputs)
        return result if isinstance(result, Tensor) else result[0]


@dataclass(frozen=True)
class Network:
    source: Source
    inputs: Callable[[], tuple[Tensor, ...]]
    is_transformer: bool = False

    @torch.no_grad()
    def with_random_weights(self) -> nn.Module:
        """Biases and scales start as zeros and ones, which an exporter would drop. Batch norms
        take the statistics of random inputs, so that activations neither die out nor blow up."""
        model = self.source.build().eval()
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        if norms := [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]:
            for norm in norms:
                norm.train().momentum = 1.0
            model(torch.cat([self.inputs()[0][:1] for _ in range(2)]))
        return model.eval()


def folder_of(cache: Path, name: str) -> Path:
    return cache / "networks" / re.sub(r"\W+", "-", name)


_IMAGE = _normal(1, 3, 224, 224)
_MINILM = _bert(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
_WHISPER_TINY = {"d_model": 384, "encoder_layers": 4, "encoder_attention_heads": 6}

# The geometric means are over these.
MAIN = {
    "ResNet-50": Network(timm_model("resnet50"), _IMAGE),
    "MobileNetV3-Large": Network(timm_model("mobilenetv3_large_100"), _IMAGE),
    "ViT-S/16": Network(timm_model("vit_small_patch16_224"), _IMAGE, True),
    "BERT-base, 128 tokens": Network(_bert(), _tokens(1, 128), True),
    "MiniLM-L6, 8 by 64": Network(_MINILM, _tokens(8, 64), True),
    "Whisper-tiny's encoder": Network(
        Transformers("whisper", "WhisperEncoder", _WHISPER_TINY, {}), _normal(1, 80, 3000), True
    ),
    "LSTM, 2 by 512": Network(
        StateDict(lambda: partial(nn.LSTM, 512, 512, 2)), _normal(64, 4, 512)
    ),
    "UNet": Network(UNet(), lambda: (torch.randn(1, 3, 32, 32), torch.tensor([500]))),
}
BATCHED = {"ResNet-50, batch 16": Network(timm_model("resnet50"), _normal(16, 3, 224, 224))}
# These have no target. They show whether what was tuned on the others carries over.
FURTHER = {
    "ConvNeXt-T": Network(timm_model("convnext_tiny"), _IMAGE),
    "EfficientNet-B0": Network(timm_model("efficientnet_b0"), _IMAGE),
    "ResNeXt-50": Network(timm_model("resnext50_32x4d"), _IMAGE),
}
NETWORKS = MAIN | BATCHED | FURTHER
