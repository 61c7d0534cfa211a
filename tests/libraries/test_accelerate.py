import os
import subprocess
import sys

import accelerate
import pytest
import torch
from torch import nn

from stock import assert_on, compared


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 1))


def trained_twice(device, folder, precision):
    """The second epoch runs twice: straight on, and from a checkpoint."""
    accelerator = accelerate.Accelerator(
        cpu=device == "cpu", mixed_precision=precision, gradient_accumulation_steps=2
    )
    model = network()
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
        torch.utils.data.DataLoader(torch.randn(32, 8), 4),
    )
    assert_on(device, model)
    dtypes = set()
    model[0].register_forward_hook(lambda layer, inputs, out: dtypes.add(out.dtype))

    def epoch():
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward((model(batch) - batch[:, :1]).square().mean() / 16)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return [own.detach().clone() for own in model.parameters()], torch.rand(3, device=device)

    epoch()
    accelerator.save_state(folder)
    straight = epoch()
    accelerator.load_state(folder)
    torch.testing.assert_close(epoch(), straight, atol=0, rtol=0)
    # Accelerate leaves the CPU in float32 when it is asked for float16.
    half = torch.float16 if device == "npu" else torch.float32
    assert dtypes == {{"no": torch.float32, "bf16": torch.bfloat16, "fp16": half}[precision]}
    return straight[0]


@compared()
def test_training_and_checkpoints(device, folder):
    return trained_twice(device, folder, "no")


@compared(3e-3)
def test_bfloat16(device, folder):
    return trained_twice(device, folder, "bf16")


@compared(1e-3)
def test_float16_with_a_scaler(device, folder):
    return trained_twice(device, folder, "fp16")


@compared()
def test_layers_offloaded_to_the_cpu_and_to_disk(device, folder):
    places = {"0": 0 if device == "npu" else "cpu", "1": "cpu", "2": "cpu", "3": "disk"}
    model = accelerate.dispatch_model(network(), places, offload_dir=folder)
    assert model[0].weight.device.type == device
    return model(torch.randn(4, 8))


RANK = """
import os, sys, accelerate, torch
device, store = sys.argv[1:]
backend = "hccl" if device == "npu" else "gloo"
torch.distributed.init_process_group(backend, store, rank=int(os.environ["RANK"]), world_size=2)
accelerator = accelerate.Accelerator(cpu=device == "cpu")
rows = torch.arange(8.0).view(4, 2)
model, loader = accelerator.prepare(torch.nn.Linear(2, 1), torch.utils.data.DataLoader(rows, 2))
(batch,) = loader
accelerator.backward(model(batch).mean())
assert batch.device.type == device and len(batch) == 2
assert model.module.weight.grad.tolist() == [[3, 4]]
assert accelerator.gather(batch).tolist() == rows.tolist()
accelerator.end_training()
"""


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_two_processes_share_a_batch(device, tmp_path):
    shared = {"WORLD_SIZE": "2", "ASCEND_RT_VISIBLE_DEVICES": "0,1", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2"}
    command = [sys.executable, "-c", RANK, device, f"file://{tmp_path}/store"]
    ranks = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
