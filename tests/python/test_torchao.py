"""torchao's tensors and torch_npu's quantised ops, against their formulas in float64."""

import copy
import gc

import pytest
import torch
from torch import nn
from torchao import quantization as ao

import torch_cairn
import torch_npu
from support import assert_same_bits, captured, counting, no_host_calls, on_npu

ROWS, COLUMNS = 72, 256
QUIET = {"set_inductor_config": False}  # or torchao changes the whole process's settings
INT8 = {
    "rows": ao.Int8WeightOnlyConfig(**QUIET),
    "tensor": ao.Int8WeightOnlyConfig(granularity=ao.PerTensor(), **QUIET),
    "groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(64), **QUIET),
    "dynamic": ao.Int8DynamicActivationInt8WeightConfig(**QUIET),
    "asymmetric": ao.Int8DynamicActivationInt8WeightConfig(ao.MappingType.ASYMMETRIC, **QUIET),
    "intx rows": ao.IntxWeightOnlyConfig(mapping_type=ao.MappingType.ASYMMETRIC),
    "intx 4 bits": ao.Int8DynamicActivationIntxWeightConfig(
        torch.int4, weight_mapping_type=ao.MappingType.ASYMMETRIC
    ),
}
INT4 = ao.Int4WeightOnlyConfig(group_size=64, int4_packing_format="plain_int32", **QUIET)
CONFIGS = INT8 | {"int4": INT4}


def error(actual, expected):
    return (actual.cpu().double() - expected.double()).norm() / expected.double().norm()


def quantized(config, dtype=torch.bfloat16, device="npu", shape=(COLUMNS, ROWS)):
    layer = nn.Linear(*shape, dtype=dtype, device=device)
    nn.init.normal_(layer.weight, 0.02, 0.05)  # off centre, so that zero points matter
    ao.quantize_(layer, config)
    return layer.requires_grad_(False)


def activations(*rows, dtype=torch.bfloat16):
    return torch.randn(*rows, COLUMNS, dtype=dtype, device="npu")


def unpacked(words):
    nibbles = words.cpu()[..., None] >> torch.arange(0, 32, 4) & 15
    return ((nibbles ^ 8) - 8).flatten(-2)


def values_of(weight):
    if isinstance(weight, ao.Int4PlainInt32Tensor):
        scale, zero = (
            own.cpu().double().t()[..., None] for own in (weight.scale, weight.zero_point)
        )
        return ((unpacked(weight.qdata).view(*scale.shape[:2], -1) - zero) * scale).flatten(1)
    return weight.cpu().dequantize().double()


@pytest.mark.parametrize("moved_after", [False, True])
@pytest.mark.parametrize("name", INT8)
def test_int8_gives_what_torchao_gives_on_the_cpu(name, moved_after):
    layer = quantized(INT8[name], torch.float32, "cpu" if moved_after else "npu").npu()
    x = activations(2, 3, dtype=torch.float32)
    with no_host_calls():
        y = layer(x)
    is_packed = name in ("groups", "intx 4 bits")
    assert error(y, copy.deepcopy(layer).cpu()(x.cpu())) < (0.01 if is_packed else 1e-4)


def test_an_outlier_does_not_cost_the_other_activations():
    layer, x = quantized(INT8["rows"], torch.float32), activations(2, dtype=torch.float32)
    layer.weight.qdata[:, 7], x[0, 7], x[1] = 0, 300, 0
    assert (
        error(layer(x), x.cpu().double() @ values_of(layer.weight).t() + layer.bias.cpu()) < 0.005
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_int4_is_near_the_float_layer(dtype):
    dense, x = nn.Linear(COLUMNS, ROWS, dtype=dtype, device="npu"), activations(5, dtype=dtype)
    nn.init.normal_(dense.weight, 0.02, 0.05)
    layer = copy.deepcopy(dense)
    ao.quantize_(layer, INT4)
    with no_host_calls(), torch.inference_mode():
        y = layer(x)
    assert y.dtype == dtype
    assert error(y, x.cpu().double() @ values_of(layer.weight).t() + layer.bias.cpu()) < 0.01
    assert error(y, dense(x).cpu()) < 0.12


@pytest.mark.parametrize("name", CONFIGS)
def test_a_call_takes_less_memory_than_the_weight(name):
    layer = quantized(CONFIGS[name], shape=(COLUMNS, 1024))
    x = activations(1)
    layer(x)
    torch.npu.reset_peak_memory_stats()
    layer(x)
    assert torch.npu.max_memory_allocated() - torch.npu.memory_allocated() < 1024 * COLUMNS // 4


@pytest.mark.parametrize("name", CONFIGS)
def test_no_rows_give_no_results(name):
    assert quantized(CONFIGS[name])(activations(2, 0)).shape == (2, 0, ROWS)


def test_a_packed_copy_is_made_under_the_smallest_budget(placement):
    layer, x = quantized(INT8["groups"], shape=(4096, 2304)), torch.randn(3, 4096).bfloat16().npu()
    expected = copy.deepcopy(layer)(x).cpu()
    placement.configure("16M")
    assert_same_bits(layer(x), expected)


@pytest.mark.parametrize("name", ["rows", "int4"])
def test_the_input_has_its_gradient(name):
    layer, x = quantized(CONFIGS[name]), activations(5).requires_grad_()
    with torch.inference_mode():
        layer(x)
    pull = torch.randn(5, ROWS, dtype=torch.bfloat16)
    layer(x).backward(pull.npu())
    assert error(x.grad, pull.double() @ values_of(layer.weight)) < 0.01


@pytest.mark.parametrize("name", ["rows", "groups", "intx 4 bits"])
def test_an_embedding_gives_its_rows(name):
    weight, ids = quantized(INT8[name], torch.float32).weight, torch.tensor([[5, 0], [71, 5]])
    rows = nn.functional.embedding(ids.npu(), weight)
    assert_same_bits(rows, values_of(weight)[ids].float())


@pytest.mark.parametrize("warms_up", [False, True])
@pytest.mark.parametrize("name", ["rows", "asymmetric", "groups", "int4"])
def test_a_graph_and_a_call_follow_new_weights(name, warms_up):
    layer, other, x = quantized(CONFIGS[name]), quantized(CONFIGS[name]), activations(3)
    first = layer(x) if warms_up else copy.deepcopy(layer)(x)
    graph, y = captured(layer, x)
    graph.replay()
    assert_same_bits(y, first)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_same_bits([y, layer(x)], [other(x)] * 2)


def write_by_replay(target, source):
    graph, _ = captured(target.copy_, source)
    return graph.replay


def write_by_compiled(target, source):
    plans = torch_cairn._C.Plans(lambda a, b: (a.copy_(b),), False, 0)
    plans.run(target.clone(), source)
    return lambda: plans.run(target, source)


WRITES = {
    "op": lambda target, source: lambda: target.data.copy_(source),
    "tiny op": lambda target, source: lambda: target.data[0, :2].copy_(source[0, :2]),
    "host": lambda target, source: lambda: target.data.copy_(source.cpu()),
    "replay": write_by_replay,
    "compiled": write_by_compiled,
}


@pytest.mark.parametrize("part", ["qdata", "scale", "zero_point"])
@pytest.mark.parametrize("way", WRITES)
def test_any_write_reaches_the_packed_copy(way, part):
    layer, x = quantized(INT4), activations(3)
    target = getattr(layer.weight, part)
    write = WRITES[way](target, target * 2 + 1)
    before = layer(x).cpu()
    write()
    assert_same_bits(layer(x), copy.deepcopy(layer)(x))
    assert not torch.equal(layer(x).cpu(), before)


def test_a_graph_that_writes_the_weight_sees_that():
    layer, x = quantized(INT4), activations(3)
    twin = copy.deepcopy(layer)

    def step(own):
        before = own(x)
        own.weight.scale.data.mul_(2)
        return before, own(x)

    layer(x)
    graph, results = captured(step, layer)
    for _ in range(2):
        graph.replay()
        assert_same_bits(results, step(twin))


def test_the_packed_copy_is_made_once_and_freed_with_the_weight():
    x = activations(1)
    gc.collect()
    before = torch.npu.memory_allocated()
    layer = quantized(INT4)
    layer(x)
    with counting() as moved:
        layer(x)
    assert moved["launches"] <= 2  # the activations' rounding, and the product
    del layer
    gc.collect()
    assert torch.npu.memory_allocated() == before


def test_compiled_layers_follow_new_weights(fresh_dynamo):
    def layers():
        names = ("rows", "dynamic", "int4")
        return nn.ModuleList(quantized(CONFIGS[name]) for name in names)

    model, other, x = layers(), layers(), activations(3)
    compiled = torch.compile(lambda x: [own(x) for own in model], fullgraph=True)
    for _ in range(2):
        for y, layer in zip(compiled(x), model, strict=True):
            assert error(y, layer(x).cpu()) < 0.01
        model.load_state_dict(other.state_dict())
    compiled(x)
    with counting() as kept:
        compiled(x)
    model[2].weight.scale.add_(0)
    with counting() as remade:
        compiled(x)
    assert kept["launches"] < remade["launches"]


def test_an_optimised_model_uses_the_packed_copy_and_follows_new_weights():
    model, x = torch_cairn.optimize(nn.Sequential(quantized(INT4))), activations(3)
    for assign in (False, True, False):
        other = nn.Sequential(quantized(INT4))
        model.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        for _ in range(4):
            assert_same_bits(model(x), other(x))
        with counting() as moved:
            model(x)
        assert moved["launches"] <= 2


@pytest.mark.parametrize("name", ["rows", "dynamic", "int4"])
def test_transformers_quantises_saves_and_loads(transformers, tmp_path, name):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=90, **sizes)
    dense, ids = transformers.LlamaForCausalLM(config).bfloat16(), torch.randint(90, (1, 6))
    dense.save_pretrained(tmp_path / "dense")
    load = transformers.AutoModelForCausalLM.from_pretrained
    options = {"quantization_config": transformers.TorchAoConfig(CONFIGS[name])}
    model = load(tmp_path / "dense", device_map="npu", **options)
    logits = model(ids.npu()).logits
    assert error(logits, dense(ids).logits) < (0.2 if name == "int4" else 0.04)
    model.save_pretrained(tmp_path / "quantized")
    assert_same_bits(load(tmp_path / "quantized", device_map="npu")(ids.npu()).logits, logits)


def test_int4pack_puts_the_first_value_in_the_lowest_bits():
    values = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 0, -1, -8, 0, 0, 0, 0, 0, -2]], dtype=torch.int32)
    words = torch.ops.npu.npu_convert_weight_to_int4pack(values.npu())
    assert words.tolist() == [[0x07654321, 0xE000008F - 2**32]]


@pytest.mark.parametrize("scales", [(1,), (ROWS,), (1, ROWS), (3, ROWS)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_weight_quant_batchmatmul_follows_its_formula(bits, transposed, scales):
    depth, group, limit = 168, 64, 1 << bits - 1  # the last group is short
    x, bias = torch.randn(5, depth).bfloat16(), torch.randn(1, ROWS)
    values = torch.randint(-limit, limit, (depth, ROWS), dtype=torch.int32)
    scale, offset = (torch.rand(scales) / limit).bfloat16(), (3 * torch.randn(scales)).bfloat16()
    weight = (values.t().contiguous() if transposed else values).npu()
    weight = torch_npu.npu_convert_weight_to_int4pack(weight) if bits == 4 else weight.char()
    weight = weight.t() if transposed else weight

    def spread(factor):
        return factor.double().repeat_interleave(group, 0)[:depth] if scales[0] == 3 else factor

    for own in (offset, None):
        arguments = on_npu((x, weight.cpu(), scale, own, None, None, bias))
        with no_host_calls():
            y = torch_npu.npu_weight_quant_batchmatmul(*arguments, group)
        dense = (values.double() + (0 if own is None else spread(own))) * spread(scale)
        assert y.dtype == x.dtype
        assert error(y, x.double() @ dense + bias) < 0.01


def test_quant_scale_gives_saturated_int8():
    x, weight = torch.randn(5, 40).half(), torch.randint(-8, 8, (40, 24), dtype=torch.int8)
    scale, out_scale, out_offset = torch.ones(1).half(), 4 * torch.rand(24), torch.randn(24)
    y = torch.ops.npu.npu_weight_quant_batchmatmul(
        *on_npu((x, weight, scale, None, out_scale, out_offset))
    )
    expected = (x.double() @ weight.double() * out_scale + out_offset).clamp(-128, 127)
    assert y.dtype == torch.int8
    assert (y.cpu() - expected).abs().max() < 0.52


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"antiquant_group_size": 48}, "antiquant_group_size is 48"),
        ({"antiquant_group_size": 64}, r"antiquant_scale is \(4, 8\); expected \(2, 8\)"),
        ({"antiquant_offset": torch.ones(8)}, r"antiquant_offset is \(8,\); expected \(4, 8\)"),
        ({"antiquant_scale": torch.ones(4, 8).long()}, "float antiquant_scale, not torch.int64"),
        ({"weight": torch.ones(16, 8).char()}, r"not \(2, 128\) and \(16, 8\)"),
        ({"weight": torch.ones(128, 8)}, "int8 or int32 weight"),
        ({"quant_offset": torch.ones(8)}, "needs a quant_scale"),
        ({"bias": torch.ones(7)}, r"bias is \(7,\)"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    good = {"x": torch.ones(2, 128), "weight": torch.ones(128, 8).char()}
    good |= {"antiquant_scale": torch.ones(4, 8), "antiquant_group_size": 32}
    with pytest.raises(RuntimeError, match=message):
        torch_npu.npu_weight_quant_batchmatmul(**on_npu(good | changes))


@pytest.mark.parametrize(
    ("values", "message"), [(torch.arange(1, 9), r"not 1\.\.8"), (torch.arange(4), "multiple of 8")]
)
def test_int4pack_refuses_what_does_not_fit(values, message):
    with pytest.raises(RuntimeError, match=message):
        torch_npu.npu_convert_weight_to_int4pack(values[None].int().npu())
