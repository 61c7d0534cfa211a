import timm.data
import timm.loss
import timm.optim
import timm.utils
import torch

from stock import compared


@compared(1e-3)
def test_inference_with_real_weights(device, folder):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(device)
    with torch.inference_mode():
        return model(torch.randn(2, 3, 64, 64).to(device))


@compared()
def test_training_from_the_prefetching_loader(device, folder):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=5, **sizes).to(device)
    pixels = torch.randint(256, (12, 3, 32, 32), dtype=torch.uint8)
    batches = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(pixels, torch.arange(12) % 5), 4, pin_memory=device == "npu"
    )
    optimizer = timm.optim.create_optimizer_v2(model, "lamb", lr=0.01, eps=1e-3)
    average = timm.utils.ModelEmaV3(model, decay=0.5)
    for images, labels in timm.data.loader.PrefetchLoader(batches, device=torch.device(device)):
        timm.loss.LabelSmoothingCrossEntropy()(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update(model)
    return list(average.module.parameters())
