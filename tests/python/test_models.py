"""transformers' models, unchanged."""

import copy

import pytest
import torch

from support import no_host_calls

SMALL = {"vocab_size": 101, "num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 4}
KINDS = {
    "gpt2": ("GPT2LMHeadModel", "GPT2Config", {"bos_token_id": 0, "eos_token_id": 0}),
    "llama": (
        "LlamaForCausalLM",
        "LlamaConfig",
        {"intermediate_size": 70, "num_key_value_heads": 2},
    ),
    "bert": ("BertForMaskedLM", "BertConfig", {"intermediate_size": 70}),
}


def small_model(transformers, kind, attention="sdpa"):
    model, config, extra = KINDS[kind]
    settings = getattr(transformers, config)(**SMALL, **extra, attn_implementation=attention)
    return getattr(transformers, model)(settings)


def train(model, tokens, mask, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    tokens, mask = tokens.to(model.device), mask.to(model.device)
    losses, grads = [], None
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100)).loss
        loss.backward()
        grads = grads or [p.grad.float().cpu().clone() for p in model.parameters()]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), grads


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("kind", KINDS)
def test_training_matches_the_cpu_with_no_host_call(
    transformers, kind, dtype, tolerance, attention
):
    model = small_model(transformers, kind, attention).to(dtype).eval()
    tokens, mask = torch.randint(101, (3, 19)), torch.ones(3, 19, dtype=torch.long)
    mask[1, 11:] = 0
    with no_host_calls():
        placed = copy.deepcopy(model).to("npu")
        actual = train(placed, tokens, mask, 3)
        with_dropout, _ = train(placed.train(), tokens, torch.ones_like(mask), 8)
    torch.testing.assert_close(
        actual, train(model, tokens, mask, 3), atol=tolerance, rtol=tolerance
    )
    assert with_dropout[-1] < with_dropout[0]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_weights_generate_the_cpus_tokens(transformers, name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error}")
    prompt = tokenizer("A cairn is a pile of stones that", return_tensors="pt")
    settings = {"do_sample": False, "min_new_tokens": 32, "max_new_tokens": 32, "pad_token_id": 0}
    expected = model.generate(**prompt, **settings)
    assert expected.shape[1] == prompt.input_ids.shape[1] + 32
    with no_host_calls():
        model.to("npu")
        for mode in (0, 1, 2):
            torch.npu.set_task_queue_enable(mode)
            assert model.generate(**prompt.to("npu"), **settings).tolist() == expected.tolist()
