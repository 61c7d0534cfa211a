import pytest
import torch
import transformers

from language_models import sentence, tiny, tokenizer, trained, training
from stock import assert_on, compared

GREEDY = {"do_sample": False, "max_new_tokens": 6}


def prompts(device, side="left"):
    texts = [sentence(seed, length) for seed, length in enumerate((12, 5, 9))]
    return tokenizer()(texts, padding=True, padding_side=side, return_tensors="pt").to(device)


@compared()
def test_a_pipeline_generates_with_real_weights(device, folder):
    chosen = {} if device == "npu" else {"device": "cpu"}
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    pipeline = transformers.pipeline("text-generation", name, dtype=torch.float32, **chosen)
    assert_on(device, pipeline.model)
    return pipeline("The capital of France", return_tensors=True, **GREEDY)[0][
        "generated_token_ids"
    ]


@compared()
def test_generate(device, folder):
    tiny().save_pretrained(folder)
    placement = "auto" if device == "npu" else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=placement)
    assert_on(device, model)
    ways = [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}]
    return [model.generate(**prompts(device), **GREEDY, **way) for way in ways]


def generated_in_batches(model):
    inputs = [tokenizer()(sentence(seed, 4 + 3 * seed)).input_ids for seed in range(3)]
    results = model.generate_batch(
        inputs,
        transformers.GenerationConfig(eos_token_id=-1, **GREEDY),
        transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16),
        progress_bar=False,
    )
    tokens = {tuple(own.prompt_ids): own.generated_tokens for own in results.values()}
    return [tokens[tuple(own)] for own in inputs]


@compared()
def test_continuous_batching(device, folder):
    return generated_in_batches(tiny().to(device))


@compared()
def test_a_float_mask_is_a_bias(device, folder):
    bias = torch.randn(3, 1, 12, 12) + torch.full((12, 12), -torch.inf).triu(1)
    return tiny().to(device)(prompts(device).input_ids, attention_mask=bias.to(device)).logits


@compared()
def test_an_encoder_and_decoder_with_position_biases(device, folder):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval().to(device)
    inputs = prompts(device, "right")
    model(**inputs, labels=inputs.input_ids).loss.backward()
    return [own.grad for own in model.parameters()], model.generate(**inputs, **GREEDY)


def trainer(device, folder, **changes):
    torch.manual_seed(0)
    return transformers.Trainer(
        tiny(),
        transformers.TrainingArguments(**training(device, folder, **changes)),
        transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        [tokenizer()(sentence(seed, 5 + seed % 7)) for seed in range(24)],
    )


@compared()
def test_trainer_saves_and_resumes(device, folder):
    changes = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
    whole = trained(trainer(device, folder, **changes), device)
    resumed = trainer(device, folder, skip_memory_metrics=False, **changes)
    ending = trained(resumed, device, resume_from_checkpoint=str(folder / "checkpoint-2"))
    torch.testing.assert_close(ending, whole, atol=0, rtol=0)
    return whole


@compared(2e-2)
def test_trainer_in_bfloat16(device, folder):
    return trained(trainer(device, folder, bf16=True, gradient_checkpointing=True), device)


WINDOWED = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "head_dim": 8, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 4, "head_dim": 8, "num_local_experts": 4},  # it has sinks
}


def flash_and_eager(kind, device, **changes):
    models = []
    for attention in ("flash_attention_2", "eager"):
        torch.manual_seed(0)
        models.append(tiny(kind, attention, **changes))
    return models[0].to(device), models[1]


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("kind", WINDOWED)
def test_flash_attention_gives_what_eager_attention_does(kind, device):
    def results(model):
        padded = prompts(model.device)
        tokens = padded.input_ids[:1]
        cache = model(tokens[:, :7]).past_key_values
        positions = torch.cat([torch.arange(7), torch.arange(5)])[None].to(model.device)
        packed = model(tokens, position_ids=positions, labels=tokens, use_cache=False)
        packed.loss.backward()
        return [
            model(**padded).logits[padded.attention_mask.bool()],
            model(tokens[:, 7:], past_key_values=cache).logits,
            packed.logits,
            model.generate(**padded, **GREEDY),
            model.generate(tokens, **GREEDY),
            *(own.grad for own in model.parameters()),
        ]

    flash, eager = flash_and_eager(kind, device, **WINDOWED[kind])
    torch.testing.assert_close(
        results(flash), results(eager), check_device=False, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_continuous_batching_with_flash_attention(kind):
    flash, eager = flash_and_eager(kind, "npu", **WINDOWED[kind])
    assert generated_in_batches(flash) == generated_in_batches(eager)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_flash_attention_keeps_to_an_encoders_window(device):
    options = {"local_attention": 4, "cls_token_id": 2, "sep_token_id": 3}
    flash, eager = flash_and_eager("modernbert", device, auto=transformers.AutoModel, **options)
    actual = flash(**prompts(device, "right")).last_hidden_state.cpu()
    inputs = prompts("cpu", "right")
    used = inputs.attention_mask.bool()
    torch.testing.assert_close(actual[used], eager(**inputs).last_hidden_state[used])


def test_flash_attention_compiles_whole():
    flash, eager = flash_and_eager("gemma2", "npu", **WINDOWED["gemma2"])
    tokens = prompts("cpu").input_ids[[0, 0]]
    with torch.no_grad():
        actual = torch.compile(flash.half(), fullgraph=True)(tokens.npu()).logits
        torch.testing.assert_close(actual.cpu().float(), eager(tokens).logits, atol=2e-2, rtol=0)
