"""No entry of PyTorch's OpInfo database touches an input that is not in RAM."""

import itertools

import pytest
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves

from compare import assert_same_bits, assert_same_kind, on_cpu
from samples import Call
from unsupported import UNSUPPORTED

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def placement(tmp_path):
    torch.npu.placement.configure(spill_dir=tmp_path)
    yield torch.npu.placement
    torch.npu.placement.configure(spill_dir=None)


def stored_tensors(call):
    leaves = tree_leaves((call.args, call.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_npu]
    return [tensor for tensor in tensors if tensor.untyped_storage().nbytes() > 0]


def largest_early_sample(entry):
    dtypes = [d for d in (torch.float32, torch.int64) if entry.supports_dtype(d, "cpu")]
    samples = itertools.islice(entry.sample_inputs("cpu", dtypes[0]), 4) if dtypes else ()
    return max(
        samples, key=lambda s: torch.as_tensor(getattr(s.input, "shape", 0)).prod(), default=None
    )


def result_of(call):
    torch.manual_seed(0)
    return on_cpu(call.forward())


@pytest.mark.parametrize("entry", database.op_db, ids=lambda entry: entry.full_name)
def test_paged_out_inputs_give_the_same_bits(placement, entry):
    sample = largest_early_sample(entry)
    if sample is None or entry.full_name in UNSUPPORTED or entry.name.startswith("jiterator"):
        pytest.skip("npu has no call of it in these dtypes")
    expected = result_of(Call(entry, sample, "npu"))
    call = Call(entry, sample, "npu")
    for tensor in stored_tensors(call):
        if placement.tier_of(tensor) != placement.Tier.NVME_MMAP:
            placement.demote(tensor, "NVME_MMAP")
    check = assert_same_kind if entry.has_nondeterministic_output else assert_same_bits
    check(result_of(call), expected)
