"""Writes a small model file with every opcode that a file may hold, and what its calls should give.

`python tests/release/pin_model.py tests/release/model-vN` pins a new version of the format.
"""

import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

import torch_cairn


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 4)
        self.convolution = nn.Conv2d(2, 4, 3, stride=2, padding=1)
        self.experts = nn.Parameter(torch.randn(2, 4, 32))
        self.packed = nn.Sequential(nn.Embedding(16, 32), nn.Linear(32, 16))
        torch_cairn.quantize(self.packed, "int4")
        self.register_buffer("ends", torch.tensor([1, 4], dtype=torch.int32))
        self.register_buffer("total", torch.ones(4))
        self.register_buffer("cache", torch.zeros(16, 4))

    def forward(self, x, ids):
        image, heads = x.view(1, 2, 8, 8), x.view(1, 2, 4, 16)
        weight = self.packed[1].weight
        stack = weight.packed.expand(2, -1, -1).contiguous()
        values, order = x[0, :8].sort(descending=True)
        # Large enough for Winograd's method, though made from little.
        planes = (x[0].view(1, 32, 1, 1) * x[1].view(32, 1) * x[2]).contiguous()
        taps = (x[3].view(32, 1, 1, 1) * x[0].view(32, 1, 1) * x[1, :9].view(3, 3)).contiguous()
        return {
            "softmax": F.gelu(self.linear(F.layer_norm(x, (32,)))).softmax(-1),
            "quotient": 100 // (ids + 1),
            "argmax": x.argmax(1),
            "half": x[0, :4].bfloat16() > x[1, :4].half(),
            "grouped": torch._grouped_mm(x, self.experts.mT, self.ends),
            "embedded": self.packed[0](ids)[:, :4],
            "quantized": self.packed[1](x)[:, :4],
            "quantized_groups": torch.ops.cairn.quantized_linear(
                x, stack, weight.format, 16, None, self.ends
            )[:, :4],
            "pooled": F.max_pool2d(self.convolution(image), 2),
            "resized": F.interpolate(image, (3, 2), mode="bilinear"),
            "winograd": F.conv2d(planes, taps, padding=1)[0, 0, :2, :4] / 100,
            "attention": F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[
                ..., 0
            ],
            "gathered": x[0, ids],
            "scan": x[0, :8].cumsum(0),
            "order": order,
            "search": torch.multinomial(values.abs(), 4, replacement=True),
        }

    def step(self, x, ids):
        self.cache.index_add_(0, ids, self.total.mul_(2) * x[:, :4])
        return {"cache": self.cache.sum(0), "noise": torch.rand_like(self.total) + self.total}


def main(folder):
    torch.manual_seed(0)
    model = Everything().npu()
    inputs = {"x": torch.randn(4, 32).npu(), "ids": torch.tensor([3, 15, 0, 3]).npu()}
    folder.mkdir()
    torch_cairn.export(model, inputs, folder / "model.safetensors", methods={"step": inputs})
    with torch.no_grad():
        outputs = {
            f"{number}.{method}.{name}": own.cpu().contiguous()
            for number, method in enumerate(["forward", "step", "step"])
            for name, own in getattr(model, method)(**inputs).items()
        }
    inputs = {name: own.cpu() for name, own in inputs.items()}
    safetensors.torch.save_file(inputs, folder / "inputs.safetensors")
    safetensors.torch.save_file(outputs, folder / "outputs.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
