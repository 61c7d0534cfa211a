"""A Llama server as it would be written for an Ascend card, with nothing of Cairn's in it.

It has continuous batching, a paged cache, int8 weights and one captured decoding step.
"""

from collections import deque
from dataclasses import dataclass, field

import torch

import torch_npu

BLOCK = 8


def to_int8(weight):
    """With a scale for each output."""
    scale = weight.abs().amax(1) / 127
    return (weight / scale[:, None]).round().to(torch.int8), scale


class Linear:
    def __init__(self, weights, int8_activations):
        codes, scale = to_int8(torch.cat(weights))
        self.weight = torch_npu.npu_format_cast(codes.npu().t(), 29)
        self.scale, self.int8_activations = scale.npu(), int8_activations

    def __call__(self, x):
        if not self.int8_activations:
            return torch_npu.npu_weight_quant_batchmatmul(x, self.weight, self.scale)
        codes, row_scale = torch_npu.npu_dynamic_quant(x)
        return torch_npu.npu_quant_matmul(
            codes, self.weight, self.scale, pertoken_scale=row_scale, output_dtype=x.dtype
        )


class Layer:
    def __init__(self, weights, config, blocks, int8_activations):
        def linear(*names):
            return Linear([weights[f"{name}_proj.weight"] for name in names], int8_activations)

        self.qkv = linear("self_attn.q", "self_attn.k", "self_attn.v")
        self.out, self.up = linear("self_attn.o"), linear("mlp.gate", "mlp.up")
        self.down = linear("mlp.down")
        self.norms = [
            weights[f"{own}_layernorm.weight"].npu() for own in ("input", "post_attention")
        ]
        shape = blocks, BLOCK, config.num_key_value_heads, config.head_dim
        # A server's cache holds whatever earlier requests left there.
        self.keys, self.values = (torch.full(shape, torch.nan, device="npu") for _ in range(2))


@dataclass(eq=False)
class Request:
    tokens: list
    wanted: int
    blocks: list = field(default_factory=list)
    cached: int = 0

    def slots(self, count):
        positions = range(self.cached, self.cached + count)
        return [self.blocks[own // BLOCK] * BLOCK + own % BLOCK for own in positions]


class Server:
    def __init__(self, config, weights, *, seats, blocks, chunk, int8_activations):
        self.config, self.seats, self.chunk = config, seats, chunk
        self.width = config.max_position_embeddings // BLOCK
        self.free_blocks = deque(torch.randperm(blocks).tolist())
        self.layers = []
        for number in range(config.num_hidden_layers):
            prefix = f"model.layers.{number}."
            own = {name.removeprefix(prefix): weights[name] for name in weights}
            self.layers.append(Layer(own, config, blocks, int8_activations))
        self.embedding = weights["model.embed_tokens.weight"].npu()
        self.norm, self.head = weights["model.norm.weight"].npu(), weights["lm_head.weight"].npu()
        exponents = torch.arange(0, config.head_dim, 2) / -config.head_dim
        positions = torch.arange(config.max_position_embeddings)
        angles = torch.outer(positions, config.rope_parameters["rope_theta"] ** exponents)
        self.rotary = torch.cat([angles.cos(), angles.sin()], 1).npu()
        self.mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
        self.batch_sizes = []
        self.capture()

    def forward(self, tokens, positions, slots, attend):
        config = self.config
        heads, groups = config.num_attention_heads, config.num_key_value_heads
        width, epsilon = config.head_dim, config.rms_norm_eps
        residual, x = self.embedding[tokens], None
        for layer in self.layers:
            if x is None:
                x = torch_npu.npu_rms_norm(residual, layer.norms[0], epsilon)[0]
            else:
                x, _, residual = torch_npu.npu_add_rms_norm(x, residual, layer.norms[0], epsilon)
            parts = layer.qkv(x).split([heads * width, groups * width, groups * width], 1)
            query, key, value = (own.contiguous() for own in parts)
            torch_npu._npu_rotary_embedding(positions, query, key, width, self.rotary, True)
            key, value = key.view(-1, groups, width), value.view(-1, groups, width)
            torch_npu._npu_reshape_and_cache(key, value, layer.keys, layer.values, slots)
            x = layer.out(attend(layer, query.view(-1, heads, width)).flatten(1))
            x, _, residual = torch_npu.npu_add_rms_norm(x, residual, layer.norms[1], epsilon)
            x = layer.down(torch_npu.npu_swiglu(layer.up(x)))
        x = torch_npu.npu_add_rms_norm(x, residual, self.norm, epsilon)[0]
        return (x @ self.head.t()).argmax(1)

    def decode_attention(self, layer, query, out, lengths):
        torch_npu._npu_paged_attention(
            query=query,
            key_cache=layer.keys,
            value_cache=layer.values,
            num_kv_heads=self.config.num_key_value_heads,
            num_heads=self.config.num_attention_heads,
            scale_value=self.config.head_dim**-0.5,
            block_table=self.table,
            context_lens=torch.tensor(lengths, dtype=torch.int32),
            out=out,
        )

    def capture(self):
        self.inputs = torch.zeros(2, self.seats, dtype=torch.int64, device="npu")
        self.slots = torch.full((self.seats,), -1, dtype=torch.int32, device="npu")
        self.table = torch.zeros(self.seats, self.width, dtype=torch.int32, device="npu")
        self.graph, self.updating, self.groups = torch.npu.NPUGraph(), torch.npu.Stream(), []

        def attend(layer, query):
            stream, event = torch.npu.current_stream(), torch.npu.ExternalEvent()
            out = torch.empty_like(query)
            event.wait(stream)
            event.reset(stream)
            torch.npu.graph_task_group_begin(stream)
            self.decode_attention(layer, query, out, [0] * self.seats)
            self.groups.append((torch.npu.graph_task_group_end(stream), event, layer, query, out))
            return out

        with torch.npu.graph(self.graph):
            self.chosen = self.forward(*self.inputs, self.slots, attend)

    def block_table(self, requests, rows):
        table = torch.zeros(rows, self.width, dtype=torch.int32)
        for row, own in enumerate(requests):
            table[row, : len(own.blocks)] = torch.tensor(own.blocks)
        return table

    def decode(self, requests):
        padding = self.seats - len(requests)
        inputs = [(own.tokens[-1], own.cached) for own in requests] + [(0, 0)] * padding
        self.inputs.copy_(torch.tensor(inputs).t())
        self.slots.copy_(torch.tensor([own.slots(1)[0] for own in requests] + [-1] * padding))
        self.table.copy_(self.block_table(requests, self.seats))
        self.graph.replay()
        lengths = [own.cached + 1 for own in requests] + [0] * padding
        with torch.npu.stream(self.updating):
            for handle, event, *arguments in self.groups:
                torch.npu.graph_task_update_begin(self.updating, handle)
                self.decode_attention(*arguments, lengths)
                torch.npu.graph_task_update_end(self.updating)
                event.record(self.updating)
        self.batch_sizes.append(len(requests))
        for own, token in zip(requests, self.chosen.tolist(), strict=False):
            own.cached += 1
            own.tokens.append(token)

    def prefill(self, requests):
        """The next chunk of each prompt, in one batch."""
        counts = [min(self.chunk, len(own.tokens) - own.cached) for own in requests]
        tokens, positions, slots, ends = [], [], [], []
        for own, count in zip(requests, counts, strict=True):
            tokens += own.tokens[own.cached :][:count]
            positions += range(own.cached, own.cached + count)
            slots += own.slots(count)
            ends.append(len(tokens))
            own.cached += count
        table = self.block_table(requests, len(requests)).npu()

        def attend(layer, query):
            return torch_npu.npu_fused_infer_attention_score(
                query,
                layer.keys.flatten(2),
                layer.values.flatten(2),
                atten_mask=self.mask,
                block_table=table,
                block_size=BLOCK,
                input_layout="TND",
                actual_seq_lengths=ends,
                actual_seq_lengths_kv=[own.cached for own in requests],
                num_heads=self.config.num_attention_heads,
                num_key_value_heads=self.config.num_key_value_heads,
                scale=self.config.head_dim**-0.5,
                sparse_mode=3,
            )[0]

        slots = torch.tensor(slots, dtype=torch.int32).npu()
        chosen = self.forward(*torch.tensor([tokens, positions]).npu(), slots, attend).tolist()
        for own, end in zip(requests, ends, strict=True):
            if own.cached == len(own.tokens):
                own.tokens.append(chosen[end - 1])

    def admit(self, waiting, running):
        while waiting and len(running) < self.seats:
            needed = -(-waiting[0].wanted // BLOCK)
            if needed > len(self.free_blocks):
                return
            waiting[0].blocks = [self.free_blocks.popleft() for _ in range(needed)]
            running.append(waiting.popleft())

    @torch.inference_mode()
    def serve(self, prompts, new_tokens):
        """A request joins as soon as there are a seat and blocks for it."""
        pairs = zip(prompts, new_tokens, strict=True)
        requests = [Request(list(prompt), len(prompt) + count) for prompt, count in pairs]
        waiting, running = deque(requests), []
        while waiting or running:
            self.admit(waiting, running)
            decoding = [own for own in running if own.cached == len(own.tokens) - 1 > 0]
            if reading := [own for own in running if own not in decoding]:
                self.prefill(reading)
            if decoding:
                self.decode(decoding)
            for own in [own for own in running if len(own.tokens) == own.wanted]:
                running.remove(own)
                self.free_blocks += own.blocks
        return [own.tokens for own in requests]
