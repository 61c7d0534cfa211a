"""`python -m torch_cairn chat`, and the demo with a model, on a tiny model in a folder."""

import io
import re
import shutil
import signal
import sys

import gguf
import pytest
import torch

import torch_cairn
from torch_cairn.__main__ import main

END = 256  # the tokens before it are bytes
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
CONTEXT = 96

pytestmark = pytest.mark.filterwarnings("error:torch_cairn.optimize")


@pytest.fixture(scope="module")
def tokenizer(transformers):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    core = Tokenizer(models.BPE({text: byte for byte, text in bytes_to_unicode().items()}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="module")
def save(transformers, tokenizer, tmp_path_factory):
    def save(says=b"abcdefghijklmnopqrstuvwxyz", kind="Llama", **options):
        """A model that only says the given bytes, chosen by all that it has read."""
        torch.manual_seed(0)
        config = getattr(transformers, f"{kind}Config")(
            vocab_size=END + 1,
            hidden_size=64,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=CONTEXT,
            initializer_range=0.2,
            eos_token_id=END,
            **options,
        )
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model.generation_config.suppress_tokens = sorted(set(range(END + 1)) - set(says))
        folder = tmp_path_factory.mktemp("model")
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder, model

    return save


@pytest.fixture(scope="module")
def saved(save):
    return save()


@pytest.fixture
def command(monkeypatch, capsys):
    def command(*arguments, typed=""):
        data = typed if isinstance(typed, bytes) else typed.encode()
        monkeypatch.setattr(sys, "argv", ["torch_cairn", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))
        capsys.readouterr()
        main()
        return capsys.readouterr()

    return command


@pytest.fixture
def calls(transformers, monkeypatch):
    """Each generate()'s prompt, and how much of it was cached."""
    seen, generate = [], transformers.GenerationMixin.generate

    def record(self, inputs, **options):
        if "cache" in options:
            seen.append((inputs[0].tolist(), int(options["cache"].get_seq_length())))
        return generate(self, inputs, **options)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", record)
    return seen


def prompt_of(*texts):
    turns = [[*f"{'ua'[i % 2]}:{text}".encode(), END] for i, text in enumerate(texts)]
    return [token for turn in turns for token in turn] + list(b"a:")


def answer_to(model, prompt, tokens):
    """On the CPU, from an empty cache."""
    out = model.generate(torch.tensor([prompt]), max_new_tokens=tokens, pad_token_id=END)
    return bytes(out[0, len(prompt) :].tolist()).decode(errors="replace")


def answers_to(model, messages, tokens):
    history = []
    for message in messages:
        history += [message, answer_to(model, prompt_of(*history, message), tokens)]
    return history[1::2]


def test_each_line_is_answered_from_the_whole_history(command, saved):
    folder, model = saved
    result = command("chat", folder, "--tokens", 6, typed="hello\n\n  \nçà 世界 🪨\nbye")
    assert result.out.splitlines() == answers_to(model, ["hello", "çà 世界 🪨", "bye"], 6)
    assert result.err.count("the 6 tokens that --tokens allows") == 3


def test_only_what_is_new_is_read(command, saved, calls):
    command("chat", saved[0], "--tokens", 6, typed="one\ntwo\nthree\n")
    first, second, _ = (len(prompt) for prompt, _ in calls)
    assert [cached for _, cached in calls] == [0, first + 5, second + 5]


@pytest.mark.parametrize("options", [{}, {"kind": "Mistral", "sliding_window": 8}], ids=str)
def test_an_answer_that_is_tokenised_differently_is_read_again(command, save, calls, options):
    """Bytes that make no whole character come back in the history as U+FFFD."""
    folder, model = save(says=[*b"abc", 0xC3, 0xE4, 0xA9, 0xB8], **options)
    result = command("chat", folder, "--tokens", 8, typed="one\ntwo\nsix\n")
    assert result.out.splitlines() == answers_to(model, ["one", "two", "six"], 8)
    assert "\ufffd" in result.out.splitlines()[0]
    assert (calls[1][1] == 0) == bool(options)


def test_input_that_is_not_utf8_is_replaced(command, saved, calls):
    command("chat", saved[0], "--tokens", 1, typed=b"caf\xe9\n")
    assert calls[0][0] == prompt_of("caf\ufffd")


def test_the_oldest_messages_make_room(command, saved, calls):
    folder, model = saved
    messages = [f"message {number}" for number in range(5)]
    result = command("chat", folder, "--tokens", 8, typed="\n".join(messages))
    answers = result.out.splitlines()
    assert answers == [answer_to(model, prompt, 8) for prompt, _ in calls]
    assert calls[4][0] == prompt_of(messages[3], answers[3], messages[4])
    assert result.err.count("To fit 96 tokens, the oldest 6 messages are forgotten") == 1


def test_a_message_past_the_context_is_refused_and_the_history_kept(command, saved):
    folder, model = saved
    result = command("chat", folder, "--tokens", 4, typed=f"one\n{'x' * CONTEXT}\ntwo\n")
    assert result.out.splitlines() == answers_to(model, ["one", "two"], 4)
    assert "takes 101 tokens, which leaves none of the model's 96" in result.err


def test_an_answer_ends_with_the_context(command, saved):
    result = command("chat", saved[0], typed="x" * (CONTEXT - 8))
    assert re.fullmatch(r"[a-z]{3}\n", result.out)
    assert "the 3 tokens that the model's context allows" in result.err


def test_ctrl_c_stops_one_answer(command, saved, transformers, monkeypatch):
    folder, model = saved
    show, shown = transformers.TextStreamer.on_finalized_text, []

    def press_at_the_third(self, text, **options):
        show(self, text, **options)
        shown.append(text)
        if len(shown) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(transformers.TextStreamer, "on_finalized_text", press_at_the_third)
    handler = signal.getsignal(signal.SIGINT)
    first, second = command("chat", folder, "--tokens", 12, typed="one\ntwo\n").out.splitlines()
    assert 3 <= len(first) <= 5
    assert first == answer_to(model, prompt_of("one"), len(first))
    assert second == answer_to(model, prompt_of("one", first, "two"), 12)
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_terminal_is_prompted_until_the_end_of_input(command, saved, monkeypatch):
    folder, model = saved

    class Terminal(io.TextIOWrapper):
        def isatty(self):
            return True

    monkeypatch.setattr(io, "TextIOWrapper", Terminal)
    result = command("chat", folder, "--tokens", 4, typed="one\n")
    assert result.out == f"\n> {answers_to(model, ['one'], 4)[0]}\n\n> \n"


def test_chat_quantizes(command, save):
    folder, model = save()
    exact = answers_to(model, ["one", "two"], 8)
    quantized = answers_to(torch_cairn.quantize(model, "int4"), ["one", "two"], 8)
    result = command("chat", folder, "--quantize", "int4", "--tokens", 8, typed="one\ntwo\n")
    assert result.out.splitlines() == quantized != exact


def write_gguf(path, model, tokenizer, kind=gguf.GGMLQuantizationType.F32):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*tokenizer.convert_ids_to_tokens(range(END + 1)), "zz"])
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * END + [gguf.TokenType.CONTROL, gguf.TokenType.NORMAL]
    )
    writer.add_token_merges(["z z"])
    writer.add_eos_token_id(END)
    writer.add_chat_template(TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    model.resize_token_embeddings(END + 2, mean_resizing=False)
    for name, weight in model.state_dict().items():
        own = kind if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weight.numpy(), own)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("flags", [[], ["--quantize", "int4"]], ids=str)
def test_chat_reads_a_gguf_file(command, save, tokenizer, transformers, tmp_path, flags):
    folder, model = tmp_path, save()[1]
    write_gguf(folder / "tiny.gguf", model, tokenizer)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, gguf_file="tiny.gguf")
    if flags:
        torch_cairn.quantize(model, "int4")
    result = command("chat", folder / "tiny.gguf", *flags, "--tokens", 8, typed="one\n")
    assert result.out == answer_to(model, prompt_of("one"), 8) + "\n"


def test_a_gguf_file_is_not_quantized_twice(command, save, tokenizer, tmp_path):
    write_gguf(tmp_path / "tiny.gguf", save()[1], tokenizer, gguf.GGMLQuantizationType.Q8_0)
    with pytest.raises(SystemExit, match="gguf is already quantised, and needs no --quantize"):
        command("chat", tmp_path / "tiny.gguf", "--quantize", "int4")


def test_a_model_with_no_chat_template_is_refused(command, save):
    folder, _ = save()
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(SystemExit, match=f"chat: {folder} has no chat template.*demo --model"):
        command("chat", folder)


@pytest.mark.parametrize(("name", "kind"), [("absent", "folder"), ("absent.gguf", "file")])
def test_a_missing_model_is_named(command, tmp_path, name, kind):
    with pytest.raises(SystemExit, match=f"chat: there is no {kind} {tmp_path / name}"):
        command("chat", tmp_path / name)


def test_the_demo_sets_a_quantized_model_beside_the_cpus(command, saved):
    folder, model = saved
    job = "--prompt", "A cairn", "--tokens", 4
    out = command("demo", "--model", folder, "--quantize", "int8", *job).out
    assert f"On cpu in float32:\n\nA cairn{answer_to(model, list(b'A cairn'), 4)}\n" in out
    assert re.search(r"On npu in int8:\n\nA cairn[a-z]{4}\n", out)
    assert re.search(r"cpu +npu int8\ntokens/s( +[\d.]+){2}\nspeed-up +1.00x", out)
    values = model.num_parameters() / 2**20
    assert out.endswith(f"weights, MiB  {4 * values:10.1f}{values * 8.5 / 8:10.1f}\n")


@pytest.fixture
def hub_cache(transformers, monkeypatch, tmp_path):
    """The demo's model's folder in an empty cache, with the hub out of reach."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    yield tmp_path / "models--HuggingFaceTB--SmolLM2-135M-Instruct"
    transformers.logging.enable_progress_bar()


def test_the_demo_answers_with_a_cached_model_and_no_network(command, saved, hub_cache):
    folder, model = saved
    shutil.copytree(folder, hub_cache / "snapshots" / ("0" * 40))
    (hub_cache / "refs").mkdir()
    (hub_cache / "refs/main").write_text("0" * 40)
    out = command("demo", "--prompt", "why", "--tokens", 6).out
    expected = answer_to(model, prompt_of("why"), 6)
    assert f"CPU device ---\n{expected}\n\n--- Cairn ---\n{expected}\n" in out
    assert re.search(
        r"in 4 bits ---\n[a-z]{6}\n\n +cpu +npu +npu int4\ntokens/s( +[\d.]+){3}\n", out
    )
    values = model.num_parameters() / 2**20
    assert "weights, MiB  " + f"{4 * values:10.1f}" * 2 + f"{values * 5.5 / 8:10.1f}\n" in out


@pytest.mark.parametrize("reason", ["it cannot be downloaded", "it needs transformers"])
def test_without_its_model_the_demo_says_why_and_trains(command, hub_cache, monkeypatch, reason):
    monkeypatch.setattr("torch_cairn.demo.train.train", lambda text, _: print(text.decode()))
    if "transformers" in reason:
        monkeypatch.setitem(sys.modules, "transformers", None)
    assert re.search(f"but {reason}.*instead.\n\nThe Zen of Python", command("demo").out, re.DOTALL)


def test_the_demo_quantizes_only_a_given_model(command, capsys):
    with pytest.raises(SystemExit):
        command("demo", "--quantize", "int4")
    assert "--quantize needs --model" in capsys.readouterr().err
