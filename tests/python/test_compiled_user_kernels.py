"""A user's Triton kernel inside a compiled function, under each backend."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from support import assert_same_bits, captured, counting, import_triton, output_of_file

triton, tl = import_triton()

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "either_backend")


@triton.jit
def scale_kernel(source, target, factor, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count) * factor, at < count)


@triton.jit
def reverse_kernel(source, target, count):
    at = tl.program_id(0)
    tl.store(target + at, tl.load(source + count - 1 - at))


@triton.jit
def add_column_kernel(matrix, stride, amount):
    place = matrix + tl.program_id(0) * stride
    tl.store(place, tl.load(place) + amount)


tuned_kernel = triton.autotune(
    [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 256})],
    ["count"],
    restore_value=["target"],
)(scale_kernel)


def scale(x, factor, wrap=lambda kernel: kernel):
    result, count = torch.empty_like(x), x.numel()
    wrap(scale_kernel)[(triton.cdiv(count, 64),)](x, result, factor, count, BLOCK=64, num_warps=2)
    return result


def scale_tuned(x, factor):
    result, count = torch.empty_like(x), x.numel()
    tuned_kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, result, factor, count)
    return result


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return scale(x, factor)

    @staticmethod
    def backward(ctx, pull):
        return scale(pull.contiguous(), ctx.factor), None


@torch.library.triton_op("cairn_tests::scale", mutates_args=())
def scale_op(x: torch.Tensor, factor: float) -> torch.Tensor:
    return scale(x.contiguous(), factor, torch.library.wrap_triton)


scale_op.register_autograd(
    lambda ctx, pull: (scale_op(pull, ctx.factor), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
)


def whole(function, **options):
    return torch.compile(function, fullgraph=True, **options)


def numbers(*shape):
    return torch.randint(-9, 9, shape).float().npu()


@pytest.mark.parametrize("launch", [scale, scale_tuned, Scale.apply, scale_op])
def test_a_kernel_runs_between_other_ops_at_any_size(launch):
    compiled = whole(lambda x: launch(x + 1, 3.0) - x)
    for size in (300, 1000, 77):
        x = numbers(size)
        assert_same_bits(compiled(x), x.cpu() * 2 + 3)


@pytest.mark.parametrize("launch", [Scale.apply, scale_op])
def test_a_kernel_runs_in_the_backward_pass(launch):
    x = numbers(100).requires_grad_()
    whole(lambda x: launch(x * x, 3.0).sum())(x).backward()
    assert_same_bits(x.grad, x.detach().cpu() * 6)


def test_a_kernel_is_part_of_the_region_and_of_a_capture():
    x, compiled = numbers(100), whole(lambda x: scale(x + 1, 2.0) + 1)
    _, (code,) = run_and_get_code(compiled, x)
    assert code.count("= Region(") == 1
    with counting() as moved:
        compiled(x)
    assert (moved["launches"], moved["compiled_launches"]) == (3, 3)
    graph, result = captured(compiled, x)
    x.mul_(2)
    graph.replay()
    assert_same_bits(result, x.cpu() * 2 + 3)


def only_a_write(x, y):
    add_column_kernel[(6,)](x, 6, 5.0)


def a_write_between_reads(x, y):
    before = x * 2
    add_column_kernel[(6,)](x[:, 2], 6, 5.0)
    return before, x * 2


def a_write_to_a_copy(x, y):
    copy = x.clone()
    add_column_kernel[(6,)](copy, 6, 5.0)
    return copy, x + y


def a_copy_that_keeps_input_and_output_apart(x, y):
    reverse_kernel[(36,)](x.clone(), x, 36)
    z = y + 1
    reverse_kernel[(36,)](z.clone(), z, 36)
    return z


def strides_of_a_result(x, y):
    z = (x @ y).t().contiguous().t()
    add_column_kernel[(6,)](z, z.stride(0), 5.0)
    return z + 1


def in_a_branch(x, y):
    return torch.cond(x.abs().sum() > 0, lambda y: scale(y, 2.0) + 1, lambda y: y - 1, (y,))


@pytest.mark.parametrize(
    "function",
    [
        only_a_write,
        a_write_between_reads,
        a_write_to_a_copy,
        a_copy_that_keeps_input_and_output_apart,
        strides_of_a_result,
        in_a_branch,
    ],
)
def test_writes_are_eager_modes(function):
    compiled = whole(function)
    for start in (0, 1):
        data = numbers(3, 6, 6)
        copy = data.clone()
        actual = compiled(data[start], data[2].clone())
        expected = function(copy[start], copy[2].clone())
        assert_same_bits((actual, data), (expected, copy))


def test_a_written_input_may_overlap_another():
    def function(x, y):
        add_column_kernel[(4,)](x, 1, 5.0)
        return y * 2

    compiled = whole(function)
    for start in (4, 2):
        data = torch.zeros(8, device="npu")
        expected = [10.0] * (4 - start) + [0.0] * start
        assert compiled(data[:4], data[start : start + 4]).tolist() == expected


def test_a_write_out_of_bounds_names_the_users_line():
    compiled = whole(lambda x: (add_column_kernel[(4,)](x, 100, 5.0), x + 1)[1])
    with pytest.raises(RuntimeError, match=r"add_column_kernel.*test_compiled_user_kernels\.py"):
        compiled(numbers(8)).cpu()


def test_the_accuracy_checker_lets_a_kernel_through(monkeypatch, capfd):
    monkeypatch.setenv("INDUCTOR_ASCEND_CHECK_ACCURACY", "1")
    x = numbers(100)
    assert_same_bits(whole(lambda x: scale(x + 1, 2.0) + 1)(x), x.cpu() * 2 + 3)
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("either_backend", ["default"], indirect=True)
def test_a_changed_helper_is_not_served_from_a_cache(tmp_path):
    """Inductor's cache key misses a function that a kernel reaches through a module."""
    source = """
        import torch, torch_cairn, triton, triton.language as tl
        import helper

        @triton.jit
        def kernel(x):
            tl.store(x, helper.value())

        def fill(x):
            kernel[(1,)](x)
            return x + 1

        print(torch.compile(fill, fullgraph=True)(torch.zeros(1, device="npu")).item())
    """
    for value in (1, 20):
        helper = f"import triton\n@triton.jit\ndef value():\n    return {value}.0\n"
        (tmp_path / "helper.py").write_text(helper)
        assert float(output_of_file(tmp_path, source, PYTHONPATH=str(tmp_path))) == value + 1
