"""`torch.compile` where strides or the sharing of memory can be seen."""

import pytest
import torch
from torch.nn import functional

from alias_programs import Program, sharing
from support import counting, on_cpu, on_npu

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


@pytest.mark.usefixtures("either_backend")
def test_strides_are_read_through_a_slice():
    def function(x, weight):
        y = functional.conv2d(x, weight).contiguous()
        return y[:, 1:3].as_strided((3, 5), (7, 2)) + 1

    assert_compiled_is_eager(function, *channels_last_problem())


@pytest.mark.usefixtures("either_backend")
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


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_of_views_copies_and_writes(seed):
    Program(seed).check()


def edit_a_copy_then_clear(x, y):
    copy = x.clone()
    copy[0] = 9
    x.zero_()
    return (copy,)


def snapshot_after_a_write(x, y):
    x[y[0].argsort()[:2]] = y[:2]
    return (x.clone(),)


def equal_results(x, y):
    z = x.sin()
    return z, z * 1, z + 0, z.clone(), x.sin(), z.clone()[1:], z[1:]


def write_to_rejoined_parts(x, y):
    joined = torch.cat(x.split([2, 4]))
    joined[y[0].argsort()[:2]] = 5
    return joined + 1, *torch.cat([x, y]).split([6, 6])


def crossed_foreach(x, y):
    torch._foreach_add_([x, y], [y.clone(), x.clone()])
    return ()


def pass_a_write_on(x, y):
    edited = x.index_put((y[0].argsort()[:2],), y[:2])
    x.zero_()
    y.copy_(edited)
    return ()


def strides_of_a_copy(x, y):
    return (
        (x + 1)[1:].clone().as_strided((2, 2), (1, 2), 1),
        x[1:].clone().as_strided((3,), (2,), 0),
    )


def strides_after_a_write(x, y):
    z = x.t().clone()
    z.masked_fill_(y > 0, 3)
    return (z.as_strided((3, 3), (1, 2), 4),)


def fill_diagonals(x, y):
    y[1:, ::2].fill_diagonal_(4)
    return x.clone().fill_diagonal_(0), x.repeat(6, 1, 1).fill_diagonal_(1)


def fill_a_wrapped_diagonal(x, y):
    return (x[:, :2].fill_diagonal_(0, wrap=True),)


def wider_bits_of_a_copy(x, y):
    return (x.flatten()[1:5].clone().view(torch.int64),)


def decompositions_with_nothing_to_do(x, y):
    return x.conj_physical().clone(), x.sum(()).clone(), functional.dropout(x, 0.0) * 1, x.flip([])


@torch.library.custom_op("cairn_tests::reverse_into", mutates_args=("target",))
def reverse_into(target: torch.Tensor, source: torch.Tensor) -> None:
    for row in range(len(target)):
        target[row] = source[-1 - row]


def custom_op_on_a_copy_of_its_target(x, y):
    reverse_into(x, x.clone())
    return (x.clone(),)


@pytest.mark.parametrize(
    "function",
    [
        edit_a_copy_then_clear,
        snapshot_after_a_write,
        equal_results,
        write_to_rejoined_parts,
        crossed_foreach,
        pass_a_write_on,
        strides_of_a_copy,
        strides_after_a_write,
        fill_diagonals,
        fill_a_wrapped_diagonal,
        wider_bits_of_a_copy,
        decompositions_with_nothing_to_do,
        custom_op_on_a_copy_of_its_target,
    ],
)
@pytest.mark.usefixtures("either_backend")
def test_values_and_sharing_are_eager_modes(function):
    def observe(function, *arguments):
        tensors = [*arguments, *function(*arguments)]
        return on_cpu(tensors), sharing(tensors)

    arguments = torch.randn(6, 6), torch.randn(6, 6)
    actual = observe(torch.compile(function, fullgraph=True), *on_npu(arguments))
    torch.testing.assert_close(actual, observe(function, *arguments))


@pytest.mark.parametrize(
    ("function", "written"),
    [
        (lambda x, w: x.t().clone() @ w, "input"),
        (lambda x, w: (x * 2 + w).sin(), "input"),
        (lambda x, w: (x @ w).exp().clone(), "result"),
    ],
)
def test_the_caller_may_write_what_eager_mode_does_not_save(function, written):
    def gradient(function, x, w):
        result = function(x, w.requires_grad_())
        (x if written == "input" else result).detach().zero_()
        return torch.autograd.grad(result.sum(), w)

    x, w = torch.randn(4, 4), torch.randn(4, 4)
    actual = gradient(torch.compile(function, fullgraph=True), *on_npu((x, w)))
    torch.testing.assert_close(on_cpu(actual), gradient(function, x, w))


def test_gradients_that_are_separate_in_eager_mode_stay_so():
    leaves = [torch.ones(4, 2, device="npu", requires_grad=True) for _ in range(2)]
    result = torch.compile(lambda a, b: (a * 1).view(-1) + (b * 1).view(-1))(*leaves)
    pull = torch.ones(8, device="npu")
    assert sharing([pull, *torch.autograd.grad(result, leaves, pull)]) == [0, 1, 2]


@pytest.mark.parametrize("starts", [(6, 2, 3, 6), (2, 3, 6, 2)])
def test_inputs_may_overlap_differently_at_each_call(starts):
    def update(x, y):
        return x.add_(1) * y

    compiled = torch.compile(update, fullgraph=True)
    for start in starts:
        data = torch.arange(12.0)
        placed = data.npu()
        actual = compiled(placed[:6], placed[start : start + 6]), placed
        torch.testing.assert_close(
            on_cpu(actual), (update(data[:6], data[start : start + 6]), data)
        )


def _launches(function, *arguments):
    compiled = torch.compile(function, fullgraph=True)
    compiled(*arguments)
    with counting() as moved:
        compiled(*arguments)
    return moved["launches"]


def test_a_copy_that_nothing_can_see_is_dropped():
    x = torch.randn(8, 8, device="npu")
    assert _launches(lambda x: (x.clone() @ x.t().clone()).clone(), x) == 1


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, index, rows: cache.index_copy_(0, index, rows),
        lambda cache, index, rows: cache.index_put_((index,), rows),
        lambda cache, index, rows: cache[2:4].copy_(rows),
    ],
)
def test_a_write_to_part_of_an_input_is_done_in_place(write):
    cache, index = torch.zeros(64, 8, device="npu"), torch.tensor([2, 3], device="npu")
    assert _launches(lambda *arguments: write(*arguments)[1:], cache, index, cache[:2] + 1) == 1
    assert cache.sum(1).nonzero().flatten().tolist() == [2, 3]
