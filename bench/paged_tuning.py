"""LoRA fine-tuning with peft and transformers' Trainer. Each run needs a new process."""

import hashlib
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from checkpoints import weight_files, write_tiny_twin
from footprint import Footprint
from jobs import Tokens
from rows import quiet_transformers

RANK = 8


@dataclass(frozen=True)
class Course:
    """One step for each text. A run resumes from the last checkpoint in `folder`, if any."""

    texts: tuple[Tokens, ...]
    folder: Path
    last_step: int  # which this run saves after, and stops


@dataclass
class Tuning:
    seconds: list[float]  # of each step in this run
    losses: list[float]  # of all steps so far
    digest: str  # of the adapters and the optimiser's state
    peak: int = 0


def _digest(trainer: Any) -> str:
    adapters = [own for own in trainer.model.parameters() if own.requires_grad]
    digest = hashlib.sha256()
    for tensor in tree_leaves(
        [(own, sorted(trainer.optimizer.state[own].items())) for own in adapters]
    ):
        if isinstance(tensor, torch.Tensor):
            digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def _timer(seconds: list[float], last_step: int) -> Any:
    def now() -> float:
        torch.accelerator.synchronize()
        return time.perf_counter()

    def on_step_begin(self: Any, *_: Any, **__: Any) -> None:
        self.start = now()

    def on_step_end(self: Any, _: Any, state: Any, control: Any, **__: Any) -> None:
        seconds.append(now() - self.start)
        control.should_save = control.should_training_stop = state.global_step == last_step

    methods = {"on_step_begin": on_step_begin, "on_step_end": on_step_end}
    return type("Timer", (quiet_transformers().TrainerCallback,), methods)()


def _train(checkpoint: Path, course: Course) -> Tuning:
    library = quiet_transformers()
    import peft

    library.set_seed(0)
    load = library.AutoModelForCausalLM.from_pretrained
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", r=RANK, target_modules="all-linear", lora_dropout=0.05
    )
    model = peft.get_peft_model(load(checkpoint, dtype=torch.bfloat16, device_map="npu"), adapters)
    arguments = library.TrainingArguments(
        str(course.folder),
        max_steps=len(course.texts),
        per_device_train_batch_size=1,
        learning_rate=2e-4,
        activation_checkpointing=True,
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
    )
    seconds: list[float] = []
    trainer = library.Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": list(own), "labels": list(own)} for own in course.texts],
        callbacks=[_timer(seconds, course.last_step)],
    )
    trainer.remove_callback(library.PrinterCallback)
    trainer.train(resume_from_checkpoint=any(course.folder.glob("checkpoint-*")))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Tuning(seconds, losses, _digest(trainer))


def tune(checkpoint: Path, budget: int | None, course: Course) -> Tuning:
    from torch_cairn.npu import placement

    placement.configure(ram=budget)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        tiny, texts = Path(folder, "tiny"), (course.texts[0][:8],) * 2
        write_tiny_twin(checkpoint, tiny)
        for step in (1, 2):
            _train(tiny, Course(texts, Path(folder, "run"), step))
    footprint = Footprint(weight_files(checkpoint))
    result = _train(checkpoint, course)
    result.peak = footprint.peak()
    return result
