"""What the tests of Triton's language share. Importing it skips a module if triton is missing.

Each kernel costs a C compilation, so one kernel gives many results, one after another with `put`.
"""

import torch

from support import import_triton, on_cpu, on_npu

triton, tl = import_triton()

UNWRITTEN = -77


@triton.jit
def places(shape):
    """The offsets of a dense block."""
    at = tl.arange(0, shape[0])
    for axis in tl.static_range(1, len(shape)):
        at = tl.expand_dims(at, axis) * shape[axis] + tl.arange(0, shape[axis])
    return at


@triton.jit
def put(out, value):
    """Stores a scalar or a block, and gives the place for the next."""
    if len(value.shape) == 0:
        tl.store(out, value)
    else:
        tl.store(out + places(value.shape), value)
    return out + value.numel


def after(kernel, grid, *arguments, **options):
    """Copies of the arguments, as a launch on npu leaves them."""
    placed = on_npu(arguments)
    kernel[grid](*placed, **options)
    return on_cpu(placed)


def assert_puts(expected, kernel, *arguments, tolerance=0.0, **options):
    """One program of `kernel(out, *arguments)` puts just these values."""
    expected = [torch.as_tensor(own) for own in expected]
    dtype = torch.float64 if any(own.is_floating_point() for own in expected) else torch.int64
    sizes = [own.numel() for own in expected]
    out = torch.full((sum(sizes) + 1,), UNWRITTEN, dtype=dtype)
    *results, rest = after(kernel, (1,), out, *arguments, **options)[0].split([*sizes, 1])
    assert rest.item() == UNWRITTEN
    torch.testing.assert_close(
        [result.view(own.shape) for result, own in zip(results, expected, strict=True)],
        [own.to(dtype) for own in expected],
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
    )


def quotient(left, right):
    """As Triton's `//`, which rounds towards zero."""
    return torch.div(left, right, rounding_mode="trunc")
