"""A small Mask R-CNN, from transforms to detections, on npu and on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torchvision import tv_tensors
from torchvision.models.detection import MaskRCNN, mask_rcnn
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms import v2


def detector():
    """It samples more proposals than there are, so that no draw changes the loss."""
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 8, 2, 2), nn.ReLU())
    backbone.out_channels = 8
    return MaskRCNN(
        backbone,
        3,
        min_size=48,
        max_size=64,
        rpn_anchor_generator=AnchorGenerator(((16, 32),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
        mask_head=mask_rcnn.MaskRCNNHeads(8, (256,), 1),
        box_detections_per_img=4,
    )


def example(device):
    pixels = torch.randint(256, (3, 40, 56), generator=torch.Generator().manual_seed(1))
    boxes = torch.tensor([[4.0, 6, 24, 26], [20, 8, 50, 36]])
    masks = torch.zeros(2, 40, 56, dtype=torch.uint8)
    masks[0, 8:24, 6:22] = masks[1, 10:30, 24:48] = 1
    target = {
        "boxes": tv_tensors.BoundingBoxes(boxes.to(device), format="XYXY", canvas_size=(40, 56)),
        "masks": tv_tensors.Mask(masks.to(device)),
        "labels": torch.tensor([1, 2], device=device),
    }
    steps = [v2.ToDtype(torch.float32, scale=True), v2.RandomHorizontalFlip(1), v2.Resize(48)]
    steps += [v2.GaussianBlur(3, 1.0), v2.CenterCrop((48, 64)), v2.SanitizeBoundingBoxes()]
    return v2.Compose(steps)(tv_tensors.Image(pixels.byte().to(device)), target)


def job(model, device, dtype=None):
    image, target = example(device)
    model = copy.deepcopy(model).to(device)
    with torch.autocast(device, dtype, enabled=dtype is not None):
        losses = model([image], [target])
    sum(losses.values()).backward()
    with torch.autocast(device, dtype, enabled=dtype is not None), torch.no_grad():
        (found,) = model.eval()([image])
    return losses, [parameter.grad for parameter in model.parameters()], found


def test_it_gives_the_cpus_losses_gradients_and_detections():
    model = detector()
    actual, expected = job(model, "npu"), job(model, "cpu")
    assert len(expected[2]["boxes"]) == 4
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_it_runs_under_autocast(dtype):
    model = detector()
    losses, gradients, found = job(model, "npu", dtype)
    close = {"atol": 0.05, "rtol": 0.1, "check_device": False, "check_dtype": False}
    torch.testing.assert_close(losses, job(model, "cpu")[0], **close)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert found["masks"].shape == (4, 1, 48, 64)
