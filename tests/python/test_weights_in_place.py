"""Under a budget, tensors that come from a mapped file are read from it when they are needed."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from support import captured, mib_moved, output_of
from torch_cairn.npu.placement import Tier

BUDGET = "16M"
LAYERS, WIDTH = 8, 1000  # 30 MiB, in tensors that do not fill whole pages


def network(device="cpu"):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    return model.to_empty(device=device)


@pytest.fixture(scope="module")
def weights():
    return {name: torch.randn_like(own) for name, own in network().state_dict().items()}


@pytest.fixture
def path(weights, tmp_path):
    save_file(weights, tmp_path / "wéights.safetensors")
    return tmp_path / "wéights.safetensors"


def assert_equal(tensors, expected):
    assert tensors.keys() == expected.keys()
    for name, own in tensors.items():
        assert own.dtype == expected[name].dtype
        assert torch.equal(own.cpu(), expected[name]), name


def assert_in_place(placement, load, expected):
    """Loading moves nothing, and reading every tensor twice writes nothing."""
    placement.configure(BUDGET)
    with mib_moved() as loading:
        tensors = load()
    large = [own for own in tensors.values() if own.nbytes >= 2**16]
    assert {placement.tier_of(own) for own in large} == {Tier.NVME_MMAP}
    with mib_moved() as reading:
        for _ in range(2):
            assert_equal(tensors, expected)
    assert loading["loaded"] < 1
    assert loading["stored"] + reading["stored"] < 1


def opened(path):
    with safe_open(path, "pt", "npu") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dict)


def sliced(path):
    with safe_open(path, "pt", "npu") as file:
        return {name: file.get_slice(name)[:] for name in file.keys()}  # noqa: SIM118


def state_after(model, state, **options):
    model.load_state_dict(state, **options)
    return model.npu().state_dict()


FROM_SAFETENSORS = {
    "load_file": lambda path: load_file(path, device="npu"),
    "get_tensor": opened,
    "get_slice": sliced,
    "to": lambda path: {name: own.to("npu") for name, own in load_file(path).items()},
    "non_blocking": lambda path: {
        name: own.to("npu", non_blocking=True) for name, own in load_file(path).items()
    },
    "load_state_dict": lambda path: state_after(network("npu"), load_file(path)),
    "from the device": lambda path: state_after(network("npu"), load_file(path, device="npu")),
}
FROM_PICKLES = {
    "map_location": lambda path: torch.load(path, "npu", mmap=True),
    "load_state_dict": lambda path: state_after(network("npu"), torch.load(path, mmap=True)),
    "assign": lambda path: state_after(network("meta"), torch.load(path, mmap=True), assign=True),
}


@pytest.mark.parametrize("way", FROM_SAFETENSORS)
def test_safetensors_stay_in_their_file(placement, weights, path, way):
    assert_in_place(placement, lambda: FROM_SAFETENSORS[way](path), weights)


def mapped_kib(path):
    """How much of the process's mappings of the file is resident."""
    smaps = Path("/proc/self/smaps").read_text()
    sizes = re.findall(rf"{re.escape(str(path))}\n.*?Rss: +(\d+)", smaps, re.DOTALL)
    assert sizes
    return sum(map(int, sizes))


def test_loading_never_touches_the_mapping(placement, weights, path):
    placement.configure(BUDGET)
    mapped = load_file(path)
    tensors = {name: own.npu() for name, own in mapped.items()}
    assert_equal(tensors, weights)
    assert mapped_kib(path) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_no_budget_a_large_tensor_is_read_at_once_and_past_the_mapping(weights, path, dtype):
    expected = weights["3.weight"].to(dtype)
    save_file({"weight": expected}, path)
    mapped = load_file(path)["weight"]
    tensor = torch.zeros(WIDTH + 2, WIDTH, device="npu")
    before = mapped_kib(path)  # the loader has read its first byte
    tensor[2:-3].copy_(mapped[3:])
    assert mapped_kib(path) == before
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(tensor.cpu(), nn.functional.pad(expected[3:].float(), (0, 0, 2, 3)))


def test_with_no_budget_a_mapping_is_copied_where_its_file_would_differ(weights, path):
    mapped = load_file(path)
    assert torch.equal(mapped["1.weight"].t().npu().cpu(), weights["1.weight"].t())
    assert torch.equal(mapped["2.weight"][:, 1:].npu().cpu(), weights["2.weight"][:, 1:])
    mapped["3.weight"][500, 500] = 9
    assert torch.equal(mapped["3.weight"].npu().cpu(), mapped["3.weight"])
    path.unlink()
    save_file({name: -own for name, own in weights.items()}, path)
    assert torch.equal(mapped["5.weight"].npu().cpu(), weights["5.weight"])


def test_a_name_may_hold_a_newline(placement, weights, path):
    path = path.rename(path.with_name("two\nlines"))
    assert_in_place(placement, lambda: load_file(path, device="npu"), weights)


def test_narrow_slices_are_copied_and_leave_the_mapping(placement):
    placement.configure(BUDGET)
    matrix = torch.randn(4096, 2048)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        path = Path(folder, "matrix.safetensors")
        save_file({"matrix": matrix}, path)
        with path.open("rb") as file:
            os.fdatasync(file.fileno())  # Linux pages out only clean pages
        mapped = load_file(path)["matrix"]
        left = torch.empty(4096, 1024, device="npu").copy_(mapped[:, :1024])
        assert mapped_kib(path) < matrix.nbytes // 2**10 // 2
        assert torch.equal(left.cpu(), matrix[:, :1024])


def test_a_mapped_storages_first_byte_is_its_own(placement, tmp_path):
    placement.configure(BUDGET)
    path = tmp_path / "bytes"
    path.write_bytes(bytes(range(251)) * 4000)
    storage = torch.UntypedStorage.from_file(str(path), False, 1_000_000)
    assert [storage[start:][0] for start in (0, 7, 999_999)] == [0, 7, 999_999 % 251]
    assert mapped_kib(path) == 0
    storage[7] = 200
    path.unlink()
    path.write_bytes(bytes(1_000_000))
    assert [storage[start:][0] for start in (7, 500_000)] == [200, 500_000 % 251]
    with pytest.raises(IndexError):
        storage[5:5][0]


@pytest.mark.parametrize("way", FROM_PICKLES)
def test_torch_load_with_mmap_leaves_tensors_in_their_file(placement, weights, tmp_path, way):
    torch.save(weights, tmp_path / "weights.pt")
    assert_in_place(placement, lambda: FROM_PICKLES[way](tmp_path / "weights.pt"), weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_at_odd_offsets_stay_in_their_file(placement, weights, path, dtype):
    """Early writers did not pad the header, as in GPT-2's checkpoint."""
    weights = {name: own.bfloat16() for name, own in weights.items()}
    save_file(weights, path)
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])

    def load():
        return {name: own.to("npu", dtype) for name, own in load_file(path).items()}

    assert_in_place(placement, load, {name: own.to(dtype) for name, own in weights.items()})


SIZES = {"hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 2000}
MODELS = {
    "llama": SIZES | {"intermediate_size": 2000, "tie_word_embeddings": True},
    "qwen3_moe": SIZES | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 300},
}


@pytest.fixture(scope="module")
def checkpoints(transformers, tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    for kind, sizes in MODELS.items():
        config = transformers.AutoConfig.for_model(kind, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        if kind == "llama":
            state = model.state_dict()
            del state["lm_head.weight"]  # or transformers would read both, to compare them
            config.save_pretrained(root / "pickle")
            torch.save(state, root / "pickle" / "pytorch_model.bin")
        model.bfloat16().save_pretrained(root / kind, max_shard_size="5MB")
    yield root
    shutil.rmtree(root)


@pytest.mark.parametrize(
    ("name", "device_map", "dtype"),
    [
        ("llama", "npu", torch.float32),
        ("llama", None, torch.bfloat16),
        ("llama", "npu", torch.bfloat16),
        ("pickle", "npu", torch.float32),
        ("qwen3_moe", "npu", torch.bfloat16),  # whose experts are stacked and joined as they load
        ("qwen3_moe", "npu", torch.float32),
    ],
)
def test_from_pretrained_leaves_weights_in_their_files(
    placement, transformers, checkpoints, name, device_map, dtype
):
    def load(device_map):
        auto = transformers.AutoModelForCausalLM
        return auto.from_pretrained(checkpoints / name, device_map=device_map, dtype=dtype)

    assert_in_place(placement, lambda: load(device_map).npu().state_dict(), load(None).state_dict())


def test_comparing_large_weights_writes_nothing(placement, tmp_path):
    """transformers does that to tied weights, if a checkpoint has both."""
    words = torch.ones(5001, 4000, dtype=torch.int8)
    save_file({"a": words, "b": words.clone()}, tmp_path / "words")
    placement.configure(BUDGET)
    a, b = load_file(tmp_path / "words", device="npu").values()
    with mib_moved() as moved:
        assert torch.equal(a, b)
        assert torch.equal(a.t()[None], b.t()[None])
    assert moved["stored"] < 4
    for row in (2500, 5000):
        b[row, -1] = 2
        assert not torch.equal(a, b)
        b[row, -1] = 1


@pytest.mark.parametrize("change", ["delete", "save over", "rename"])
def test_tensors_outlive_their_files_name(placement, weights, path, change):
    placement.configure(BUDGET)
    tensors = load_file(path, device="npu")
    if change == "delete":
        path.unlink()
    elif change == "rename":
        path.rename(path.with_name("other"))
    else:
        save_file({name: -own for name, own in weights.items()}, path)
    assert_equal(tensors, weights)


@pytest.mark.parametrize("change", ["overwrite", "truncate"])
def test_a_file_that_changes_in_place_gives_an_error(placement, path, mode, change):
    placement.configure(BUDGET)
    tensors = load_file(path, device="npu")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.truncate() if change == "truncate" else file.write(bytes(2**20))
    for read in (lambda own: own.cpu(), lambda own: own.sum().item()):
        with pytest.raises(RuntimeError, match=r"ights\.safetensors"):
            read(tensors["4.weight"])
    assert tensors["4.weight"].fill_(2).mean().item() == 2


def test_a_written_tensor_leaves_its_file_alone(placement, weights, path):
    placement.configure(BUDGET)
    before, tensors, twins = path.read_bytes(), *(load_file(path, device="npu") for _ in range(2))
    expected = {name: weights[name].clone() for name in tensors}
    with mib_moved() as moved:  # the pager may store a tensor as soon as it is written
        for own in (tensors, expected):
            own["0.weight"].neg_()
            own["1.weight"][300:310, ::3] = 7
            own["2.weight"][:600].zero_()
        assert_equal(twins, weights)
        assert_equal(tensors, expected)
    assert 4 < moved["stored"] < 12
    assert path.read_bytes() == before


def test_a_cache_that_each_replay_changes_stays_in_ram(placement, path):
    placement.configure("128M")
    matrices = [own for _ in range(6) for own in load_file(path, "npu").values() if own.dim() == 2]
    cache, x = torch.zeros(2**19, device="npu"), torch.ones(WIDTH, device="npu")
    graph, _ = captured(lambda: [cache.add_(1), *(own @ x for own in matrices)])
    for _ in range(3):
        graph.replay()
    with mib_moved() as moved:
        for _ in range(4):
            graph.replay()
    assert moved["loaded"] > 4 * 50
    assert moved["stored"] == 0
    assert cache.mean().item() == 7


def test_what_was_written_to_a_mapping_is_what_is_copied(placement, weights, path):
    placement.configure(BUDGET)
    mapped = load_file(path)["3.weight"]
    earlier = mapped.npu()
    mapped[500, 500] = 9
    assert torch.equal(earlier.cpu(), weights["3.weight"])
    assert torch.equal(mapped.npu().cpu(), mapped)


def test_a_shared_mapping_is_copied_at_once(placement, tmp_path):
    placement.configure(BUDGET)
    array = np.memmap(tmp_path / "array", np.float32, "w+", shape=2**20)
    array[:] = 1
    array.flush()
    tensor = torch.from_numpy(array).npu()
    array[:] = 2
    assert tensor.mean().item() == 1


def test_another_users_file_in_a_read_only_folder():
    """It is another's only if the tests run as root, who can become nobody."""
    program = """
        import ctypes, os, torch, torch_cairn
        from safetensors.torch import load_file
        if os.geteuid() == 0:
            os.setuid(65534)
            ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # dumpable, as if that user had started it
        tensors = load_file(os.environ["WEIGHTS"], device="npu")
        print(all(own.cpu().eq(int(name)).all() for name, own in tensors.items()))
        print(torch.npu.placement.stats()["bytes_stored"])
    """
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        path = Path(folder, "weights.safetensors")
        save_file({str(i): torch.full((2**20,), float(i)) for i in range(8)}, path)
        path.chmod(0o444)
        path.parent.chmod(0o555)
        printed = output_of(program, WEIGHTS=str(path), CAIRN_RAM_BUDGET=BUDGET)
    assert printed.split() == ["True", "0"]
