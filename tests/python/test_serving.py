"""Serving code for an Ascend card gives transformers' tokens."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import llama_server
import torch_npu
from support import no_host_calls

PROMPTS = (5, 19, 1, 12, 30, 8, 3)
NEW_TOKENS = (9, 4, 14, 7, 6, 1, 11)


def round_activations(layer, inputs):
    (x,) = inputs
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


def greedy(model, prompt, count):
    """Also gives the least lead of a chosen token's score over the next best."""
    result = model.generate(
        prompt[None],
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(result.logits).topk(2).values
    return result.sequences[0].tolist(), (best[:, 0] - best[:, 1]).min()


def serve(transformers, int8_activations):
    """transformers' model with the same weights, the prompts, and the server's tokens."""
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=48,
        initializer_range=0.15,
        pad_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(9)
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    prompts = [torch.randint(config.vocab_size, (length,)) for length in PROMPTS]
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            codes, scale = llama_server.to_int8(layer.weight)
            layer.weight.copy_(codes * scale[:, None])
            if int8_activations:
                layer.register_forward_pre_hook(round_activations)
    server = llama_server.Server(
        config, model.state_dict(), seats=3, blocks=9, chunk=16, int8_activations=int8_activations
    )
    with no_host_calls():
        served = server.serve([own.tolist() for own in prompts], NEW_TOKENS)
    assert set(server.batch_sizes) == {1, 2, 3}
    return model, prompts, served


def test_a_llama_server_with_int8_weights(transformers):
    model, prompts, served = serve(transformers, int8_activations=False)
    for prompt, count, tokens in zip(prompts, NEW_TOKENS, served, strict=True):
        expected, lead = greedy(model, prompt, count)
        assert lead > 0.02, "rounding could choose another token"
        assert tokens == expected


def test_a_llama_server_with_int8_activations_too(transformers):
    """A last bit can round an activation the other way, which moves the scores a little."""
    model, prompts, served = serve(transformers, int8_activations=True)
    for prompt, count, tokens in zip(prompts, NEW_TOKENS, served, strict=True):
        scores = model(torch.tensor([tokens[:-1]])).logits[0, len(prompt) - 1 :]
        chosen = scores[range(count), tokens[len(prompt) :]]
        torch.testing.assert_close(chosen, scores.amax(1), rtol=0, atol=0.1)


def test_auto_dispatch_capture_gives_each_attention_new_lengths():
    query, cache = torch.randn(1, 2, 1, 16), torch.randn(1, 2, 24, 16)
    own_query, own_cache = query.npu(), cache.npu()
    options = {"num_heads": 2, "input_layout": "BNSD", "scale": 0.25, "actual_seq_lengths_kv": [1]}
    attend, graph = torch_npu.npu_fused_infer_attention_score, torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        first = attend(own_query * 2, own_cache, own_cache, **options)[0]
        out = [torch.empty_like(first), torch.empty(1, device="npu")]
        torch.ops.npu.npu_fused_infer_attention_score.out(
            first + 1, own_cache, own_cache, **options, out=out
        )
    for lengths in ([7], [24, 3], [2]):
        graph.replay()
        graph.update([{"actual_seq_lengths_kv": [length]} for length in lengths])
        keys = [cache[:, :, : lengths[i]] for i in (0, -1)]
        expected = scaled_dot_product_attention(query * 2, keys[0], keys[0]) + 1
        expected = scaled_dot_product_attention(expected, keys[1], keys[1])
        torch.testing.assert_close(out[0].cpu(), expected)
    with pytest.raises(RuntimeError, match="there are 2 operators"):
        graph.update([{}] * 3)
    with pytest.raises(RuntimeError, match="argument named 'lengths'"):
        graph.update([{"lengths": [1]}])
    with pytest.raises(RuntimeError, match="heads"):
        graph.update([{"actual_seq_lengths_kv": [1, 2, 3], "num_heads": 3}])
    graph.update([{"actual_seq_lengths_kv": [1]}])
    graph.replay()
    torch.testing.assert_close(out[0].cpu(), cache[:, :, :1])


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("how", ["on a side stream", "compiled"])
def test_auto_dispatch_capture_finds_an_attention_anywhere(how):
    query, cache = torch.randn(1, 2, 1, 16), torch.randn(1, 2, 24, 16)
    own_query, own_cache = query.npu(), cache.npu()
    options = {"num_heads": 2, "input_layout": "BNSD", "scale": 0.25, "actual_seq_lengths_kv": [1]}
    graph, side = torch.npu.NPUGraph(), torch.npu.Stream()

    def attend():
        score = torch_npu.npu_fused_infer_attention_score
        return score(own_query * 2, own_cache, own_cache, **options)[0] + 1

    def forked():
        origin = torch.npu.current_stream()
        side.wait_stream(origin)
        with torch.npu.stream(side):
            result = attend()
        origin.wait_stream(side)
        return result

    step = torch.compile(attend, backend="eager") if how == "compiled" else forked
    step()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        out = step()
    graph.replay()
    graph.update([{"actual_seq_lengths_kv": [7]}])
    keys = cache[:, :, :7]
    torch.testing.assert_close(out.cpu(), scaled_dot_product_attention(query * 2, keys, keys) + 1)


def test_an_update_that_finds_no_op_says_so():
    x, graph = torch.ones(2, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        x += 1
    with pytest.warns(UserWarning, match="changes nothing"):
        graph.update([{"context_lens": [1]}])
