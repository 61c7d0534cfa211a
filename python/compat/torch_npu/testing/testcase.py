"""A test case that compares tensors, wherever they are."""

import cmath
import contextlib
import importlib.util
import numbers
import os
import random
import re
import sys
import unittest
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_npu.testing._comparison import errors, is_array, on_cpu, why_not_close
from torch_npu.testing.common_utils import set_npu_device

if TYPE_CHECKING or not importlib.util.find_spec("expecttest"):
    from unittest import TestCase as _Base
else:
    from expecttest import TestCase as _Base  # adds assertExpectedInline and its kin

_SEED = 666
_HALVES = (torch.float16, torch.bfloat16)


def _has_items(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes | set | frozenset) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and hasattr(value, "__len__") and not is_scalar


def _is_numeric(value: object) -> bool:
    return is_array(value) or isinstance(value, numbers.Number)


@contextlib.contextmanager
def _all_warnings() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def _is_category(value: object) -> bool:
    return isinstance(value, tuple) or (isinstance(value, type) and issubclass(value, Warning))


class TestCase(_Base):
    precision = 1e-5
    exact_dtype = False
    maxDiff = None
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", _SEED))
        random.seed(seed)
        torch.manual_seed(seed)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(seed)

    def _assert_arrays_equal(self, x: Any, y: Any, limit: float, message: str, exact: bool) -> None:
        first, second = on_cpu(x), on_cpu(y)
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            super().assertEqual(x.is_sparse, y.is_sparse, message)
            if exact:
                super().assertEqual(x.dtype, y.dtype, message)
            # As on a card, `y` is rounded to `x`'s dtype, unless that is a 16-bit float on the CPU.
            if not (x.is_cpu and x.dtype in _HALVES) and first.is_complex() >= second.is_complex():
                second = second.to(first.dtype)
        elif not (_has_items(x) and _has_items(y)) and first.numel() == second.numel() == 1:
            second = second.reshape(first.shape)
        super().assertEqual(first.shape, second.shape, message)
        if first.numel() > 0:
            self.assertLessEqual(errors(first, second).max().item(), limit, message)

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str = "",
        msg: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Numbers, tensors and arrays, nested or not, may differ by at most `prec`.

        Equal infinities always agree.
        """
        message = prec if isinstance(prec, str) else message or msg
        limit = self.precision if prec is None or isinstance(prec, str) else prec
        exact = self.exact_dtype if exact_dtype is None else exact_dtype
        if _is_numeric(x) and _is_numeric(y):
            if is_array(x) or is_array(y):
                self._assert_arrays_equal(x, y, limit, message, exact)
            elif x != y and not (cmath.isnan(x) and cmath.isnan(y)):
                self.assertLessEqual(abs(x - y), limit, message or f"{x} != {y}")
        elif isinstance(x, Mapping) and isinstance(y, Mapping):
            keys = list if isinstance(x, OrderedDict) and isinstance(y, OrderedDict) else set
            super().assertEqual(keys(x), keys(y), message)
            for key in x:
                self.assertEqual(x[key], y[key], limit, message, exact_dtype=exact)
        elif _has_items(x) and _has_items(y):
            super().assertEqual(len(x), len(y), message)
            for own, other in zip(x, y, strict=True):
                self.assertEqual(own, other, limit, message, exact_dtype=exact)
        else:
            super().assertEqual(x, y, message)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        self.assertEqual(x, y, delta if places is None else 10**-places, msg or "")

    def assertNotEqual(
        self, x: Any, y: Any, prec: float | str | None = None, message: str = ""
    ) -> None:
        if all(isinstance(value, numbers.Number) for value in (x, y)) and x != y:
            return  # however little they differ
        try:
            self.assertEqual(x, y, prec)
        except self.failureException:
            return
        self.fail(message or f"{x!r} equals {y!r}")

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        message: str | bool | None = "",
        auto_trans_dtype: bool = False,
    ) -> None:
        """Nearly all errors are within `prec`, absolutely or relatively; `prec16` for 16 bits.

        As on a card, the longer of two sequences may have items to spare, and the fifth argument
        may be `auto_trans_dtype`, which gives `x` the dtype of `y`.
        """
        if isinstance(message, bool):
            auto_trans_dtype = message
            message = ""
        if all(isinstance(v, Sequence) and not isinstance(v, str) for v in (x, y)):
            for own, other in zip(x, y, strict=False):
                self.assertRtolEqual(own, other, prec, prec16, message, auto_trans_dtype)
            return
        if isinstance(x, Sequence):
            x = torch.tensor(x, dtype=on_cpu(y).dtype)
        elif isinstance(y, Sequence):
            y = torch.tensor(y, dtype=on_cpu(x).dtype)
        first, second = on_cpu(x), on_cpu(y)
        first = first.to(second.dtype) if auto_trans_dtype else first
        if first.shape != second.shape:
            problem = f"shape error: {list(first.shape)} != {list(second.shape)}"
        elif first.dtype != second.dtype:
            problem = f"dtype error: {first.dtype} != {second.dtype}"
        elif reason := why_not_close(first, second, prec16 if first.dtype in _HALVES else prec):
            problem = f"result error: {reason}"
        else:
            return
        self.fail(f"{problem} : {message}" if message else problem)

    def assertTensorsSlowEqual(
        self, x: torch.Tensor, y: torch.Tensor, prec: float | None = None, message: str = ""
    ) -> None:
        self.assertEqual(x, y, prec, message, exact_dtype=True)

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        self.assertTrue(any(obj is item for item in iterable), "object not found in iterable")

    def assertNotWarn(self, call_fn: Callable[[], object], msg: str = "") -> None:
        with _all_warnings() as caught:
            call_fn()
        super().assertEqual([str(warning.message) for warning in caught], [], msg)

    def assertWarns(self, call_fn: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Takes a function that must warn, or else unittest's arguments."""
        if _is_category(call_fn):
            return super().assertWarns(call_fn, *args, **kwargs)
        return self.assertWarnsRegex(call_fn, "", *args, **kwargs)

    def assertWarnsRegex(self, call_fn: Any, regex: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """The same, with a pattern for the warning's text."""
        if _is_category(call_fn):
            return super().assertWarnsRegex(call_fn, regex, *args, **kwargs)
        with _all_warnings() as caught:
            call_fn()
        is_found = any(re.search(regex, str(warning.message)) for warning in caught)
        return self.assertTrue(is_found, *args, **kwargs)

    @contextlib.contextmanager
    def maybeWarnsRegex(self, category: type[Warning], regex: str = "") -> Iterator[None]:
        """Fails on any other warning."""
        with _all_warnings() as caught:
            warnings.filterwarnings("ignore", regex, category)
            yield
        super().assertEqual([str(warning.message) for warning in caught], [], "unexpected warnings")

    def genSparseTensor(
        self,
        size: Collection[int],
        sparse_dim: int,
        nnz: int,
        is_uncoalesced: bool,
        device: Any = "cpu",
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A random sparse tensor, and copies of its indices and values."""
        shape, copies = list(size), 2 if is_uncoalesced else 1
        if nnz and 0 in shape[:sparse_dim]:
            raise ValueError(f"A tensor of shape {shape} has no room for {nnz} values")
        places = (torch.rand(sparse_dim, nnz) * torch.tensor(shape[:sparse_dim])[:, None]).long()
        values = torch.randn(copies * nnz, *shape[sparse_dim:])
        made = torch.sparse_coo_tensor(
            places.repeat(1, copies), values, shape, device=device, check_invariants=True
        )
        made = made if is_uncoalesced else made.coalesce()
        return made, made._indices().clone(), made._values().clone()

    def safeCoalesce(self, t: torch.Tensor) -> torch.Tensor:
        coalesced = t.coalesce()
        self.assertEqual(coalesced.to_dense(), t.to_dense())
        return coalesced

    def safeToDense(self, t: torch.Tensor) -> torch.Tensor:
        return self.safeCoalesce(t).to_dense()


def run_tests() -> None:
    unittest.main()
