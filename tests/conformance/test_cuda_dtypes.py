"""Whatever OpInfo says that CUDA's kernels take and the CPU's do not, npu takes too.

There is no CPU result in such a dtype, so the reference is the CPU's in the widest of its kind.
"""

import itertools

import pytest
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map

from compare import assert_same_bits, on_cpu
from samples import Call
from unsupported import NO_REFERENCE, UNSUPPORTED

pytestmark = pytest.mark.filterwarnings("ignore")

MOST_SAMPLES = 12
# Of the largest element: a few roundings, since a composite op rounds after each of its steps.
ROUNDINGS = 8
# Its bias's gradient is a sum of thousands of rounded terms, which cancel.
GRADIENT_ROUNDINGS = {"nn.functional.conv_transpose3d": 64}
# The other entries' results have their input's dtype.
CHANGE_DTYPE = ("fft.", "stft", "angle", "trace", "nn.functional.softsign")


def extra_dtypes(entry):
    forward = entry.supported_dtypes("cuda") - entry.supported_dtypes("cpu")
    backward = entry.supported_backward_dtypes("cuda") - entry.supported_backward_dtypes("cpu")
    return sorted(forward | backward, key=str)


CASES = [
    pytest.param(entry, dtype, id=f"{entry.full_name}-{dtype}")
    for entry in database.op_db
    if entry.full_name not in UNSUPPORTED | NO_REFERENCE
    for dtype in extra_dtypes(entry)
]


def widest(dtype, entry):
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point or entry.name == "histc" else torch.int64


def reference_call(entry, sample, dtype):
    def widen(value):
        if isinstance(value, torch.Tensor) and value.dtype == dtype:
            return value.detach().to(widest(dtype, entry)).requires_grad_(value.requires_grad)
        return widest(dtype, entry) if value is dtype else value

    call = Call(entry, sample, "cpu")
    call.args, call.kwargs = tree_map(widen, (call.args, call.kwargs))
    return call


def assert_near(actual, expected, dtype, roundings=ROUNDINGS, may_overflow=False):
    """A derivative's formula runs in the narrow dtype, so its steps may overflow in places."""
    eps = torch.finfo(dtype if dtype.is_floating_point or dtype.is_complex else torch.float32).eps
    for own, other in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if other is None:
            assert own is None
            continue
        rounded, own, other = (t.to(torch.complex128) for t in (other.to(own.dtype), own, other))
        fits = rounded.isfinite()
        if may_overflow:
            assert own.isfinite().any() or fits.sum() <= 1
            fits &= own.isfinite()
        largest = other[fits].abs().max().item() if fits.any() else 0
        tolerance = roundings * eps * max(largest, 1)
        torch.testing.assert_close(own[fits], other[fits], rtol=0, atol=tolerance)


def assert_replays(entry, sample, eager):
    call, graph = Call(entry, sample, "npu"), torch.npu.NPUGraph()
    torch.npu.manual_seed(0)
    with torch.npu.graph(graph):
        result = call.forward()
    graph.replay()
    assert_same_bits(on_cpu(result), eager)


@pytest.mark.parametrize(("entry", "dtype"), CASES)
def test_dtype_that_only_cuda_takes(entry, dtype, monkeypatch):
    monkeypatch.setattr(database, "wrapper_set_seed", lambda op, *args, **kw: op(*args, **kw))
    trains = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cuda")
    trains &= dtype.is_floating_point or dtype.is_complex
    samples = list(itertools.islice(entry.sample_inputs("cpu", dtype, trains), 5 * MOST_SAMPLES))
    assert samples
    for sample in samples[:: -(-len(samples) // MOST_SAMPLES)]:
        torch.npu.manual_seed(0)
        actual = on_cpu(Call(entry, sample, "npu").forward())
        is_random = torch.npu.default_generators[0].get_offset() > 0
        assert_replays(entry, sample, actual)
        if not entry.name.startswith(CHANGE_DTYPE):
            assert {leaf.dtype for leaf in tree_leaves(actual)} == {dtype}
        grads = on_cpu(Call(entry, sample, "npu").backward()) if trains else None
        if not is_random:
            assert_near(actual, on_cpu(reference_call(entry, sample, dtype).forward()), dtype)
        if trains and not is_random:
            expected = on_cpu(reference_call(entry, sample, dtype).backward())
            roundings = GRADIENT_ROUNDINGS.get(entry.name, ROUNDINGS)
            assert_near(grads, expected, dtype, roundings, may_overflow=True)
