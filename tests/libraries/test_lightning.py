"""Lightning's Trainer and Fabric on npu, against the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from support import output_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|treespec|exists and is not empty)")

DATA = torch.randn(12, 8, generator=torch.Generator().manual_seed(0))
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
PRECISIONS = {  # the dtypes of results and of weights, and how far from float32 the weights end
    "32-true": (torch.float32, torch.float32, 1e-5),
    "64-true": (torch.float64, torch.float64, 1e-5),
    "16-mixed": (torch.float16, torch.float32, 2e-3),
    "bf16-mixed": (torch.bfloat16, torch.float32, 1e-2),
    "16-true": (torch.float16, torch.float16, 4e-3),
    "bf16-true": (torch.bfloat16, torch.bfloat16, 2e-2),
}


class Learner:
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.dropout, self.seen = torch.nn.Linear(8, 2), dropout, set()

    def forward(self, batch):
        y = torch.nn.functional.dropout(self.layer(batch), self.dropout)
        self.seen.add((y.device.type, y.dtype, self.layer.weight.dtype))
        return y.float().square().mean() / 4

    def training_step(self, batch, _):
        return self(batch)

    def validation_step(self, batch, _):
        self.log("loss", self(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2, momentum=0.9)


class Model(Learner, lightning.LightningModule):
    pass


class StandaloneModel(Learner, pytorch_lightning.LightningModule):
    pass


def fit(model, package=lightning, resume=None, **options):
    options = {"accelerator": "npu", "max_epochs": 2, "enable_checkpointing": False} | options
    trainer = package.Trainer(**QUIET, **options)
    trainer.fit(model, DataLoader(DATA, 4), DataLoader(DATA, 12), ckpt_path=resume)
    return trainer


def weights(model):
    return model.layer.weight.detach().cpu().float()


@pytest.fixture(scope="module")
def learnt_on_the_cpu():
    fit(model := Model(), accelerator="cpu")
    return weights(model)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("package", [lightning, pytorch_lightning], ids=lambda p: p.__name__)
def test_trainer_learns_what_the_cpu_does(package, precision, learnt_on_the_cpu):
    *dtypes, tolerance = PRECISIONS[precision]
    model = Model() if package is lightning else StandaloneModel()
    trainer = fit(model, package, precision=precision)
    assert model.seen == {("npu", *dtypes)}
    torch.testing.assert_close(weights(model), learnt_on_the_cpu, atol=tolerance, rtol=0)
    if precision == "16-mixed":
        assert trainer.precision_plugin.scaler.state_dict()["_growth_tracker"] == 6


@pytest.mark.parametrize("precision", PRECISIONS)
def test_fabric_learns_what_the_cpu_does(precision, learnt_on_the_cpu, tmp_path):
    *dtypes, tolerance = PRECISIONS[precision]
    fabric, model = lightning.Fabric(accelerator="npu", precision=precision), Model()
    wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
    for batch in [*fabric.setup_dataloaders(DataLoader(DATA, 4))] * 2:
        optimizer.zero_grad()
        fabric.backward(wrapped(batch))
        optimizer.step()
    assert model.seen == {("npu", *dtypes)}
    fabric.save(tmp_path / "state.ckpt", {"model": wrapped, "optimizer": optimizer})
    fabric.load(tmp_path / "state.ckpt", {"model": (loaded := Model())})
    torch.testing.assert_close(weights(loaded), learnt_on_the_cpu, atol=tolerance, rtol=0)


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    path, whole, resumed = tmp_path / "first.ckpt", Model(), Model()
    scaler = fit(whole, precision="16-mixed").precision_plugin.scaler
    fit(Model(), precision="16-mixed", max_epochs=1).save_checkpoint(path)
    trainer = fit(resumed, resume=path, precision="16-mixed")
    assert torch.equal(weights(resumed), weights(whole))
    assert trainer.precision_plugin.scaler.state_dict() == scaler.state_dict()
    assert Model.load_from_checkpoint(path, map_location="npu").device.type == "npu"


def test_the_sanity_check_leaves_the_generator_alone():
    fit(checked := Model(dropout=0.5), num_sanity_val_steps=1)
    fit(unchecked := Model(dropout=0.5), num_sanity_val_steps=0)
    assert torch.equal(weights(checked), weights(unchecked))


@pytest.mark.parametrize("make", [lightning.Trainer, lightning.Fabric])
def test_devices_are_read_as_a_gpus_are(make):
    for devices in ("auto", 1, -1, "1", "0,", [0], (0,)):
        assert make(accelerator="npu", devices=devices).strategy.root_device == torch.device(
            "npu:0"
        )
    for devices in (2, [1], [0, 0], -2):
        with pytest.raises(ValueError, match="ASCEND_RT_VISIBLE_DEVICES"):
            make(accelerator="npu", devices=devices)


def test_auto_chooses_npu_or_says_why_not():
    assert lightning.Trainer().strategy.root_device.type == "npu"
    assert lightning.Fabric().device.type == "npu"
    for options in ({"devices": 2}, {"strategy": SingleDeviceStrategy("cpu")}):
        with pytest.warns(UserWarning, match="NPU available but not used, because"):
            assert lightning.Trainer(**options).strategy.root_device.type == "cpu"


def test_a_module_knows_that_it_has_moved():
    assert Model().npu().device == torch.device("npu:0")


def test_the_search_for_a_batch_size_stops_where_memory_ends(tmp_path):
    class Greedy(Model):
        batch_size, validation_step = 1, None

        def train_dataloader(self):
            return DataLoader(DATA.repeat(8, 1), self.batch_size)

        def training_step(self, batch, _):
            torch.empty(1 << 50 if len(batch) > 4 else 1, device=self.device)
            return self(batch)

    trainer = lightning.Trainer(**QUIET, default_root_dir=tmp_path, max_epochs=1)
    assert Tuner(trainer).scale_batch_size(Greedy(), steps_per_trial=1) == 4


@pytest.mark.parametrize("first", ["torch_cairn", "pytorch_lightning, lightning_fabric"])
def test_either_may_be_imported_first(first):
    source = f"""
        import sys, {first}
        assert "lightning" not in sys.modules
        import torch_cairn, pytorch_lightning, lightning_fabric
        print(pytorch_lightning.Trainer(accelerator="npu", logger=False).strategy.root_device)
        print(lightning_fabric.Fabric(accelerator="npu").device)
    """
    assert output_of(source).split() == ["npu:0", "npu:0"]


def test_transfer_to_npu_makes_a_gpu_mean_npu():
    source = """
        import lightning_fabric
        from torch_npu.contrib import transfer_to_npu
        for name in ("auto", "gpu", "cuda"):
            fabric = lightning_fabric.Fabric(accelerator=name, precision="16-mixed")
            print(fabric.device, fabric.strategy.precision.device)
    """
    assert output_of(source).splitlines() == ["npu:0 npu"] * 3


@pytest.mark.parametrize("kind", ["popen", "spawn", "fabric"])
def test_two_ranks_learn_what_one_process_does(kind, tmp_path):
    program = Path(__file__).with_name("programs") / "lightning_ddp.py"
    settings = {"ASCEND_RT_VISIBLE_DEVICES": "0,1", "CAIRN_NUM_THREADS": "1"}
    settings |= {"MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, program, kind, tmp_path]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=600)
