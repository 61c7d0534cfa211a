"""What the tests of torch_npu's quantised and expert ops share."""

import torch

import torch_npu
from support import no_host_calls, on_cpu, on_npu


def with_defaults(name, *arguments, **options):
    """Calls the op in `torch.ops.npu`, and spells out every default of its schema."""
    op = getattr(torch.ops.npu, name)
    rest = op.default._schema.arguments[len(arguments) :]
    options = {own.name: own.default_value for own in rest if own.has_default_value()} | options
    result = op(*arguments, **options)
    torch.testing.assert_close(
        getattr(torch_npu, name)(*arguments, **options), result, rtol=0, atol=0
    )
    return result


def on_both(name, *arguments, **options):
    """The op's results from npu, where it makes no host call, and from the CPU."""
    placed, placed_options = on_npu((arguments, options))
    with no_host_calls():
        result = with_defaults(name, *placed, **placed_options)
    return [on_cpu(result), getattr(torch_npu, name)(*arguments, **options)]


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def nibbles(values):
    """Eight values to an int32, the first in the lowest bits."""
    fields = (values.long() & 15).unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)
    return fields.sum(-1).int()


def assert_rounds(actual, expected, slack=1e-3):
    """`actual` is the nearest int8, as far as float32 can tell."""
    assert (actual.dtype, actual.shape) == (torch.int8, expected.shape)
    assert ((actual - expected.clamp(-128, 127)).abs() <= 0.5 + slack).all()
