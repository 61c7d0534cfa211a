"""generate() on optimised transformers models, against the same models left as they were."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_cairn
from optimized import module_calls, pair, reasons

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 64, "initializer_range": 0.2}
DECODER = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_start_token_id": 1}
CONFIGS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 6},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "gpt2": {"initializer_range": 0.2},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "t5": {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 1},
    "whisper": DECODER
    | {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "max_source_positions": 16, "init_std": 0.2}
    | {"begin_suppress_tokens": None},
}


@pytest.fixture
def make(transformers):
    def make(name="llama", **changes):
        config = transformers.AutoConfig.for_model(name, **SIZES | TOKENS | CONFIGS[name] | changes)
        kind = {"t5": "Seq2SeqLM", "whisper": "SpeechSeq2Seq"}.get(name, "CausalLM")
        return pair(getattr(transformers, f"AutoModelFor{kind}").from_config(config))

    return make


def prompt(rows=1, length=9):
    ids = torch.randint(2, 96, (rows, length))
    mask = torch.arange(length) >= 2 * torch.arange(rows)[:, None]
    return {"input_ids": (ids * mask).npu(), "attention_mask": mask.long().npu()}


def agree(plain, fast, calls=2, **options):
    """Gives how often the last call ran a layer's Python."""
    options = {"max_new_tokens": 10} | options
    torch.manual_seed(1)
    expected = plain.generate(**options)
    for _ in range(calls):
        torch.manual_seed(1)
        with module_calls() as names, reasons() as given:
            assert fast.generate(**options).tolist() == expected.tolist()
        assert not given
    return sum(name.endswith(("DecoderLayer", "Block")) for name in names)


@pytest.mark.parametrize("name", ["llama", "mistral", "mixtral", "gpt2", "opt", "t5"])
def test_generate_becomes_replays(make, name):
    plain, fast = make(name)
    for rows in (1, 3):
        assert agree(plain, fast, 3, **prompt(rows)) == 0


def test_a_recurrent_layer_keeps_its_state_in_replays(make):
    assert agree(*make("lfm2"), **prompt(2)) == 2  # the prompt


def test_whisper_decodes_in_replays(make):
    assert agree(*make("whisper"), 3, input_features=torch.randn(2, 80, 32).npu()) == 0


def test_the_steps_over_a_static_cache_are_replays(make):
    assert agree(*make(), **prompt(2), cache_implementation="static") == 2  # the prompt


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.filterwarnings("error:.*runs eagerly")
@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
def test_the_prompt_that_allocates_a_static_cache_has_the_bits_of_later_ones(
    make, transformers, keyword
):
    _, fast = make(hidden_size=512, num_hidden_layers=1)  # wide enough for a weight to be streamed
    cache, given = transformers.StaticCache(config=fast.config, max_cache_len=16), prompt()
    results = []
    for _ in range(5):
        with torch.no_grad(), module_calls() as names:
            results.append(fast(**given, **{keyword: cache}).logits.cpu())
        cache.reset()
    assert not any(name.endswith("DecoderLayer") for name in names)
    assert all(torch.equal(own, results[0]) for own in results)


def test_a_new_prompt_shares_the_graph_of_the_steps(make):
    plain, fast = make()
    assert agree(plain, fast, 1, **prompt()) == 4  # two layers, in the prompt and in one trace
    assert agree(plain, fast, 1, **prompt(length=20), max_new_tokens=30) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 12, "top_p": 0.6},
        {"do_sample": True, "num_return_sequences": 2, "repetition_penalty": 1.5},
        {"eos_token_id": list(range(2, 30))},
        {"eos_token_id": list(range(2, 60)), "min_new_tokens": 4},
        {"num_beams": 3, "eos_token_id": 5},
        {"no_repeat_ngram_size": 1, "prefill_chunk_size": 8},
    ],
    ids=["top-p", "sequences", "ends", "least length", "beams", "chunks"],
)
def test_options_give_the_same_tokens(make, options):
    assert agree(*make(), 3, **prompt(2), **options) == 0


def test_streamers_criteria_and_processors_see_the_same(make, transformers):
    class Recorder(list):
        def put(self, tokens):
            self.append((tokens.device, tokens.tolist()))

        def end(self):
            self.append("end")

        def stop(self, ids, scores):
            self.append((ids.tolist(), len(scores)))
            return torch.tensor([len(scores) > 2, len(scores) > 5], device=ids.device)

        def process(self, ids, scores):
            self.append((ids.tolist(), scores.dtype))
            return scores.roll(1, -1)

    inputs, seen, outputs = prompt(2), [Recorder(), Recorder()], []
    for model, own in zip(make(), seen, strict=True):
        options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
        options |= {"stopping_criteria": [own.stop], "streamer": own, "eos_token_id": 1}
        options |= {"logits_processor": [lambda ids, scores, own=own: own.process(ids, scores)]}
        output = model.generate(**inputs, **options, max_new_tokens=10)
        outputs.append(
            [output.sequences, output.scores, output.logits, output.cache.layers[1].keys]
        )
    assert seen[1] == seen[0]
    torch.testing.assert_close(outputs[1], outputs[0])


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_context_grows_past_a_graphs_capacity(make, name):
    plain, fast = make(name)
    inputs = prompt(2, 220) | {"max_new_tokens": 45}
    assert agree(plain, fast, 1, **inputs) == 6  # the prompt, and a trace for each capacity
    assert agree(plain, fast, 2, **inputs) == 0


def test_a_hook_meets_a_long_prompt_whole(make):
    def steer_the_last_token(module, args):
        lengths.append(args[0].shape[1])
        args[0][:, -1] += 1

    inputs, lengths, tokens = prompt(1, 700), [], []
    for model in make():
        model.model.layers[1].register_forward_pre_hook(steer_the_last_token)
        with reasons():
            tokens.append(model.generate(**inputs, max_new_tokens=3).tolist())
    assert lengths == [700, 1, 1] * 2
    assert tokens[1] == tokens[0]


@pytest.mark.parametrize("beams", [1, 2])
def test_stop_strings_end_replayed_rows(make, transformers, beams):
    from tokenizers import Tokenizer, decoders, models

    core = Tokenizer(models.BPE({chr(32 + i): i for i in range(96)}, []))
    core.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    options = {"stop_strings": list("abcdefghij"), "tokenizer": tokenizer, "num_beams": beams}
    assert agree(*make(), 3, **prompt(2), **options) == 0


def test_a_long_prompt_is_read_in_chunks(make):
    plain, fast = make()
    inputs = prompt(2, 700)
    assert agree(plain, fast, 1, **inputs) == 6  # two chunks and a step
    assert agree(plain, fast, 2, **inputs) == 0


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_cache_of_the_callers_carries_a_conversation(make, transformers, name):
    turns, results = [prompt()["input_ids"] for _ in range(3)], []
    for model in make(name):
        cache = transformers.DynamicCache(config=model.config if name == "mistral" else None)
        ids = turns[0][:, :0]
        for turn in turns:
            earlier = [layer.keys for layer in cache.layers if layer.is_initialized]
            copies = copy.deepcopy(earlier)
            ids = model.generate(torch.cat([ids, turn], 1), cache=cache, max_new_tokens=5)
            torch.testing.assert_close(earlier, copies, rtol=0, atol=0)
            if name == "llama":
                cache.crop(-2)
        with torch.no_grad(), reasons():
            logits = model(ids[:, -1:], cache=cache).logits
        kinds = [type(layer) for layer in cache.layers]
        results.append((ids.tolist(), cache.get_seq_length(), kinds, logits))
    assert results[1][:3] == results[0][:3]
    torch.testing.assert_close(results[1][3], results[0][3])


def test_an_interrupted_call_leaves_the_cache_usable(make, transformers):
    def interrupt(ids, scores):
        if ids.shape[1] == 13:
            raise KeyboardInterrupt
        return torch.zeros(1, dtype=torch.bool, device="npu")

    plain, fast = make()
    inputs, cache = prompt(), transformers.DynamicCache()
    expected = plain.generate(**inputs, max_new_tokens=10)
    with pytest.raises(KeyboardInterrupt):
        fast.generate(**inputs, cache=cache, max_new_tokens=10, stopping_criteria=[interrupt])
    assert torch.equal(fast.generate(expected[:, :13], cache=cache, max_new_tokens=6), expected)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_assisted_decoding_gives_the_same_tokens(make, name):
    plain, fast = make(name)
    draft = copy.deepcopy(fast)
    draft.lm_head.weight.data[:30] = 0
    inputs = prompt() | {"max_new_tokens": 20}
    expected = plain.generate(**inputs)
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    for options in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": draft}):
        counts = []
        for _ in range(3):
            with module_calls() as names:
                assert torch.equal(fast.generate(**inputs, **options), expected)
            counts.append(sum(name.endswith("DecoderLayer") for name in names))
        assert counts[-1] < counts[0]


@pytest.mark.parametrize(
    ("name", "changes", "options", "reason"),
    [
        ("gpt_neo", {}, {}, "cache of fixed size"),
        ("llama", {"sliding_window": 6}, {}, "only its cache applies"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "item()"),
        ("llama", {}, {"output_attentions": True, "return_dict_in_generate": True}, "attention"),
    ],
)
def test_what_cannot_be_replayed_is_right_and_says_why(make, name, changes, options, reason):
    plain, fast = make(name, **changes)
    options = prompt(2) | options | {"max_new_tokens": 8, "return_dict_in_generate": True}
    with reasons() as given:
        for _ in range(2):
            assert torch.equal(fast.generate(**options)[0], plain.generate(**options)[0])
    assert len(given) == 1
    assert reason in given[0]


def test_generate_follows_quantising_and_adapters(make):
    peft = pytest.importorskip("peft")
    models, inputs = make(), prompt()
    agree(*models, 1, **inputs)
    for model in models:
        torch_cairn.quantize(model, "int4")
    assert agree(*models, 3, **inputs) == 0
    wrapped = []
    for model in models:
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
        wrapped.append(peft.get_peft_model(model, config).eval())
    assert agree(*wrapped, 3, **inputs) == 0
    adapted = wrapped[1].generate(**inputs, max_new_tokens=10)
    with wrapped[0].disable_adapter(), wrapped[1].disable_adapter():
        agree(*wrapped, 1, **inputs)
        assert not torch.equal(wrapped[1].generate(**inputs, max_new_tokens=10), adapted)


def test_threads_generate_at_once(make):
    plain, fast = make()
    prompts = [prompt(length=5 + i % 2) | {"max_new_tokens": 12} for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: fast.generate(**inputs), prompts))
    for inputs, result in zip(prompts, results, strict=True):
        assert torch.equal(result, plain.generate(**inputs))


def test_a_forward_pass_gives_transformers_own_output_and_saves_as_before(make, tmp_path):
    plain, fast = make()
    inputs = prompt(2) | {"output_hidden_states": True}
    with torch.no_grad():
        expected = plain(**inputs)
        for _ in range(4):
            with module_calls() as calls:
                output = fast(**inputs)
    assert len(calls) == 1
    assert type(output) is type(expected)
    torch.testing.assert_close(output.hidden_states, expected.hidden_states)
    torch.testing.assert_close(output.cache.layers[1].values, expected.cache.layers[1].values)
    for name, model in (("plain", plain), ("fast", fast)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "plain").iterdir():
        assert file.read_bytes() == (tmp_path / "fast" / file.name).read_bytes()


def test_a_callback_may_change_the_model_between_tokens(make):
    inputs, results = prompt(2), []
    for model in make():

        def switch(ids, scores, model=model):
            if ids.shape[1] == 14:
                model.model.layers[1].mlp = torch.nn.Identity()
            return torch.zeros(2, dtype=torch.bool, device="npu")

        unchanged = model.generate(**inputs, max_new_tokens=12)
        results.append(model.generate(**inputs, max_new_tokens=12, stopping_criteria=[switch]))
        assert not torch.equal(results[-1], unchanged)
    assert torch.equal(*results)


def test_generate_frees_its_cache_without_the_garbage_collector(make):
    (_, fast), inputs = make(), prompt()
    fast.generate(**inputs, max_new_tokens=5)
    gc.collect()
    gc.disable()
    try:
        before = torch.npu.memory_allocated()
        fast.generate(**inputs, max_new_tokens=5)
        assert torch.npu.memory_allocated() == before
    finally:
        gc.enable()
