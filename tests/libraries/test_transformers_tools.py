"""transformers' flex attention and offloaded caches, against its plain ones on the CPU."""

import copy

import pytest
import torch
import transformers

TOKENS = torch.arange(3, 27).view(2, 12)
MASK = (torch.arange(12) >= torch.tensor([[0], [4]])).long()
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "pad_token_id": 0}


def tiny(kind):
    """Gemma 2 caps its scores, and has a sliding window in every other layer."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "vocab_size": 90}
    config = transformers.AutoConfig.for_model(
        kind,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
        **sizes | ({"sliding_window": 4} if kind == "gemma2" else {}),
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def generate(model, **options):
    given = {"input_ids": TOKENS.to(model.device), "attention_mask": MASK.to(model.device)}
    return model.generate(**given, **GREEDY, **options, return_dict_in_generate=True)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_flex_attention_trains_and_generates(kind):
    torch.compiler.reset()
    model = tiny(kind)
    placed = copy.deepcopy(model).npu()
    placed.set_attn_implementation("flex_attention")
    labels = TOKENS.masked_fill(torch.arange(12) <= 4, -100)
    for own in (model, placed):
        given = (x.to(own.device) for x in (TOKENS, MASK))
        own(*given, labels=labels.to(own.device)).loss.backward()
    for own, exact in zip(placed.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(own.grad.cpu(), exact.grad, atol=2e-4, rtol=2e-3)
    assert generate(placed).sequences.tolist() == generate(model).sequences.tolist()


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(
    ("cache", "beams"), [("offloaded", 1), ("offloaded", 2), ("offloaded_static", 1)]
)
def test_an_offloaded_cache_gives_the_same_tokens(kind, cache, beams):
    model = tiny(kind)
    expected = generate(model, num_beams=beams).sequences.tolist()
    model.npu()
    for _ in range(2):  # a static cache is used again
        found = generate(model, num_beams=beams, cache_implementation=cache)
        assert found.sequences.tolist() == expected
        assert found.past_key_values.layers[1].keys.is_cpu
