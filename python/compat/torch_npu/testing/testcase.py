"""A test case that compares tensors, wherever they are."""

import numbers
import random
import sys
import unittest
from collections.abc import Mapping
from typing import Any

import torch

_SEED = 666


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) or hasattr(value, "__array__")


def _on_cpu(value: Any) -> torch.Tensor:
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    if not isinstance(value, torch.Tensor) and hasattr(value, "copy"):
        value = value.copy()  # NumPy's negative strides
    return torch.as_tensor(value).detach().cpu()


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _errors(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Absolute differences. Equal infinities and two NaNs agree, and one NaN is infinitely far."""
    gaps = (_widened(x) - _widened(y)).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in (x, y)):
        gaps = gaps.clamp(min=1)  # float64 cannot tell large neighbours apart
    return gaps.masked_fill((x == y) | (x.isnan() & y.isnan()), 0)


class TestCase(unittest.TestCase):
    precision = 1e-5

    def setUp(self) -> None:
        random.seed(_SEED)
        torch.manual_seed(_SEED)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(_SEED)

    def assertEqual(  # type: ignore[override]
        self, x: Any, y: Any, prec: float | str | None = None, message: str = "", msg: str = ""
    ) -> None:
        """Numbers, tensors and arrays, nested or not, may differ by at most `prec`."""
        message = prec if isinstance(prec, str) else message or msg
        limit = self.precision if prec is None or isinstance(prec, str) else prec
        if _is_array(x) or _is_array(y) or all(isinstance(v, numbers.Number) for v in (x, y)):
            first, second = _on_cpu(x), _on_cpu(y)
            if not (_is_array(x) and _is_array(y)) and first.numel() == second.numel() == 1:
                second = second.reshape(first.shape)
            super().assertEqual(first.shape, second.shape, message)
            if first.numel() > 0:
                self.assertLessEqual(_errors(first, second).max().item(), limit, message)
        elif isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), message)
            for key in x:
                self.assertEqual(x[key], y[key], limit, message)
        elif isinstance(x, list | tuple) and isinstance(y, list | tuple):
            super().assertEqual(len(x), len(y), message)
            for own, other in zip(x, y, strict=True):
                self.assertEqual(own, other, limit, message)
        else:
            super().assertEqual(x, y, message)

    def assertNotEqual(
        self, x: Any, y: Any, prec: float | str | None = None, message: str = ""
    ) -> None:
        try:
            self.assertEqual(x, y, prec)
        except self.failureException:
            return
        self.fail(message or f"{x!r} equals {y!r}")

    def assertRtolEqual(
        self, x: Any, y: Any, prec: float = 1e-4, prec16: float = 1e-3, message: str = ""
    ) -> None:
        """Each error is within the limit, absolutely or relatively. 16-bit floats use `prec16`."""
        if isinstance(x, list | tuple) and isinstance(y, list | tuple):
            super().assertEqual(len(x), len(y), message)
            for own, other in zip(x, y, strict=True):
                self.assertRtolEqual(own, other, prec, prec16, message)
            return
        first, second = _on_cpu(x), _on_cpu(y)
        super().assertEqual((first.shape, first.dtype), (second.shape, second.dtype), message)
        limit = prec16 if first.dtype in (torch.float16, torch.bfloat16) else prec
        if not (first.is_floating_point() or first.is_complex()):
            limit = 0
        scale = torch.maximum(_widened(first).abs(), _widened(second).abs())
        wrong = _errors(first, second) > limit * scale.nan_to_num(1, 1).clamp(min=1)
        self.assertFalse(wrong.any().item(), message or f"{int(wrong.sum())} elements differ")


def run_tests() -> None:
    unittest.main()
