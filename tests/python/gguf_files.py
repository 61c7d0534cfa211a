"""Writes tiny GGUF files of random blocks, with llama.cpp's shapes and names."""

import gguf
import numpy as np

WIDTH, HEADS, VOCABULARY, EXPERTS = 256, 4, 50, 3
KEPT = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]
# Where a block's float16 scales lie, and a size for them that keeps weights near 0.05.
SCALES = {
    "Q4_0": ([0], 1e-2),
    "Q4_1": ([0, 2], 5e-3),
    "Q5_0": ([0], 5e-3),
    "Q5_1": ([0, 2], 3e-3),
    "Q8_0": ([0], 6e-4),
    "Q4_K": ([0, 2], 2e-4),
    "Q5_K": ([0, 2], 1e-4),
    "Q6_K": ([208], 4e-5),
    "Q2_K": ([80, 82], 3e-3),
    "Q3_K": ([108], 1e-3),
    "IQ4_NL": ([0], 6e-4),
    "IQ4_XS": ([0], 4e-5),
    "IQ2_XXS": ([0], 1e-3),
    "MXFP4": ([], 0),
}


def random_blocks(random, shape, kind):
    columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random.integers(256, size=(*shape[:-1], shape[-1] // columns, size), dtype=np.uint8)
    places, largest = SCALES[kind]
    for place in places:
        scales = random.uniform(-largest, largest, (*blocks.shape[:-1], 1)).astype(np.float16)
        blocks[..., place : place + 2] = scales.view(np.uint8)
    if kind == "MXFP4":  # an exponent, whose least two give subnormal scales
        blocks[..., 0] = random.choice([0, 1, 2, 118, 119, 120], blocks.shape[:-1])
    return blocks.reshape(*shape[:-1], -1)


def _layer(**shapes):
    return {
        f"blk.0.{name}" + ("" if "." in name else ".weight"): own for name, own in shapes.items()
    }


def _with_biases(shapes):
    biases = {name.replace(".weight", ".bias"): own[:1] for name, own in shapes.items()}
    return shapes | biases


W = WIDTH
_ENDS = {"token_embd.weight": (VOCABULARY, W), "output_norm.weight": (W,)}
_HEAD = {"output.weight": (VOCABULARY, W)}
_NORMS = _layer(attn_norm=(W,), ffn_norm=(W,))
_ATTENTION = _layer(attn_q=(W, W), attn_k=(W // 2, W), attn_v=(W // 2, W), attn_output=(W, W))
_MLP = _layer(ffn_gate=(W, W), ffn_up=(W, W), ffn_down=(W, W))
_QK_NORMS = _layer(attn_q_norm=(W // HEADS,), attn_k_norm=(W // HEADS,))
_FUSED = _with_biases(
    _NORMS
    | _layer(attn_qkv=(3 * W, W), attn_output=(W, W), ffn_up=(4 * W, W), ffn_down=(W, 4 * W))
    | {"output_norm.weight": (W,)}
)
_ROUTED = _layer(
    ffn_gate_inp=(EXPERTS, W),
    ffn_gate_exps=(EXPERTS, W, W),
    ffn_up_exps=(EXPERTS, W, W),
    ffn_down_exps=(EXPERTS, W, W),
)
_T5 = {
    f"{side}.blk.0.{name}.weight": shape
    for side, kinds in (("enc", ["attn"]), ("dec", ["attn", "cross_attn"]))
    for name, shape in (
        *((f"{kind}_{part}", (W, W)) for kind in kinds for part in "qkvo"),
        *((f"{kind}_norm", (W,)) for kind in (*kinds, "ffn")),
        *((f"ffn_{part}", (W, W)) for part in ("gate", "up", "down")),
        ("attn_rel_b", (32, HEADS)),
    )
} | {"enc.output_norm.weight": (W,), "dec.output_norm.weight": (W,)}

SHAPES = {
    "llama": _ENDS | _HEAD | _NORMS | _ATTENTION | _MLP,
    "gemma3": _ENDS
    | _NORMS
    | _ATTENTION
    | _MLP
    | _QK_NORMS
    | _layer(post_attention_norm=(W,), post_ffw_norm=(W,)),
    "gpt2": _ENDS | _FUSED | {"position_embd.weight": (1024, W)},
    "bloom": _ENDS | _FUSED | _with_biases({"token_embd_norm.weight": (W,)}),
    "qwen3moe": _ENDS | _HEAD | _NORMS | _ATTENTION | _QK_NORMS | _ROUTED,
    "t5": {"token_embd.weight": (VOCABULARY, W)} | _T5,
    # Gated DeltaNet, whose value heads llama.cpp reorders: in `ssm_out` those are columns.
    "qwen35moe": _ENDS
    | _ROUTED
    | _layer(
        attn_norm=(W,),
        post_attention_norm=(W,),
        attn_qkv=(2 * 2 * 32 + W, W),
        attn_gate=(W, W),
        ssm_alpha=(4, W),
        ssm_beta=(4, W),
        ssm_conv1d=(2 * 2 * 32 + W, 4),
        ssm_norm=(W // 4,),
        ssm_out=(W, W),
        ffn_gate_inp_shexp=(W,),
        ffn_gate_shexp=(W, W),
        ffn_up_shexp=(W, W),
        ffn_down_shexp=(W, W),
    )
    | {"blk.0.ssm_a": (4,), "blk.0.ssm_dt.bias": (4,)},
}
_SIZES = {
    "block_count": 1,
    "context_length": 64,
    "embedding_length": W,
    "feed_forward_length": W,
    "attention.head_count": HEADS,
    "attention.head_count_kv": HEADS // 2,
    "attention.key_length": W // HEADS,
    "rope.dimension_count": W // HEADS,
    "expert_count": EXPERTS,
    "expert_used_count": 2,
    "expert_feed_forward_length": W,
    "expert_shared_feed_forward_length": W,
    "decoder_start_token_id": 0,
    "full_attention_interval": 4,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": W,
}
_ALWAYS_FLOAT = ("position_embd", "ffn_gate_inp")


def write(path, architecture, type_of, shapes=None):
    """`type_of(name)` gives each matrix's type. Returns the tensors as gguf reads them."""
    random, values = np.random.default_rng(0), {}
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_token_list([f"t{number}" for number in range(VOCABULARY)])
    for key, size in _SIZES.items():
        writer.add_uint32(f"{architecture}.{key}", size)
    writer.add_float32(f"{architecture}.attention.layer_norm_rms_epsilon", 1e-5)
    writer.add_float32(f"{architecture}.rope.freq_base", 1e4)
    writer.add_array(f"{architecture}.rope.dimension_sections", [12, 10, 10, 0])
    for name, shape in (SHAPES[architecture] | (shapes or {})).items():
        is_matrix = len(shape) > 1 and shape[-1] % W == 0
        kind = type_of(name) if is_matrix and not any(o in name for o in _ALWAYS_FLOAT) else "F32"
        if kind in SCALES:
            data = random_blocks(random, shape, kind)
        else:
            mean = 1 if "norm.weight" in name else -1 if name.endswith("ssm_a") else 0
            floats = random.normal(mean, 0.05, shape).astype(np.float32)
            data = gguf.quantize(floats, gguf.GGMLQuantizationType[kind])
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
        values[name] = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
