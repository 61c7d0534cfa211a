"""`torch.compile` where strides or the sharing of memory can be seen."""

import pytest
import torch
from torch.nn import functional

from support import on_cpu, on_npu

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def assert_compiled_is_eager(function, *arguments):
    placed = on_npu(arguments)
    actual = torch.compile(function, fullgraph=True)(*placed)
    expected = function(*arguments)
    torch.testing.assert_close(
        on_cpu((actual, placed)), (expected, arguments), rtol=1e-4, atol=1e-4
    )
    return actual


def channels_last_problem():
    image = torch.randn(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    return image, torch.randn(4, 4, 3, 3)


def test_a_custom_op_gets_the_strides_that_were_traced():
    traced = []

    @torch.library.custom_op("cairn_tests::strides", mutates_args=())
    def strides(x: torch.Tensor) -> torch.Tensor:
        return torch.tensor(x.stride())

    @strides.register_fake
    def _(x):
        traced.append(x.stride())
        return torch.empty(4, dtype=torch.int64)

    function = torch.compile(lambda x, w: strides(functional.conv2d(x, w)), fullgraph=True)
    assert tuple(function(*on_npu(channels_last_problem())).tolist()) == traced[-1]


def test_strides_are_read_through_a_slice():
    def function(x, weight):
        y = functional.conv2d(x, weight).contiguous()
        return y[:, 1:3].as_strided((3, 5), (7, 2)) + 1

    assert_compiled_is_eager(function, *channels_last_problem())


def test_results_that_are_views_of_one_tensor_stay_so():
    def function(x, weight):
        y = functional.conv2d(x, weight)
        return y[0], y[:, 1:3]

    first, second = assert_compiled_is_eager(function, *channels_last_problem())
    first.fill_(7)
    assert second[0].eq(7).all()


def shift(x, _):
    x[1:] = x[:-1].clone()


def permute_rows(x, _):
    x[torch.arange(x.shape[0], device=x.device).flip(0)] = x.clone()


def swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def swap_transposed(x, y):
    kept = x.t().clone()
    x.add_(y)
    y.copy_(kept)


@pytest.mark.parametrize("function", [shift, permute_rows, swap, swap_transposed])
def test_a_copy_that_guards_against_overlap_is_kept(function):
    assert_compiled_is_eager(function, torch.randn(6, 6), torch.randn(6, 6))


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_result_that_equals_an_argument_is_a_tensor_of_its_own(needs_gradient):
    def function(x):
        return x * 1, x + 0, torch.cat(x.split(2)), x[1:]

    x = torch.randn(4, 3, device="npu", requires_grad=needs_gradient)
    *copies, view = torch.compile(function, fullgraph=True)(x)
    home = x.untyped_storage().data_ptr()
    assert [copy.untyped_storage().data_ptr() == home for copy in copies] == [False] * 3
    assert view.untyped_storage().data_ptr() == home


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_uniform_numbers_stay_below_one(dtype):
    drawn = torch.compile(lambda: torch.rand(100_000, dtype=dtype, device="npu"))()
    assert 0.99 < drawn.max().item() < 1


def test_a_float_that_is_both_a_factor_and_a_bound_may_change():
    def function(x, scale):
        return (x * scale).clamp(max=scale)

    compiled, x = torch.compile(function), torch.randn(50)
    for scale in (0.5, 0.25, 2.0, 3.0, 0.25):
        torch.testing.assert_close(compiled(x.npu(), scale).cpu(), function(x, scale))
