"""A small chat model answers one question on the CPU device, on npu, and on npu in 4 bits."""

import platform
import re
import time
from pathlib import Path
from typing import Any

import torch

import torch_cairn
from torch_cairn._hub.loading import import_transformers, load_model, load_tokenizer
from torch_cairn.demo.decoding import WARM_UP_TOKENS, weight_bytes
from torch_cairn.demo.table import print_comparison, print_row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "model.safetensors",
)
# Each column's title, device and format.
WAYS = {
    "cpu": ("PyTorch's CPU device", None, None),
    "npu": ("Cairn", "npu", None),
    "npu int4": ("Cairn, in 4 bits", "npu", "int4"),
}
HUB_SECONDS = 5  # the hub's own client retries for much longer
ANSWER_SECONDS = 10  # keeps the demo short on a slow or busy machine


class UnavailableError(Exception):
    pass


def fetch() -> str:
    """The model's folder. Once the files are in the hub's cache, it needs no network."""
    try:
        import_transformers()
        import accelerate  # noqa: F401
        import huggingface_hub as hub
    except ImportError as error:
        raise UnavailableError(f"it needs transformers and accelerate ({error})") from error
    paths = [hub.try_to_load_from_cache(MODEL, file) for file in FILES]
    if not all(isinstance(path, str) for path in paths):
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(MODEL, FILES[0]), timeout=HUB_SECONDS)
            print(f"Downloading {MODEL}, 270 MB, once", flush=True)
            paths = [hub.hf_hub_download(MODEL, file) for file in FILES]
        except Exception as error:  # the hub's errors and its HTTP client's have no other base
            raise UnavailableError(f"it cannot be downloaded ({error})") from error
    return str(Path(str(paths[0])).parent)


def _stream(model: Any, tokenizer: Any, inputs: Any, tokens: int) -> float:
    """Prints the answer, and gives its tokens a second from the first token on."""
    streamer = import_transformers().TextStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True
    )
    show, times = streamer.put, []

    def put(value: torch.Tensor) -> None:
        show(value)
        times.append(time.perf_counter())

    streamer.put = put
    options = {**inputs.to(model.device), "do_sample": False}
    model.generate(**options, max_new_tokens=WARM_UP_TOKENS, max_time=ANSWER_SECONDS)
    model.generate(**options, max_new_tokens=tokens, max_time=ANSWER_SECONDS, streamer=streamer)
    _prompt, first, *later = times
    return len(later) / (later[-1] - first) if later else float("nan")


def _describe_machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = names[0] if names else platform.machine()
    text = f"CPU: {name}. Threads: {torch.get_num_threads()}."
    if "AMD" in name:
        text += "\nPyTorch's CPU device is slow on AMD, so Cairn's lead may be less on Intel."
    return text


def answer(folder: str, question: str, tokens: int) -> None:
    import_transformers().logging.disable_progress_bar()  # it would come between the answers
    tokenizer = load_tokenizer(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    print(f"Asking {MODEL}: {question}")
    speeds, sizes = {}, []
    for way, (title, device, quantize) in WAYS.items():
        print(f"\n--- {title} ---", flush=True)
        model = load_model(folder, device, quantize=quantize)
        if device:
            torch_cairn.optimize(model)
        speeds[way] = _stream(model, tokenizer, inputs, tokens)
        sizes.append(weight_bytes(model) / 2**20)
    print_comparison("tokens/s", speeds, speeds)
    print_row("weights, MiB", sizes)
    print(f"\n{_describe_machine()}")
    print("docs/recipes.md has this as a program, and docs/performance.md compares with llama.cpp.")
