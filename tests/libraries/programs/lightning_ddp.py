"""Two ranks of Trainer or Fabric must learn what one process learns from both ranks' data."""

import copy
import functools
import sys

import lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import torch_npu  # noqa: F401

DATA = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
KIND, FOLDER = sys.argv[1:]
hooked = []

# The ranks meet in a file, because PyTorch's TCP store would listen on every interface.
torch.distributed.init_process_group = functools.partial(
    torch.distributed.init_process_group, init_method=f"file://{FOLDER}/store"
)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))

    def forward(self, batch):
        return self.layers(batch).sin().mean()

    def training_step(self, batch, _):
        assert batch.device == torch.device("npu", self.global_rank)
        assert torch.distributed.get_backend() == "hccl"
        self.log("rank", float(self.global_rank), sync_dist=True)
        assert self.all_gather(torch.tensor(self.global_rank)).tolist() == [0, 1]
        return self(batch)

    def on_train_end(self):
        assert hooked

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def noting_hook(group, bucket):
    hooked.append(bucket.index())
    return allreduce_hook(group, bucket)


def assert_has_learnt(model, tolerance):
    expected = Model()
    optimizer = expected.configure_optimizers()
    for _ in range(2):
        optimizer.zero_grad()
        expected(DATA).backward()
        optimizer.step()
    actual = copy.deepcopy(list(model.parameters()))
    close = {"atol": tolerance, "rtol": 0, "check_device": False}
    torch.testing.assert_close(actual, list(expected.parameters()), **close)


def with_trainer(start_method):
    # The default scale would overflow, and skip a step.
    mixed = MixedPrecision("16-mixed", "npu", torch.npu.amp.GradScaler(init_scale=64))
    trainer = lightning.Trainer(
        accelerator="npu",
        devices=2,
        strategy=DDPStrategy(start_method=start_method, ddp_comm_hook=noting_hook),
        plugins=mixed if start_method == "popen" else None,
        sync_batchnorm=True,
        max_epochs=2,
        default_root_dir=FOLDER,
        logger=False,
        enable_progress_bar=False,
    )
    model = Model()
    trainer.fit(model, torch.utils.data.DataLoader(DATA, 4))
    assert trainer.callback_metrics["rank"] == 0.5
    saved = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    for own in (model, saved):
        assert_has_learnt(own, 1e-2 if start_method == "popen" else 1e-5)


def with_fabric():
    fabric = lightning.Fabric(accelerator="npu", devices="0,1")
    fabric.launch()
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(Model())
    model, optimizer = fabric.setup(model, model.configure_optimizers())
    batches = fabric.setup_dataloaders(torch.utils.data.DataLoader(DATA, 4))
    for batch in [*batches, *batches]:
        optimizer.zero_grad()
        fabric.backward(model(batch))
        optimizer.step()
    assert fabric.device == torch.device("npu", fabric.global_rank)
    assert fabric.all_reduce(torch.tensor(2.0 * fabric.global_rank)) == 1
    assert fabric.broadcast(fabric.global_rank, src=1) == 1
    assert_has_learnt(model, 1e-5)


if __name__ == "__main__":
    with_fabric() if KIND == "fabric" else with_trainer(KIND)
