"""Saving and loading under a RAM budget: the same files, in little memory, and no lost tensors."""

import contextlib
import gzip
import io
import os
import pickle
import resource
import shutil
import zipfile

import numpy
import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file, save_model
from torch.utils.serialization import config

import torch_cairn
from support import assert_same_bits, on_npu, output_of
from torch_cairn._serialization.archive import Archive

MIB = 2**20
LEGACY = {"_use_new_zipfile_serialization": False}
SAVERS = {
    "zip": (torch.save, torch.load),
    "legacy": (lambda state, path: torch.save(state, path, **LEGACY), torch.load),
    "safetensors": (save_file, lambda path: load_file(path, device="npu")),
}


def peak_mib_added(function):
    def status(key):
        with open("/proc/self/status") as lines:
            return next(int(line.split()[1]) >> 10 for line in lines if line.startswith(key))

    torch.npu.synchronize()
    with open("/proc/self/clear_refs", "w") as reset:
        reset.write("5")
    before = status("VmRSS")
    function()
    torch.npu.synchronize()
    return status("VmHWM") - before


def mixed_state():
    """Its largest tensor takes two slices and a bit, and starts inside its storage."""
    return {
        "large": torch.randn(4 * MIB + 12, device="npu")[5:],
        'ä "name"\n': torch.randn(300, 201, device="npu").bfloat16(),
        "scalar": torch.tensor(3, device="npu"),
        "empty": torch.ones(0, 3, device="npu"),
        "mask": torch.rand(7, device="npu") < 0.5,
        "conjugate": torch.randn(5, dtype=torch.complex64).npu().conj(),
        "parameter": torch.nn.Parameter(torch.randn(9, device="npu")),
        "on the cpu": torch.randn(20_000),
    }


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def assert_same_files(placement, folder, write):
    """`write` fills a folder with no budget, and another under one."""
    for budget in (None, "8M"):
        placement.configure(budget)
        (folder / str(budget)).mkdir()
        write(folder / str(budget))
    expected, actual = files_in(folder / "None"), files_in(folder / "8M")
    assert expected
    assert actual.keys() == expected.keys()
    assert [name for name in expected if actual[name] != expected[name]] == []


def test_files_have_the_bytes_of_those_saved_with_no_budget(placement, tmp_path):
    state = mixed_state()
    small = {"view": state["mask"][1::2], "mask": state["mask"], "text": "é"}
    packed = torch.arange(6, dtype=torch.uint8, device="npu").view(2, 3)
    tied = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).npu()
    tied[1].weight = tied[0].weight

    def write(folder):
        torch.save(state, folder / "model.v2.pt")
        torch.save(state, folder / "legacy.pt", **LEGACY)
        save_file(state, folder / "model.safetensors", {"format": "pt"})
        save_file({"pairs": packed.view(torch.float4_e2m1fn_x2)}, str(folder / "4 bits"))
        save_model(tied, folder / "tied.safetensors")
        for name in ("no suffix", "größe.pt"):
            torch.save(small, folder / name)
        with open(folder / "unbuffered", "wb", buffering=0) as file:
            file.write(b"before")
            torch.save(small, file, _disable_byteorder_record=True)
        options = {"storage_alignment": 4096, "compute_crc32": False}
        options["use_pinned_memory_for_d2h"] = True
        with config.patch({f"save.{name}": value for name, value in options.items()}):
            torch.save(small, folder / "options.pt")
        with torch.serialization.skip_data():
            torch.save(small, folder / "no data.pt")
        (folder / "pickle").write_bytes(pickle.dumps(state['ä "name"\n']))

    assert_same_files(placement, tmp_path, write)
    modes = [{p.name: p.stat().st_mode for p in (tmp_path / f).iterdir()} for f in ("None", "8M")]
    assert modes[0] == modes[1]


def test_an_archive_past_4_gib_has_pytorchs_layout():
    class Sparse:
        """Keeps what is written, apart from the records' data."""

        def __init__(self):
            self.kept = b""

        def write(self, data):
            self.kept += bytes(data) if len(data) < MIB else b""

        def seek(self, *_):
            pass

        def flush(self):
            pass

    expected, actual, zeros = Sparse(), Sparse(), bytes(MIB)
    stock = torch._C.PyTorchFileWriter(expected, False, 64)
    own = Archive(actual, "archive", False, 64)
    for index, mib in enumerate([1, 4096, 0, 2, 5000]):
        stock.write_record_metadata(f"data/{index}", mib * MIB)
        own.add(f"data/{index}", mib * MIB, [zeros] * mib)
    stock.write_end_of_file()
    own.finish()
    assert actual.kept == expected.kept


@pytest.mark.parametrize("kind", SAVERS)
def test_a_tensor_of_many_times_the_budget_is_saved_and_loaded_within_it(placement, tmp_path, kind):
    save, load = SAVERS[kind]
    placement.configure("8M")
    state, loaded = {"x": torch.arange(20 * MIB, dtype=torch.int32, device="npu")}, {}
    assert peak_mib_added(lambda: save(state, tmp_path / "x")) < 32
    assert peak_mib_added(lambda: loaded.update(load(tmp_path / "x"))) < 32
    assert (loaded["x"] == state["x"]).all()
    os.remove(tmp_path / "x")


def test_loading_puts_tensors_where_pytorch_would(placement, tmp_path):
    state = mixed_state() | {"large": torch.randn(70_000, device="npu")}
    state["view"] = state["large"][3::2]
    torch.save(state, tmp_path / "zip")
    torch.save(state, tmp_path / "legacy", **LEGACY)
    with (
        zipfile.ZipFile(tmp_path / "zip") as source,
        zipfile.ZipFile(tmp_path / "deflated", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as copy,
    ):
        for name in source.namelist():
            copy.writestr(name, source.read(name))
    swap = {"cpu": "npu", "npu:0": "cpu"}
    places = [None, "npu", "cpu", torch.device("npu", 0), swap, lambda storage, _: storage.npu()]
    cases = [(name, place) for name in ("zip", "legacy", "deflated") for place in places]
    expected = [torch.load(tmp_path / name, place) for name, place in cases]
    placement.configure("8M")
    for (name, place), wanted in zip(cases, expected, strict=True):
        for source in (tmp_path / name, io.BytesIO((tmp_path / name).read_bytes())):
            loaded = torch.load(source, place)
            assert [t.device for t in loaded.values()] == [t.device for t in wanted.values()]
            assert loaded["view"].data_ptr() == loaded["large"][3:].data_ptr()
            assert_same_bits(loaded, state)


@pytest.mark.parametrize("options", [{}, LEGACY], ids=["zip", "legacy"])
def test_a_stream_that_cannot_seek_back_takes_a_save(placement, tmp_path, options):
    placement.configure("8M")
    state = on_npu({"x": torch.arange(40_000.0)})
    with gzip.open(tmp_path / "x.gz", "wb", compresslevel=1) as file:
        torch.save(state, file, **options)
    data = gzip.decompress((tmp_path / "x.gz").read_bytes())
    assert_same_bits(torch.load(io.BytesIO(data)), state)


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("fault", ["full disk", "invalid tensor"])
def test_a_failed_save_raises_and_leaves_no_file_that_loads(placement, tmp_path, kind, fault):
    save, load = SAVERS[kind]
    placement.configure("64M")
    state = {name: torch.ones(MIB // 4, device="npu") for name in "abc"}
    (folder := tmp_path / "out").mkdir()
    if fault == "full disk":
        error = {"zip": RuntimeError, "legacy": OSError, "safetensors": SafetensorError}[kind]
        with files_limited_to(3 * MIB), pytest.raises(error, match="File too large"):
            save(state, folder / "x")
    else:
        invalid = state["a"][torch.tensor([MIB], device="npu")]
        with pytest.raises(IndexError):
            torch.npu.synchronize()
        state["c"][-1:] = invalid
        with pytest.raises(RuntimeError, match="invalid until it is overwritten"):
            save(state, folder / "x")
    assert state["a"].untyped_storage().cpu().device.type == "cpu"
    if kind == "safetensors":
        assert list(folder.iterdir()) == []
    else:
        with pytest.raises((RuntimeError, OSError)):
            load(folder / "x")


def test_bad_arguments_get_the_libraries_own_errors(placement, tmp_path):
    placement.configure("8M")
    x = torch.ones(4, 4, device="npu")
    for call, error, message in [
        (lambda: torch.save(x, tmp_path / "no" / "x"), RuntimeError, "does not exist"),
        (lambda: torch.save(x, 3), AttributeError, "'write' attribute"),
        (lambda: save_file({"x": x}, tmp_path / "no" / "x"), SafetensorError, "No such file"),
        (lambda: save_file({"x": x, "y": x}, tmp_path / "x"), RuntimeError, "share memory"),
        (lambda: save_file({"x": x.t()}, tmp_path / "x"), ValueError, "non contiguous"),
        (lambda: save_file({"x": x, "y": 1}, tmp_path / "x"), ValueError, "expected torch.Tensor"),
        (lambda: save_file({"x": x}, tmp_path / "x", {"n": 1}), TypeError, "int"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not (tmp_path / "x").exists()


def truncate_by_descriptor(path):
    with open(path, "r+b") as file:
        os.ftruncate(file.fileno(), 10)


def save_through_a_link(path):
    path.with_name("link").symlink_to(path)
    torch.save(torch.ones(3), path.with_name("link"))


def save_no_data(path):
    with torch.serialization.skip_data():
        torch.save(torch.ones(3), path)


WRITERS = {
    "open": lambda path: open(path, "wb").close(),
    "write_text": lambda path: path.write_text("new"),
    "os.open": lambda path: os.close(os.open(os.fsencode(path), os.O_WRONLY | os.O_TRUNC)),
    "copyfile": lambda path: shutil.copyfile(__file__, path),
    "truncate": lambda path: os.truncate(path, 0),
    "ftruncate": truncate_by_descriptor,
    "numpy": lambda path: numpy.save(path, numpy.ones(3)),
    "link": save_through_a_link,
    "script": lambda path: torch.jit.save(torch.jit.script(torch.nn.ReLU()), path),
    "trace": lambda path: torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(str(path)),
    "skip_data": save_no_data,
    "save_file": lambda path: save_file({"x": torch.ones(3)}, path),
    "remove": os.remove,
}


def read_in_place(placement, path):
    """Tensors on the device that only the file holds, and their values."""
    state = {str(index): torch.randn(MIB // 2) for index in range(3)}
    torch.save(state, path)
    placement.configure("4M")
    stored = placement.stats()["bytes_stored"]
    loaded = {name: value.npu() for name, value in torch.load(path, mmap=True).items()}
    assert {placement.tier_of(value) for value in loaded.values()} == {placement.Tier.NVME_MMAP}
    assert placement.stats()["bytes_stored"] - stored < MIB
    return loaded, state


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("writer", WRITERS)
def test_tensors_outlive_a_write_over_their_file(placement, tmp_path, writer):
    loaded, state = read_in_place(placement, tmp_path / "x.npy")
    WRITERS[writer](tmp_path / "x.npy")
    assert_same_bits(loaded, state)


def test_an_error_names_a_file_whose_name_is_not_text(placement, tmp_path):
    path = tmp_path / os.fsdecode(b"\xff\xc3\xa9\xed\xa0\x80\xe2\x82\xac\xc3")
    (tmp_path / "link").symlink_to(path)
    loaded, _ = read_in_place(placement, tmp_path / "link")
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size + 1))
    with pytest.raises(RuntimeError, match=r"/\\xffé\\xed\\xa0\\x80€\\xc3 has been changed"):
        loaded["1"].cpu()


@pytest.mark.parametrize("budget", ["4M", None])
@pytest.mark.parametrize("kind", SAVERS)
def test_tensors_are_saved_over_their_own_file(placement, tmp_path, kind, budget):
    save, load = SAVERS[kind]
    loaded, state = read_in_place(placement, tmp_path / "x")
    placement.configure(budget)
    for side in (loaded, state):
        side["0"][:10] = 7
    save(dict(reversed(loaded.items())), tmp_path / "x")
    assert_same_bits(loaded, state)
    assert_same_bits(dict(sorted(load(tmp_path / "x").items())), state)


def test_a_file_stays_whole_if_its_tensors_have_nowhere_to_go(placement, tmp_path):
    path = tmp_path / "x"
    loaded, state = read_in_place(placement, path)
    before = path.read_bytes()
    placement.configure(budgets={"NVME_MMAP": 4096})
    for write in (WRITERS["open"], WRITERS["truncate"], lambda path: torch.save(loaded, path)):
        with pytest.raises(RuntimeError):
            write(path)
    assert path.read_bytes() == before
    placement.configure(budgets=None)
    assert_same_bits(loaded, state)


def small_model(transformers, kind, **changes):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    settings = getattr(transformers, f"{kind}Config")(**sizes | heads | changes)
    return transformers.AutoModelForCausalLM.from_config(settings).npu()


def test_save_pretrained_writes_the_same_folders(placement, tmp_path, transformers):
    tied = small_model(transformers, "Llama", tie_word_embeddings=True)
    experts = small_model(transformers, "Qwen3Moe", num_experts=8, moe_intermediate_size=64)
    quantized = small_model(transformers, "Llama")
    torch_cairn.quantize(quantized, "int4")

    def write(folder):
        tied.save_pretrained(folder / "tied")
        experts.save_pretrained(folder / "experts", max_shard_size="500KB")
        quantized.save_pretrained(folder / "quantized")

    assert_same_files(placement, tmp_path, write)
    for name, original in (("tied", tied), ("experts", experts)):
        folder = tmp_path / "8M" / name
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="npu")
        model.save_pretrained(folder, max_shard_size="700KB")
        assert_same_bits(model.state_dict(), original.state_dict())


def test_a_trainer_and_an_accelerator_resume_within_the_budget(tmp_path):
    """The optimiser's state is 64 MiB, and another library is the one that imports PyTorch."""
    output_of(
        f"""
        import sys
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        import accelerate, torch, transformers
        from test_saving import peak_mib_added

        class Model(torch.nn.Embedding):
            def forward(self, labels):
                return (super().forward(labels).square().mean(),)

        def trainer():
            torch.manual_seed(0)
            arguments = transformers.TrainingArguments(
                {str(tmp_path)!r}, max_steps=2, save_steps=1, report_to=[], disable_tqdm=True
            )
            rows = [{{"labels": torch.arange(4) + row}} for row in range(16)]
            model = Model(8192, 1024, device="npu")
            return transformers.Trainer(model, arguments, train_dataset=rows)

        first, second = trainer(), trainer()
        first.train()
        assert peak_mib_added(lambda: second.train({str(tmp_path / "checkpoint-1")!r})) < 32
        assert (first.model.weight == second.model.weight).all()

        (state,) = second.optimizer.state.values()
        moment = state["exp_avg"].clone()
        accelerator, folder = second.accelerator, {str(tmp_path / "state")!r}
        assert peak_mib_added(lambda: accelerator.save_state(folder)) < 32
        state["exp_avg"].zero_()
        assert peak_mib_added(lambda: accelerator.load_state(folder)) < 32
        (state,) = second.optimizer.state.values()
        assert (state["exp_avg"] == moment).all()
        """,
        CAIRN_RAM_BUDGET="16M",
        CAIRN_SPILL_DIR=str(tmp_path),
    )
    shutil.rmtree(tmp_path)
