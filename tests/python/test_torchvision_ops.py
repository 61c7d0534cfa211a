"""torchvision's own ops in 16 bits, and other ops that PyTorch's lists of autocast rules lack."""

import pytest
import torch

from support import captured, on_cpu, on_npu

ops = pytest.importorskip("torchvision.ops")

BOXES = torch.tensor([[0.0, 0, 6, 6], [1, 0, 6, 6], [3, 3, 7, 8], [0.5, 2.25, 4, 7]])
ROIS = torch.cat([torch.tensor([[0.0], [1], [1], [0]]), BOXES], 1)
NARROW = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def deform(x, offset, weight, mask):
    return ops.deform_conv2d(x, offset, weight, mask=mask)


def arguments_for(op):
    x = torch.randn(2, 8, 9, 9)
    if op is not deform:
        return [x, ROIS]
    return [x, torch.randn(2, 8, 8, 8), torch.randn(3, 8, 2, 2), torch.rand(2, 4, 8, 8)]


def with_gradients(op, arguments):
    if op is not deform:
        arguments = [arguments[0].detach().requires_grad_(), arguments[1], 2]
    else:
        arguments = [x.detach().requires_grad_() for x in arguments]
    out = op(*arguments)
    wanted = [x for x in arguments if getattr(x, "requires_grad", False)]
    pull = (torch.arange(out.numel()) % 5).view(out.shape).to(out)
    return out.detach(), *torch.autograd.grad(out, wanted, pull)


@NARROW
@pytest.mark.parametrize("under_autocast", [True, False])
@pytest.mark.parametrize(
    "op", [ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool, deform]
)
def test_an_op_computes_in_float32_and_rounds_once(op, under_autocast, dtype):
    x, *others = arguments_for(op)
    arguments = [x.to(dtype), *(y if under_autocast else y.to(dtype) for y in others)]
    with torch.autocast("npu", dtype, enabled=under_autocast):
        actual = on_cpu(with_gradients(op, on_npu(arguments)))
    expected = with_gradients(op, [y.double() for y in arguments])
    dtypes = [dtype, *(y.dtype for y in arguments)]
    for own, exact, wanted in zip(actual, expected, dtypes, strict=False):
        tolerances = {"atol": 1e-3, "rtol": 1e-4} if wanted == torch.float32 else {}
        torch.testing.assert_close(own, exact.to(wanted), **tolerances)


@NARROW
def test_nms_takes_16_bits(dtype):
    boxes, scores = BOXES.npu(), torch.tensor([0.5, 0.75, 0.25, 1]).npu().to(dtype)
    with torch.autocast("npu", dtype):
        assert ops.nms(boxes, scores, 0.5).tolist() == [3, 1, 2]
        groups = torch.tensor([0, 1, 0, 0]).npu()
        assert ops.batched_nms(boxes, scores, groups, 0.5).tolist() == [3, 1, 0, 2]
    assert ops.nms(boxes.to(dtype), scores, 0.5).tolist() == [3, 1, 2]


def test_pooling_under_autocast_can_be_captured():
    x, rois = torch.zeros(2, 8, 9, 9, dtype=torch.bfloat16).npu(), ROIS.npu()
    with torch.autocast("npu", torch.bfloat16):
        graph, pooled = captured(ops.roi_align, x, rois, 2)
    x.normal_()
    graph.replay()
    expected = ops.roi_align(x.cpu().double(), ROIS.double(), 2)
    torch.testing.assert_close(pooled.cpu(), expected.bfloat16())


def test_a_custom_op_follows_its_rule_for_npu():
    @torch.library.custom_op("cairn_tests::widened_sine", mutates_args=(), device_types="cpu")
    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    sine.register_autocast("npu", torch.float32)
    x = torch.randn(5).bfloat16()
    with torch.autocast("npu", torch.bfloat16):
        torch.testing.assert_close(sine(x.npu()).cpu(), x.float().sin())


def test_higher_order_ops_run_under_autocast():
    x = torch.randn(4, 4)
    with torch.autocast("npu", torch.bfloat16):
        branches = (lambda y: (y @ y,)), (lambda y: (y.T @ y,))
        (out,) = torch.ops.higher_order.cond(torch.tensor(True).npu(), *branches, (x.npu(),))
    torch.testing.assert_close(out.cpu(), x.bfloat16() @ x.bfloat16())
