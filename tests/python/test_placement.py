"""`torch.npu.placement`, and PyTorch's ways of touching a tensor that has left RAM."""

import copy
import io
import json
import pickle
import shutil
import signal
import tempfile

import pytest
import safetensors.torch
import torch
from torch.nn import functional

from support import assert_same_bits, captured, on_cpu, output_of, run_python, small_transformer
from torch_cairn.npu.placement import PlacementError, Tier, Verdict

MIB = 2**20
GPT2 = "openai-community/gpt2"


def test_views_and_graphs_survive_every_move(placement, mode):
    original = torch.randn(700, 1000)
    tensor = original.npu()
    view, address = tensor[5:, ::3], tensor.data_ptr()
    torch.npu.set_task_queue_enable(1)
    graph, doubled = captured(lambda: view * 2)
    torch.npu.set_task_queue_enable(mode)
    for tier in (Tier.RAM_WARM, "nvme_mmap", 5, Tier.DISK_COMPRESSED):
        assert placement.demote(view, tier) == Verdict.DEMOTED
        assert placement.tier_of(tensor) == (Tier.NVME_MMAP if tier == "nvme_mmap" else tier)
        graph.replay()
        assert torch.equal(doubled.cpu(), original[5:, ::3] * 2)
        original += 1
        tensor += 1
        torch.npu.synchronize()
        assert (placement.tier_of(view), tensor.data_ptr()) == (Tier.RAM_HOT, address)


def test_a_refusal_carries_its_verdict(placement):
    placement.configure(budgets={Tier.DISK: "1 KiB"})
    tensor = torch.ones(1000, device="npu")

    def verdict_of(move, tier):
        with pytest.raises(PlacementError) as caught:
            move(tensor, tier)
        assert str(pickle.loads(pickle.dumps(caught.value))).startswith(caught.value.verdict.name)
        return caught.value.verdict

    assert issubclass(PlacementError, RuntimeError)
    assert verdict_of(placement.demote, Tier.DISK) == Verdict.NO_BUDGET
    assert verdict_of(placement.promote, Tier.DISK) == Verdict.INVALID
    assert verdict_of(placement.demote, "tape") == Verdict.INVALID
    placement.pin(tensor)
    assert verdict_of(placement.demote, Tier.NVME_MMAP) == Verdict.REFUSED_HOTLOCK
    placement.unpin(tensor)
    assert placement.tier_of(tensor) == Tier.RAM_HOT
    with pytest.raises(ValueError, match="this one is on cpu"):
        placement.tier_of(torch.ones(1))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"ram": "2 GBs"}, "size such as"),
        ({"ram": 0.5}, '"50%"'),
        ({"spill_to": [2]}, "not a tier"),
        ({"gpu": -1}, "a GPU's number"),
        ({"gpu": 0.5}, "a GPU's number"),
        ({"gpu": torch.device("cuda", 1)}, 'not "cuda:1"'),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(placement, settings, cause):
    placement.configure(ram="1.5 GiB")
    with pytest.raises(ValueError, match=cause):
        placement.configure(**settings)
    assert placement.stats()["tiers"]["RAM_HOT"]["budget"] == 1536 * MIB


def test_a_budget_evicts_what_was_made_before_it(placement):
    tensor = torch.arange(10 * MIB, device="npu")
    before = placement.stats()
    placement.configure(ram=16 * MIB)
    assert tensor.sum().item() == 5 * MIB * (10 * MIB - 1)
    after = placement.stats()
    assert after["peak_resident_bytes"] <= 16 * MIB
    for count in ("bytes_loaded", "bytes_stored"):
        assert after[count] - before[count] >= 64 * MIB
    assert after["tiers"]["NVME_MMAP"]["bytes"] >= 64 * MIB
    assert "RAM_HOT" in placement.summary().splitlines()[3]
    assert "16.0 MiB" in placement.summary().splitlines()[3]


def saved_and_loaded(tensor, **options):
    file = io.BytesIO()
    torch.save(tensor, file, **options)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "duplicate",
    [
        saved_and_loaded,
        lambda tensor: saved_and_loaded(tensor, _use_new_zipfile_serialization=False),
        lambda tensor: pickle.loads(pickle.dumps(tensor)),
        lambda tensor: safetensors.torch.load(safetensors.torch.save({"x": tensor}))["x"],
        copy.deepcopy,
        torch._lazy_clone,
    ],
    ids=["save", "legacy", "pickle", "safetensors", "deepcopy", "lazy"],
)
def test_a_tensor_larger_than_the_budget_can_be_saved_and_copied(placement, duplicate):
    placement.configure(ram="12M")
    original = torch.randn(5 * MIB)
    assert torch.equal(duplicate(original.npu()).cpu(), original)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_host_calls_fetch_their_operands_and_let_them_go(placement):
    placement.configure(ram="24M")
    image, weight, spare = torch.randn(8, 3, 128, 128), torch.randn(4, 3, 3, 3), torch.zeros(MIB)

    def work(image, weight, spare):
        grown = torch.i0(image, out=image.new_empty(0))
        within = torch.special.i1(image.tanh(), out=spare[:1])
        return functional.conv2d(image, weight), grown, within, image[7, 2, 9, 9].item()

    placed = [tensor.npu() for tensor in (image, weight, spare)]
    for tensor in placed:
        placement.demote(tensor, Tier.DISK)
    results = work(*placed)
    for tensor in (*placed[:2], *results[:3]):
        placement.demote(tensor, Tier.DISK_COMPRESSED)
    torch.testing.assert_close(on_cpu(results), work(image, weight, spare), rtol=1e-2, atol=1e-2)
    with pytest.raises(torch.OutOfMemoryError, match="smallest budget that would do is"):
        torch.ones(8 * MIB, device="npu").view(2048, -1).geqrf()


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("way", ["eager", "replay", "compile"])
def test_training_under_a_budget_equals_training_without(placement, transformers, way):
    def train():
        torch.manual_seed(0)
        model = small_transformer(transformers, "gpt2")
        model.resize_token_embeddings(60_000, mean_resizing=False)
        model.npu().train()
        optimizer = torch.optim.AdamW(model.parameters(), capturable=way == "replay")
        tokens = torch.randint(60_000, (3, 24), device="npu")
        own = {"npu_backend": "cairn"}  # a Triton kernel cannot be cut to fit
        forward = torch.compile(model, options=own) if way == "compile" else model

        def step():
            optimizer.zero_grad()
            loss = forward(tokens, labels=tokens).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss.detach()

        losses = [step().cpu()]
        graph, loss = captured(step) if way == "replay" else (None, None)
        for _ in range(3):
            if graph:
                graph.replay()
            losses.append((loss if graph else step()).cpu())
        return on_cpu([losses, list(model.parameters()), optimizer.state_dict()["state"]])

    expected = train()
    placement.configure(ram="40M")
    stored = placement.stats()["bytes_stored"]
    assert_same_bits(train(), expected)
    assert placement.stats()["bytes_stored"] - stored > 100 * MIB
    assert placement.stats()["peak_resident_bytes"] <= 40 * MIB


def need_gpt2(transformers):
    try:
        transformers.utils.cached_file(GPT2, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot fetch {GPT2}: {error}")


def test_gpt2_gives_the_same_logits_from_every_cold_tier(start_server, placement, transformers):
    need_gpt2(transformers)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, device_map="npu")
    size = sum(parameter.nbytes for parameter in model.parameters())
    prompts = [torch.randint(50257, (1, length), device="npu") for length in (1, 24)]
    with torch.no_grad():
        expected = [model(prompt).logits.cpu() for prompt in prompts]
        placement.configure(peer=start_server().url)
        for tier in list(Tier)[Tier.NVME_MMAP :]:
            for share in (2, 4):
                placement.configure(ram=size // share, spill_to=tier)
                assert_same_bits([model(prompt).logits for prompt in prompts], expected)
                figures = placement.stats()
                assert figures["peak_resident_bytes"] <= size // share
                assert figures["tiers"][tier.name]["bytes"] >= size - size // share
            placement.configure(ram=None)
            for parameter in model.parameters():
                placement.pin(parameter)  # which brings it back, and gives up its copies
                placement.unpin(parameter)


RESIDENT = """
    import json, os, re, subprocess, sys, torch, torch_cairn
    sys.modules["torch_npu"] = None
    from transformers import AutoModelForCausalLM, GPT2Config

    def figure(name):
        return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

    def cached_spill():
        links = [f"/proc/{{os.getpid()}}/fd/{{fd}}" for fd in os.listdir("/proc/self/fd")]
        files = [link for link in links if "{folder}" in os.path.realpath(link)]
        sizes = subprocess.check_output(["fincore", "-bno", "RES", *files], text=True)
        return sum(map(int, sizes.split()))

    def generate(model):
        prompt = torch.ones(1, 9, dtype=torch.long, device="npu")
        model.generate(prompt, attention_mask=prompt, max_new_tokens=4, pad_token_id=0)

    # A tiny model first brings in the code that any model needs.
    tiny = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9, bos_token_id=0, eos_token_id=0)
    AutoModelForCausalLM.from_config(tiny).save_pretrained("{folder}/tiny")
    generate(AutoModelForCausalLM.from_pretrained("{folder}/tiny", device_map="npu"))
    torch.npu.empty_cache()
    before = figure("VmRSS")
    open("/proc/self/clear_refs", "w").write("5")
    generate(model := AutoModelForCausalLM.from_pretrained("{name}", device_map="npu"))
    print(json.dumps(figure("VmHWM") + cached_spill() - before))
"""


def test_loading_and_running_gpt2_stay_within_the_budget(transformers, tmp_path):
    need_gpt2(transformers)
    # A private copy: pages stay resident while another process, such as another test, maps them.
    with tempfile.TemporaryDirectory() as weights:
        for name in ("config.json", "model.safetensors"):
            shutil.copy(transformers.utils.cached_file(GPT2, name), weights)
        source = RESIDENT.format(folder=tmp_path, name=weights)
        output = output_of(source, CAIRN_RAM_BUDGET="120M", CAIRN_SPILL_DIR=str(tmp_path))
    grown = json.loads(output)
    assert 100 * MIB < grown <= (120 + 32) * MIB


def test_a_killed_process_leaves_no_spill_file(tmp_path):
    source = """
        import os, torch, torch_cairn
        torch.ones(8_000_000, device="npu").sum().item()
        print(torch.npu.placement.stats()["bytes_stored"] > 0, flush=True)
        os.kill(os.getpid(), 9)
    """
    result = run_python(source, CAIRN_RAM_BUDGET="12M", CAIRN_SPILL_DIR=str(tmp_path))
    assert (result.stdout, result.returncode) == ("True\n", -signal.SIGKILL)
    assert list(tmp_path.iterdir()) == []


def test_a_scatter_in_pieces_checks_every_index_first(placement):
    placement.configure("16M")
    torch.npu.set_task_queue_enable(0)
    table, index = torch.ones(1 << 22, device="npu"), torch.arange(1 << 22, device="npu")
    index[-1] = 1 << 23
    with pytest.raises(IndexError):
        table.scatter_(0, index, 5.0)
    assert table.max().item() == 1


def test_a_tensor_that_is_partly_evicted_can_follow_the_rest(placement):
    placement.configure("16M")
    tensor = torch.ones(10 << 20, device="npu")
    placement.demote(tensor, placement.Tier.NVME_MMAP)
    assert placement.stats()["tiers"]["NVME_MMAP"]["bytes"] >= tensor.nbytes
    with pytest.raises(RuntimeError, match="no colder"):
        placement.demote(tensor, placement.Tier.NVME_MMAP)


def test_a_reduction_reads_a_column_that_spans_more_than_the_budget(placement):
    logits = torch.randn(2048, 50, device="npu")
    targets = torch.randint(50, (2048, 2304), device="npu")

    def results():
        return torch.nn.functional.cross_entropy(logits, targets[:, 0]), targets[:, 1].sum()

    expected = results()
    placement.configure("16M")
    assert all(map(torch.equal, results(), expected))
