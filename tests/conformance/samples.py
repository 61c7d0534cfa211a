"""An OpInfo sample as a call that can be made afresh on either device."""

import dataclasses

import torch
from torch.utils._pytree import tree_leaves, tree_map

# A card takes these arguments from the CPU too: the entry's name, and the argument's position.
STAY_ON_CPU = {"tensor_split": 1}


def _what_indices_pick(call, result):
    """Unless a sort is stable, equal values may come in any order. No index may come twice."""
    if call.kwargs.get("stable"):
        return result
    values, indices = result if isinstance(result, tuple) else (None, result)
    place = 2 if call.entry.name == "topk" else 1
    dim = call.args[place] if len(call.args) > place else call.kwargs.get("dim", -1)
    times = torch.zeros_like(call.args[0], dtype=torch.int64)
    times.scatter_add_(dim, indices, torch.ones_like(indices))
    return values, call.args[0].gather(dim, indices), times.gather(dim, indices)


def _in_the_inputs_dtype(call, result):
    """The saved statistics of a 16-bit input are float32 on a card, and not on the CPU."""
    return [tensor.to(call.args[0].dtype) for tensor in result]


# Where PyTorch lets devices differ, this is what they must still agree on.
SPECIFIED_PART = {
    "sort": _what_indices_pick,
    "argsort": _what_indices_pick,
    "topk": _what_indices_pick,
    "native_layer_norm": _in_the_inputs_dtype,
}


def _copy(tensor, device, storages):
    """Keeps the strides, and which tensors share a storage."""
    if tensor.layout != torch.strided:
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
    source = tensor.untyped_storage()
    if source._cdata not in storages:
        whole = torch.empty(0, dtype=torch.uint8).set_(source)
        storages[source._cdata] = whole.to(device, copy=True).untyped_storage()
    placed = torch.empty(0, dtype=tensor.dtype, device=device)
    placed.set_(storages[source._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
    return (placed.conj() if tensor.is_conj() else placed).requires_grad_(tensor.requires_grad)


def _widened(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return torch.float64 if value is torch.float32 or value is torch.bfloat16 else value


class Call:
    def __init__(self, entry, sample, device, widen=False):
        storages = {}

        def place(value):
            if isinstance(value, torch.Tensor):
                value = _copy(value, device, storages)
            return _widened(value) if widen else value

        self.entry, self.sample = entry, sample
        given = (sample.input, *sample.args)
        self.args = [
            value if STAY_ON_CPU.get(entry.name) == i else tree_map(place, value)
            for i, value in enumerate(given)
        ]
        self.args = [device if isinstance(a, str) and a == "cpu" else a for a in self.args]
        self.kwargs = tree_map(place, dict(sample.kwargs))
        if self.kwargs.get("device") is not None or entry.is_factory_function:
            self.kwargs["device"] = device
        # Left to choose, linear_cross_entropy sums in float32 only on the devices that it knows.
        if self.kwargs.get("options") and self.args[0].dtype == torch.bfloat16:
            self.kwargs["options"] = dataclasses.replace(
                self.kwargs["options"], acc_dtype=torch.float32
            )

    def forward(self):
        result = self.entry.op(*self.args, **self.kwargs)
        return SPECIFIED_PART.get(self.entry.name, lambda _, whole: whole)(self, result)

    def backward(self):
        """The gradients of a fixed, uneven weighting of the results."""
        results = _differentiable(self.sample.output_process_fn_grad(self.forward()))
        inputs = _differentiable((self.args, self.kwargs))
        if not results or not inputs:
            return []
        pulls = [
            torch.arange(r.numel()).mul(0.7).cos().view(r.shape).to(r.dtype).to(r.device)
            for r in results
        ]
        return torch.autograd.grad(results, inputs, pulls, allow_unused=True)


def _differentiable(tree):
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.requires_grad]


def samples_of(entry, dtype, requires_grad=False):
    for sample in entry.sample_inputs("cpu", dtype, requires_grad=requires_grad):
        yield sample
        # What as_strided reads is a matter of the input's own layout.
        if not entry.name.startswith("as_strided") and not _has_sparse(sample):
            yield sample.noncontiguous()


def _has_sparse(sample):
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    return any(isinstance(t, torch.Tensor) and t.layout != torch.strided for t in leaves)
