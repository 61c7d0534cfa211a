"""Quantised weights, and the models that hold them."""

from torch_cairn._quantization import products, views  # noqa: F401  (they register the weight's ops)
from torch_cairn._quantization.formats import Format
from torch_cairn._quantization.layers import plan
from torch_cairn._quantization.model import adopt, quantize
from torch_cairn._quantization.weight import QuantizedWeight

__all__ = ["Format", "QuantizedWeight", "adopt", "plan", "quantize"]
