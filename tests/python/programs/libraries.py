"""Tests of libraries that look for torch_npu, which the other tests hide from them."""

import accelerate
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from support import small_transformer


def sequences(count=32):
    tokens = torch.randint(90, (count, 12), generator=torch.Generator().manual_seed(3))
    return [{"input_ids": row, "labels": row} for row in tokens]


def train(folder, resume=None):
    transformers.set_seed(0)
    model = small_transformer(transformers, "gpt2")
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        bf16=True,
        gradient_checkpointing=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=sequences(8))
    trainer.train(resume)
    return trainer


def test_a_trainer_finds_the_device_and_resumes_with_its_random_numbers(tmp_path):
    whole = train(tmp_path / "whole")
    assert whole.model.device.type == "npu"
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0]
    assert "npu" in torch.load(tmp_path / "whole/checkpoint-3/rng_state.pth", weights_only=False)
    resumed = train(tmp_path / "resumed", str(tmp_path / "whole/checkpoint-3"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["npu", None])
def test_a_pipeline_samples_by_the_seed(device):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(90)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    model = small_transformer(transformers, "llama")
    model.generation_config.eos_token_id = None
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    assert pipeline.model.device.type == "npu"

    def sample(seed):
        transformers.set_seed(seed)
        return pipeline(
            "w5 w6", do_sample=True, top_k=30, top_p=0.9, temperature=0.8, max_new_tokens=10
        )

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_accelerate_trains_on_the_device(precision, tmp_path):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(mixed_precision=precision)
    assert accelerator.device.type == "npu"
    model = small_transformer(transformers, "gpt2")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = torch.utils.data.DataLoader(sequences(4) * 8, batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    losses = []
    for batch in loader:
        loss = model(**batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    accelerator.save_state(tmp_path)
    drawn = torch.rand(3, device="npu")
    accelerator.load_state(tmp_path)
    assert torch.equal(torch.rand(3, device="npu"), drawn)


def test_safetensors_and_automatic_device_maps(tmp_path):
    tensors = {"a": torch.randn(3, 4, device="npu"), "b": torch.arange(5, device="npu").bfloat16()}
    safetensors.torch.save_file(tensors, tmp_path / "file")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "file", "npu:0"), tensors)
    model = small_transformer(transformers, "llama").npu()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_an_automatic_device_map_under_a_budget_goes_beyond_the_machines_memory():
    rows = torch.npu.mem_get_info()[1] // 4096
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, rows, device="meta") for _ in range(3)))
    assert "disk" in accelerate.infer_auto_device_map(model).values()
    torch.npu.placement.configure("64M")
    try:
        assert set(accelerate.infer_auto_device_map(model).values()) == {0}
    finally:
        torch.npu.placement.configure(None)


def test_a_loader_with_workers_pins_its_batches():
    torch.ones(1, device="npu")
    loader = torch.utils.data.DataLoader(range(40), batch_size=8, num_workers=2, pin_memory=True)
    batches = list(loader)
    assert all(batch.is_pinned() for batch in batches)
    assert torch.cat([b.to("npu", non_blocking=True) for b in batches]).tolist() == list(range(40))
