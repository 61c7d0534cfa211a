"""The `cairn` command and the image example, on small model files."""

import gc
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import torch_cairn
from support import assert_same_bits, on_npu

ROOT = Path(__file__).parents[2]
PACKAGE = Path(torch_cairn._C.__file__).parent
ODD_NAME = "größe\x1b[2J\n\x9b\u202e"


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(50, 16), nn.Linear(16, 8)

    def forward(self, ids, mask):
        hidden = self.linear(self.embedding(ids)).tanh() * mask[..., None]
        return {"hidden": hidden, "lengths": mask.sum(1)}

    def divide(self, x, by):
        return {ODD_NAME: x // by}

    def overrun(self, ids):
        return self.embedding(ids + 50)


class Log(nn.Module):
    """Its state fills after three calls."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(3, 4))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.rows.index_copy_(0, self.position, x)
        self.position += 1
        return {"total": self.rows.sum(0)}


def batch(rows, length):
    return {"ids": torch.randint(50, (rows, length)), "mask": torch.rand(rows, length) < 0.7}


def start(*arguments, **settings):
    return subprocess.run(
        [str(argument) for argument in arguments],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def cairn(*arguments, **settings):
    return start(PACKAGE / "cairn", *arguments, **settings)


def printed(result):
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def refusal(result):
    assert result.returncode == 1
    assert re.fullmatch(r"cairn: .+\n", result.stderr)
    return result.stderr


def facts(result):
    return dict(re.findall(r"^(\S.*?)  +(.*)", printed(result), re.MULTILINE))


def saved(folder, tensors):
    save_file(tensors, folder / "inputs.safetensors")
    return folder / "inputs.safetensors"


def run(path, folder, inputs, *options, **settings):
    outputs = folder / "outputs.safetensors"
    assert printed(cairn("run", path, saved(folder, inputs), outputs, *options, **settings)) == ""
    return load_file(outputs)


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    return Encoder().requires_grad_(False).eval().npu()


@pytest.fixture(scope="module")
def path(encoder, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "the encoder.cairn"
    whole = torch.arange(1, 4, device="npu")
    methods = {"divide": (whole, whole + 1), "overrun": whole - 50}
    torch_cairn.export(encoder, on_npu([batch(2, 5), batch(1, 9)]), path, methods=methods)
    return path


@pytest.mark.parametrize("shape", [(2, 5), (1, 9)])
@pytest.mark.parametrize(
    "settings",
    [{}, {"CAIRN_CC": "none"}, {"CAIRN_RAM_BUDGET": "32M"}, {"TASK_QUEUE_ENABLE": "0"}],
    ids=str,
)
def test_run_gives_the_models_bits(encoder, path, tmp_path, shape, settings):
    inputs = batch(*shape)
    outputs, expected = run(path, tmp_path, inputs, **settings), encoder(**on_npu(inputs))
    assert outputs.keys() == expected.keys()
    assert_same_bits([outputs[name] for name in expected], list(expected.values()))


@pytest.mark.parametrize("option", [("--entry", "divide"), ("--entry=divide",)])
def test_run_calls_the_named_entry_point(path, tmp_path, option):
    inputs = {"x": torch.tensor([7, -7, 9]), "by": torch.tensor([2, 2, 3])}
    assert run(path, tmp_path, inputs, *option)[ODD_NAME].tolist() == [3, -4, 3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda own: {"tokens": own["ids"], "mask": own["mask"]}, "tokens|ids"),
        (lambda own: {"ids": own["ids"]}, "mask"),
        (lambda own: own | {"spare": torch.ones(1)}, "spare"),
        (lambda own: own | {"ids": own["ids"].int()}, "int32"),
        (lambda own: batch(2, 6), r"\[2, 6\]"),
        (lambda own: own | {"ids": own["ids"] * 0 + 77}, "77"),
        (lambda own: own | {"\x1b[2J": torch.ones(1)}, r"^[^\x1b]*$"),
    ],
    ids=["name", "missing", "extra", "dtype", "shape", "value", "escape"],
)
def test_wrong_inputs_are_refused_and_earlier_outputs_stay(path, tmp_path, change, cause):
    outputs = tmp_path / "outputs"
    outputs.write_text("earlier")
    inputs = saved(tmp_path, change(batch(2, 5)))
    assert re.search(cause, refusal(cairn("run", path, inputs, outputs)))
    assert outputs.read_text() == "earlier"
    assert set(tmp_path.iterdir()) == {inputs, outputs}


def test_wrong_files_are_refused_by_name(path, tmp_path):
    inputs, outputs, cut = saved(tmp_path, batch(2, 5)), tmp_path / "outputs", tmp_path / "cut"
    whole = path.read_bytes()
    for size in (0, 5, 40, len(whole) // 2, len(whole) - 1):
        cut.write_bytes(whole[:size])
        for arguments in (("run", cut, inputs, outputs), ("inspect", cut), ("bench", cut)):
            assert str(cut) in refusal(cairn(*arguments))
    cut.write_bytes(inputs.read_bytes()[:-1])
    for wrong in (cut, tmp_path / "absent", tmp_path):
        assert str(wrong) in refusal(cairn("run", path, wrong, outputs))
        assert str(wrong) in refusal(cairn("inspect", wrong))
    assert str(inputs) in refusal(cairn("inspect", inputs))
    assert "absent" in refusal(cairn("run", path, inputs, tmp_path / "absent/outputs"))
    assert not outputs.exists()


def test_the_outputs_do_not_replace_the_model(path, tmp_path):
    before = path.read_bytes()
    again = f"{path.parent}/./{path.name}"
    assert "replace the model" in refusal(cairn("run", path, saved(tmp_path, batch(2, 5)), again))
    assert path.read_bytes() == before


def test_an_unknown_entry_point_is_refused_with_the_known_ones(path, tmp_path):
    files = saved(tmp_path, batch(2, 5)), tmp_path / "outputs"
    for arguments in (("run", path, *files), ("bench", path)):
        assert re.search("decode.*divide", refusal(cairn(*arguments, "--entry", "decode")))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "usage"),
        ("walk", "unknown command: walk"),
        ("run a b", "missing: OUTPUTS"),
        ("inspect", "missing: MODEL"),
        ("inspect a b", "too many: b"),
        ("info a", "too many: a"),
        ("inspect a --entry b", "unknown option: --entry"),
        ("run a b c --entry", "needs a value"),
        ("bench a --seconds=soon", "a number"),
        ("bench a --seconds nan", "a number"),
    ],
)
def test_a_wrong_command_line_gets_the_usage(line, cause):
    result = cairn(*line.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert result.stderr.endswith(printed(cairn("run", "--help")))


def test_info_names_the_json_library():
    assert facts(cairn("info"))["JSON library"] == "Jansson"


def test_inspect_lists_each_variant_and_escapes_names(path):
    result = cairn("inspect", path)
    assert facts(result)["format version"] == "1"
    assert facts(result)["state"] == "none"
    text = re.sub(" +", " ", result.stdout)
    assert re.findall("entry point (.*)", text) == ["forward", "forward", "divide", "overrun"]
    assert "input ids: int64 [1, 9]\n input mask: bool [1, 9]\n" in text
    assert "output hidden: float32 [2, 5, 8]\n output lengths: int64 [2]\n" in text
    assert r"output größe\x1b[2J\x0a\xc2\x9b\xe2\x80\xae: int64 [3]" in text


def test_inspect_leaves_the_weights_in_the_file(tmp_path):
    model = nn.Linear(2048, 2048, bias=False, device="npu")
    torch_cairn.export(model, torch.ones(1, 2048, device="npu"), tmp_path / "model")
    # A shell's count of the bytes that it has read includes those of its children that have ended.
    script = '"$0" inspect "$1" && cat /proc/$$/io; true'
    result = start("sh", "-c", script, PACKAGE / "cairn", tmp_path / "model")
    assert facts(result)["weights"] == "16.0 MiB in 1 tensor"
    assert int(re.findall(r"rchar: (\d+)", result.stdout)[0]) < 4 << 20


def test_a_files_weights_lie_end_to_end(tmp_path):
    """One by one, two of them would fill a page of 2 MiB, and leave a third of it empty."""
    model = nn.Sequential(*(nn.Linear(420, 420, bias=False, device="npu") for _ in range(20)))
    torch_cairn.export(model, torch.ones(1, 420, device="npu"), tmp_path / "model")
    gc.collect()
    torch.npu.empty_cache()
    before = torch.npu.memory_reserved()
    loaded = torch_cairn.load(tmp_path / "model")
    assert torch.npu.memory_reserved() - before <= 14 << 20
    x = torch.randn(1, 420, device="npu")
    with torch.no_grad():
        assert_same_bits(loaded(x), torch_cairn.optimize(model)(x))


def test_bench_takes_inputs_or_makes_up_valid_ones(path, tmp_path):
    result = cairn("bench", path, saved(tmp_path, batch(1, 9)), "--seconds=0")
    assert "ids: int64 [1, 9]" in result.stdout
    assert {"open", "first call", "steady call", "peak memory"} <= facts(result).keys()
    for entry in ("forward", "divide"):
        found = facts(cairn("bench", path, "--entry", entry, "--seconds=0"))
        assert (found["entry point"], found["inputs"]) == (entry, "made up")
        assert "the median of 5 " in found["steady call"]
    assert "a file of inputs" in refusal(cairn("bench", path, "--entry", "overrun"))


@pytest.mark.parametrize("queue_mode", "012")
def test_bench_takes_a_new_session_when_the_state_fills(tmp_path, queue_mode):
    torch_cairn.export(Log().npu(), torch.ones(1, 4, device="npu"), tmp_path / "log")
    found = facts(cairn("bench", tmp_path / "log", "--seconds=0", TASK_QUEUE_ENABLE=queue_mode))
    assert found["sessions"].startswith("2,")


@pytest.fixture(scope="module")
def classify(tmp_path_factory):
    program = tmp_path_factory.mktemp("example") / "classify"
    source, library = ROOT / "examples/classify.c", PACKAGE / "libcairn.so"
    printed(
        start("cc", f"-I{ROOT}/include", source, library, f"-Wl,-rpath,{PACKAGE}", "-o", program)
    )
    return program


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):

    path = tmp_path_factory.mktemp("models") / "classifier.cairn"
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 7 * 7, 40))
    examples = [torch.ones(rows, 3, 7, 7, device="npu") for rows in (2, 1)]
    torch_cairn.export(model.npu(), examples, path)
    return model.cpu(), path


@pytest.mark.parametrize(
    ("height", "width", "side", "white"), [(32, 50, 28, 255), (41, 16, 14, 100), (1, 1, 1, 255)]
)
def test_the_example_classifies_an_image(
    classify, classifier, tmp_path, height, width, side, white
):
    pixels = torch.randint(white + 1, (height, width, 3), dtype=torch.uint8)
    header = f"P6\n# 1 comment\n{width} {height}\n{white}\n"
    (tmp_path / "image").write_bytes(header.encode() + pixels.numpy().tobytes())
    square = pixels.narrow(0, (height - side) // 2, side).narrow(1, (width - side) // 2, side)
    small = functional.interpolate(square.permute(2, 0, 1)[None] / white, (7, 7), mode="area")
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    model, path = classifier
    expected = model((small - mean) / deviation)[0].topk(5).indices.tolist()
    assert list(map(int, printed(start(classify, path, tmp_path / "image")).split())) == expected


def test_the_example_refuses_other_images_and_models(classify, classifier, path, tmp_path):
    image = tmp_path / "image"
    for model, content, cause in [
        (classifier[1], b"P3 1 1 255 0 0 0", "not a binary PPM"),
        (classifier[1], b"P6 2 2 255 abc", "cut short"),
        (classifier[1], b"P6 1 1 65535 aabbcc", "8 bits"),
        (classifier[1], b"P6 99999999999999999999 1 255 abc", "pixels a side"),
        (path, b"P6 1 1 255 abc", "must take images"),
    ]:
        image.write_bytes(content)
        result = start(classify, model, image)
        assert (result.returncode, result.stdout) == (1, "")
        assert cause in result.stderr
