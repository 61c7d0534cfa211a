"""PyTorch's calls that go round the dispatcher, or whose default kernels use a bare address."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn.utils import rnn

from support import assert_same_bits, on_cpu

pytestmark = pytest.mark.filterwarnings("ignore")

aten = torch.ops.aten


def bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def through_a_file(x, other):
    file = io.BytesIO()
    x.untyped_storage()._write_file(file, False, True, 4)
    file.seek(0)
    other.untyped_storage()._set_from_file(file, None, False, 4)
    return list(file.getvalue())


def through_torchscript(x):
    module, file = torch.nn.Identity(), io.BytesIO()
    module.register_buffer("kept", x)
    torch.jit.save(torch.jit.script(module), file)
    return torch.jit.load(io.BytesIO(file.getvalue())).kept


def swapped(x):
    for dtype in (torch.uint8, torch.int16, torch.complex64, torch.float64):
        x.untyped_storage().byteswap(dtype)
    x.untyped_storage()[8:24].byteswap(torch.float32)
    return x.view(torch.int32)


def sobol(x, place):
    state = aten._sobol_engine_initialize_state_(place(torch.zeros(2, 30).long()), 2)
    state = aten._sobol_engine_scramble_(
        place(state), place(torch.ones(2, 30, 30).long().tril()), 2
    )
    quasi = aten._sobol_engine_ff_(place(torch.zeros(2).long()), 3, place(state), 2, 0)
    return aten._sobol_engine_draw(place(quasi), 4, place(state), 2, 3, x.dtype)


def packed_layer(x, place):
    sizes = torch.tensor([2, 1, 1])
    weights = [place(torch.eye(6)), place(torch.eye(6))]
    given = place(sizes) if x.is_npu else sizes
    return aten.rnn_relu(x, given, place(torch.zeros(1, 2, 6)), weights, False, 1, 0, False, False)


def sampled(x, place):
    image, grid = x.view(1, 1, 4, 6), place(torch.linspace(-1, 1, 8).view(1, 2, 2, 2))
    grad = place(torch.ones(1, 1, 2, 2))
    return (
        aten._grid_sampler_2d_cpu_fallback(image, grid, 0, 0, True),
        aten._grid_sampler_2d_cpu_fallback_backward(grad, place(image), place(grid), 0, 0, True),
    )


# Each takes a [4, 6] tensor, and a function that puts another tensor beside it.
AGREE = {
    "byteswap": lambda x, _: swapped(x),
    "files": lambda x, place: through_a_file(x, place(torch.zeros(24))),
    "items": lambda x, _: (x.untyped_storage()[5], x.untyped_storage().__setitem__(slice(2, 4), 7)),
    "typed_items": lambda x, _: (x.storage()[5], x.storage().__setitem__(3, 2.5)),
    "list": lambda x, _: (x.untyped_storage().tolist(), list(bytes(x.untyped_storage()))),
    "fill": lambda x, _: bytes_of(x.untyped_storage()[4:9].fill_(3)),
    "copy": lambda x, place: bytes_of(x.untyped_storage().copy_(place(-x).untyped_storage())),
    "clone": lambda x, _: bytes_of(x.untyped_storage()[8:].clone()),
    "convert": lambda x, _: (x.storage().double().tolist(), x.untyped_storage().cpu().tolist()),
    "resize": lambda x, _: bytes_of(x.untyped_storage().resize_(200))[:96],
    "new": lambda x, _: x.untyped_storage().new().nbytes(),
    "share": lambda x, _: x.share_memory_(),
    "pickle": lambda x, _: pickle.loads(pickle.dumps(x[1:])),
    "deepcopy": lambda x, _: copy.deepcopy([x, x[1]]),
    "lazy_clone": lambda x, _: x._lazy_clone().add_(1),
    "torchscript": lambda x, _: through_torchscript(x),
    "dlpack": lambda x, _: torch.from_dlpack(x) + 1,
    "bare_dlpack": lambda x, _: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x[1:])).i0(),
    "numbers": lambda x, _: (x.tolist(), torch.tensor(list(x[0])), x.numpy(force=True).tolist()),
    "hash": lambda x, _: torch.hash_tensor(x).view(torch.int64),
    "repeats": lambda x, place: x.repeat_interleave(place(torch.arange(4)), 0),
    "quantile": lambda x, place: x.quantile(place(torch.tensor([0.0, 1.0]))),
    "shape": lambda x, place: aten._reshape_from_tensor(x, place(torch.tensor([3, 8]))),
    "sobol": sobol,
    "packed_layer": packed_layer,
    "grid": sampled,
    "logspace": lambda x, place: torch.logspace(place(torch.tensor(0.0)), 2, 24, out=x.view(-1)),
    "range": lambda x, _: aten.range.out_(1, 24, out=x.view(-1)),
    "prune": lambda x, place: aten._rowwise_prune(x, place(torch.arange(4) > 1), torch.int32),
    "ranges": lambda x, _: aten.choose_qparams_optimized(x.view(-1), 24, 9, 0.1, 4),
}

REFUSED = {
    "numpy": lambda x, _: x.numpy(),
    "buffer": lambda x, _: torch.frombuffer(x.untyped_storage(), dtype=torch.uint8),
    "apply": lambda x, _: x.apply_(abs),
    "shared_file": lambda x, _: x.untyped_storage()._share_fd_cpu_(),
    "odd_swap": lambda x, _: x.untyped_storage()[:7].byteswap(torch.float32),
    "generator": lambda x, place: torch.Generator().set_state(place(torch.get_rng_state())),
    "own_generator": lambda x, place: torch.Generator("npu").set_state(
        place(torch.npu.get_rng_state())
    ),
    "split": lambda x, place: x.tensor_split(place(torch.tensor([1, 2]))),
    "pack": lambda x, place: rnn.pack_padded_sequence(x, place(torch.ones(6).long())),
    "pad": lambda x, place: aten._pad_packed_sequence(x, place(torch.tensor([2, 2])), False, 0, 2),
    "pack_backward": lambda x, place: aten._pack_padded_sequence_backward(
        x, [2, 2, 6], place(torch.tensor([2, 2])), False
    ),
    "scalars": lambda x, place: torch._foreach_addcmul([x], [x], [x], place(torch.ones(1))),
    "sparse": lambda x, place: torch.sparse_coo_tensor(place(torch.arange(4)[None]), x),
    "compressed": lambda x, _: x.to_sparse_csr(),
    "nested": lambda x, _: torch.nested.nested_tensor([x, x[1:]]).to_padded_tensor(0),
    "quantized": lambda x, _: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    "mkldnn": lambda x, _: aten.mkldnn_convolution(
        x[None, None], x[None, None], None, [0, 0], [1, 1], [1, 1], 1
    ),
    "fbgemm": lambda x, _: aten.fbgemm_pack_gemm_matrix_fp16(x),
}


def pager(placement):
    """Small tensors share a page, which faults only once all of them have left RAM."""
    kept = []

    def place(tensor):
        kept.append(tensor.to("npu", copy=True))
        for each in [tensor, *kept] if tensor.is_npu else kept:
            if placement.tier_of(each) != placement.Tier.NVME_MMAP:
                placement.demote(each, "NVME_MMAP")
        return kept[-1]

    return place


def assert_agrees(call, place):
    x = torch.arange(24.0).view(4, 6) - 5
    placed = place(x)
    actual = on_cpu((call(placed, place), placed.view(torch.int32)))
    assert_same_bits(actual, (call(x, torch.clone), x.view(torch.int32)))


def assert_refused(call, place):
    x = torch.randn(4, 6)
    placed = place(x)
    with pytest.raises((RuntimeError, TypeError, ValueError)):
        call(placed, place)
    assert_same_bits(placed, x)


def test_calls_give_the_cpus_result(placement):
    for name, call in AGREE.items():
        print(name)  # shown if it fails
        assert_agrees(call, pager(placement))


def test_calls_are_refused_and_change_nothing(placement):
    for name, call in REFUSED.items():
        print(name)
        assert_refused(call, pager(placement))
