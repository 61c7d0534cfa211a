"""Saves a network once for each engine, and runs it from those files in PyTorch."""

import shutil
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy
import torch
from torch import Tensor

import exported
from cases import Work
from networks import NETWORKS, MainResult, folder_of
from rows import OPTIMIZE, device_of
from runtimes import FILES, FUSED_ONNX, ONNX, OPENVINO


@torch.no_grad()
def write(name: str, cache: Path) -> None:
    folder, network = folder_of(cache, name), NETWORKS[name]
    print(f"Writing {folder}", file=sys.stderr)
    unfinished = folder.with_suffix(".part")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    torch.manual_seed(0)
    model, inputs = network.with_random_weights(), network.inputs()
    network.source.save(model, unfinished)
    numpy.savez(unfinished / "inputs.npz", *(x.numpy() for x in inputs))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exported.write_onnx(MainResult(model).eval(), inputs, unfinished / FILES[ONNX])
        if network.is_transformer:
            exported.write_fused_onnx(unfinished / FILES[ONNX], unfinished / FILES[FUSED_ONNX])
        exported.write_openvino(MainResult(model).eval(), inputs, unfinished / FILES[OPENVINO])
    unfinished.rename(folder)


def saved_inputs(folder: Path) -> list[Tensor]:
    return [torch.from_numpy(x) for x in numpy.load(folder / "inputs.npz").values()]


def inference(name: str, way: str, folder: Path) -> Work:
    torch.set_grad_enabled(False)
    model = NETWORKS[name].source.load(folder, device_of(way)).eval()
    inputs = [x.to(device_of(way)) for x in saved_inputs(folder)]
    if way == OPTIMIZE:
        import torch_cairn

        model = torch_cairn.optimize(model)
        model(*inputs)  # so that the next call, whose result is compared, is a replay
    return partial(MainResult(model), *inputs)
