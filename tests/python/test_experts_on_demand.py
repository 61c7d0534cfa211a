"""Under a budget, a mixture of experts loads only those that its router chooses."""

import shutil
from functools import partial

import pytest
import torch

import torch_cairn
from optimized import reasons
from support import assert_same_bits, mib_moved

MIB = 2**20
EXPERTS, CHOSEN = 32, 2
SIZES = {"vocab_size": 90, "hidden_size": 256, "num_hidden_layers": 1, "intermediate_size": 512}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": CHOSEN}
SIZES |= {"pad_token_id": 0, "eos_token_id": None}
MODELS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 512},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 64},  # transposed, with biases
    "deepseek_v3": {"n_routed_experts": EXPERTS, "moe_intermediate_size": 512}
    | {"first_k_dense_replace": 0, "q_lora_rank": 32, "kv_lora_rank": 32},
}


@pytest.fixture(scope="module")
def load(transformers, tmp_path_factory):
    root, auto = tmp_path_factory.mktemp("mixtures"), transformers.AutoModelForCausalLM

    def load(kind, dtype, format=None):
        folder = root / f"{kind}-{format}"
        if not folder.exists() and format:
            torch_cairn.quantize(load(kind, dtype), format).save_pretrained(folder)
        elif not folder.exists():
            config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind])
            auto.from_config(config).bfloat16().save_pretrained(folder)
        return auto.from_pretrained(folder, device_map="npu", dtype=dtype)

    yield load
    shutil.rmtree(root)


def assert_loads_only_the_chosen(placement, load, run, chosen):
    """`run(model)` takes that many experts at most. They start outside RAM, and have room in it."""
    model = load()
    expected = [run(model) for _ in range(3)][-1]  # by when it is a replay, if it can be
    placement.configure("32M")
    model = load()
    for _ in range(2):
        run(model)
    experts = model.model.layers[0].mlp.experts
    stacks = [getattr(own, "packed", own) for own in (experts.gate_up_proj, experts.down_proj)]
    for own in stacks:
        placement.demote(own, "NVME_MMAP")
    with mib_moved() as moved:
        actual = run(model)
    one = sum(own.nbytes for own in stacks) / EXPERTS / MIB
    assert one <= moved["loaded"] <= (chosen + 2) * one
    assert_same_bits(actual, expected)


def generate(model, prompts, tokens):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(prompts.npu(), max_new_tokens=tokens, **options).logits


@pytest.mark.parametrize("way", [lambda own: own, torch_cairn.optimize], ids=["eager", "optimize"])
@pytest.mark.parametrize(
    ("kind", "dtype", "format"),
    [
        ("qwen3_moe", torch.bfloat16, None),
        ("qwen3_moe", torch.float32, "int8"),
        ("gpt_oss", torch.bfloat16, None),
        ("gpt_oss", torch.bfloat16, "int4"),
        ("deepseek_v3", torch.float32, None),
    ],
)
def test_generate_loads_only_the_chosen_experts(placement, load, kind, dtype, format, way):
    run = partial(generate, prompts=torch.tensor([[5]]), tokens=2)
    with reasons() as found:
        assert_loads_only_the_chosen(
            placement, lambda: way(load(kind, dtype, format)), run, 2 * CHOSEN
        )
    assert not found


@pytest.mark.usefixtures("fresh_dynamo")
def test_compiled_experts_load_only_the_chosen(placement, load):
    x = torch.randn(1, 1, 256, device="npu")
    run = torch.no_grad(torch.compile(lambda model: model.model.layers[0].mlp(x), fullgraph=True))
    assert_loads_only_the_chosen(placement, partial(load, "qwen3_moe", torch.float32), run, CHOSEN)


def test_a_gradient_through_frozen_experts_loads_only_the_chosen(placement, load):
    x = torch.randn(1, 1, 256, dtype=torch.bfloat16, device="npu", requires_grad=True)

    def run(model):
        return torch.autograd.grad(model.requires_grad_(False).model.layers[0].mlp(x).sum(), x)

    assert_loads_only_the_chosen(placement, partial(load, "qwen3_moe", torch.bfloat16), run, CHOSEN)


def test_a_product_with_a_bias_loads_only_the_chosen(placement):
    x, stack, bias = (
        torch.randn(shape, dtype=torch.bfloat16, device="npu")
        for shape in ((1, 512), (16, 512, 1024), (16, 1024))
    )
    ends = (torch.arange(16, device="npu") >= 5).int()
    expected = torch._grouped_mm(x, stack, ends, bias)
    placement.demote(stack, "NVME_MMAP")
    with mib_moved() as moved:
        assert_same_bits(torch._grouped_mm(x, stack, ends, bias), expected)
    assert 1 <= moved["loaded"] <= 4  # a spill file is read in parts of 2 MiB


def test_experts_in_their_files_give_the_same_bits_and_are_not_written(placement, load):
    def generated():
        model = torch_cairn.optimize(load("qwen3_moe", torch.float32))
        return generate(model, torch.arange(1, 25).view(2, 12), 6)

    expected = generated()
    placement.configure("24M")
    with mib_moved() as moved:
        actual = generated()
    assert moved["stored"] < 4
    assert_same_bits(actual, expected)


def test_the_experts_used_most_stay_in_ram(placement):
    """More others come between two uses than RAM holds, so recency alone would evict them."""
    stack, x = torch.ones(48, 512, 1024, device="npu"), torch.ones(1, 512, device="npu")
    ends = (torch.arange(48) >= torch.arange(48)[:, None]).int().npu()
    favourites, others = [0, 1], iter([*range(2, 48)] * 3)

    def use(experts):
        with mib_moved() as moved:
            for expert in experts:
                assert torch._grouped_mm(x, stack, ends[expert]).mean().item() == 512
        return moved["loaded"]

    placement.configure("24M")
    use(favourites * 8)
    for _ in range(4):
        use([next(others) for _ in range(14)])
        assert use(favourites * 2) < 1
