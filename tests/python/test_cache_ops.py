"""torch_npu's cache ops against loops over tokens."""

import pytest
import torch

import torch_npu
from support import captured, no_host_calls, on_cpu, on_npu

BLOCKS, BLOCK, HEADS = 3, 4, 2
SLOTS = [[5, -1, 0, 11, -1], [-1] * 5, [-1, 7, 2, 3, 9]]

each_name = pytest.mark.parametrize("names", [torch_npu, torch.ops.npu], ids=["module", "ops"])
each_device = pytest.mark.parametrize("device", ["npu", "cpu"])


def values(*shape, dtype=torch.float16):
    return torch.randint(1, 100, shape).to(dtype)


def tokens_and_caches(is_nz=False, dtype=torch.float16):
    sizes = (32, 16)
    shapes = [
        (BLOCKS, HEADS * n // 16, BLOCK, 16) if is_nz else (BLOCKS, BLOCK, HEADS, n) for n in sizes
    ]
    return [values(*shape, dtype=dtype) for shape in [(5, HEADS, n) for n in sizes] + shapes]


def token_in(cache, slot, is_nz):
    block, offset = divmod(slot, BLOCK)
    return cache[block, :, offset] if is_nz else cache[block, offset]


def written(tokens, cache, slots, is_nz=False):
    cache = cache.clone()
    for token, slot in zip(tokens, slots, strict=True):
        if slot >= 0:
            place = token_in(cache, slot, is_nz)
            place.copy_(token.view(place.shape))
    return cache


def assert_equal(actual, expected):
    torch.testing.assert_close(on_cpu(actual), on_cpu(expected), rtol=0, atol=0)


def moved(tensors, device):
    return [own.to(device, copy=True) for own in tensors]


WRITES = {
    "reshape_and_cache": (False, lambda names, *given: names._npu_reshape_and_cache(*given)),
    "reshape_and_cache_nz": (True, lambda names, *given: names._npu_reshape_and_cache(*given)),
    "scatter": (
        False,
        lambda names, *given: names.npu_scatter_pa_kv_cache(*given, cache_mode="Norm"),
    ),
    "scatter_by_shape": (False, lambda names, *given: names.npu_scatter_pa_kv_cache(*given)),
    "scatter_nz": (
        True,
        lambda names, *given: names.npu_scatter_pa_kv_cache(
            *given, compress_lens=None, compress_seq_offsets=None, seq_lens=None, cache_mode="PA_NZ"
        ),
    ),
    "one_at_a_time": (
        False,
        lambda names, key, value, keys, values, slots: (
            names._npu_reshape_and_cache_siso(key, keys, slots),
            names.npu_scatter_nd_update_(values.view(-1, HEADS, 16), slots[:, None], value),
        ),
    ),
}


@each_name
@each_device
@pytest.mark.parametrize("name", WRITES)
def test_a_write_skips_padded_slots(name, device, names):
    is_nz, write = WRITES[name]
    key, value, keys, values = given = tokens_and_caches(is_nz)
    for slots in SLOTS:
        placed = moved([*given, torch.tensor(slots, dtype=torch.int32)], device)
        with no_host_calls():
            write(names, *placed)
        expected = [written(key, keys, slots, is_nz), written(value, values, slots, is_nz)]
        assert_equal(placed[2:4], expected)


@pytest.mark.parametrize("name", ["reshape_and_cache", "scatter_nz", "one_at_a_time"])
def test_a_replay_writes_to_new_slots(name):
    is_nz, write = WRITES[name]
    key, value, keys, values = given = tokens_and_caches(is_nz)
    placed = on_npu([*given, torch.zeros(5, dtype=torch.int64)])
    graph, _ = captured(write, torch_npu, *placed)
    for slots in SLOTS:
        placed[4].copy_(torch.tensor(slots))
        graph.replay()
        keys, values = written(key, keys, slots, is_nz), written(value, values, slots, is_nz)
        assert_equal(placed[2:4], [keys, values])


@each_device
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint16, torch.float8_e4m3fn, torch.float32])
def test_a_cache_holds_any_dtype(dtype, device):
    key, _, keys, _ = tokens_and_caches(dtype=dtype)
    placed = moved([key, keys, torch.tensor(SLOTS[0])], device)
    with no_host_calls():
        torch_npu._npu_reshape_and_cache_siso(*placed)
    assert_equal(placed[1].view(torch.uint8), written(key, keys, SLOTS[0]).view(torch.uint8))


def test_no_tokens_write_nothing():
    key, value, *caches = given = on_npu(tokens_and_caches())
    before = on_cpu(caches)
    torch_npu._npu_reshape_and_cache(key[:0], value[:0], *given[2:], torch.arange(0).npu())
    assert_equal(caches, before)


@each_device
def test_a_slot_past_the_cache_raises(device):
    given = moved([*tokens_and_caches(), torch.tensor([0, 1, BLOCKS * BLOCK, 2, 3])], device)
    with pytest.raises(IndexError, match="out of bounds"):
        torch_npu._npu_reshape_and_cache_siso(*given[::2]), given[2].cpu()


@each_device
def test_scatter_nd_takes_several_coordinates(device):
    table, updates = values(3, 4, 5), values(2, 2, 5)
    indices = torch.tensor([[[2, 3], [0, -1]], [[1, 1], [0, 0]]])
    expected = table.clone()
    expected[2, 3], expected[1, 1], expected[0, 0] = updates[0, 0], *updates[1]
    placed = moved([table, indices, updates], device)
    assert_equal([torch.ops.npu.npu_scatter_nd_update(*placed), placed[0]], [expected, table])
    assert torch_npu.npu_scatter_nd_update_(*placed) is placed[0]
    assert_equal(placed[0], expected)


def gathered(cache, out, table, lengths, offsets, is_nz):
    out, rows = out.clone(), []
    for blocks, length, offset in zip(table, lengths, offsets, strict=True):
        for position in range(offset, offset + length):
            rows.append(
                token_in(cache, blocks[position // BLOCK] * BLOCK + position % BLOCK, is_nz)
            )
    out[: len(rows)] = torch.stack(rows).view(-1, *out.shape[1:])
    return out


@each_device
@pytest.mark.parametrize("is_nz", [False, True])
def test_gather_joins_the_sequences(is_nz, device):
    caches, table = tokens_and_caches(is_nz)[2:], [[2, 0], [-1, -1], [0, 1]]
    outs = [values(10, HEADS * n) if is_nz else values(10, HEADS, n) for n in (32, 16)]
    for lens, offsets in ([6, 0, 3], None), ([0, 6, 6, 9], [0, 0, BLOCK]):
        placed = moved(
            [*caches, torch.tensor(table).int(), torch.tensor(lens).int(), *outs], device
        )
        with no_host_calls():
            torch.ops.npu.npu_gather_pa_kv_cache(
                *placed,
                seq_offset=offsets and torch.tensor(offsets, device=device),
                is_seq_lens_cumsum=len(lens) == 4,
            )
        for cache, out, actual in zip(caches, outs, placed[4:], strict=True):
            assert_equal(actual, gathered(cache, out, table, [6, 0, 3], offsets or [0] * 3, is_nz))


def test_a_replay_gathers_new_lengths():
    key, value, *caches = tokens_and_caches()
    placed = on_npu([*caches, torch.tensor([[2], [1]]), torch.tensor([1, 1]), key, value])
    graph, _ = captured(torch_npu.npu_gather_pa_kv_cache, *placed)
    placed[3].copy_(torch.tensor([3, 2]))
    graph.replay()
    assert_equal(placed[4], gathered(caches[0], key, [[2], [1]], [3, 2], [0, 0], False))


def key_and_latent(kv, gamma, cos, sin):
    latent, key = kv.double().split([64, 32], -1)
    even, odd = key[..., ::2], key[..., 1::2]
    key = torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin
    return key, latent * (latent.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gamma


def latent_inputs():
    return [torch.randn(shape) for shape in [(2, 1, 5, 96), (64,), (2, 1, 5, 32), (2, 1, 5, 32)]]


BY_TOKEN = [3, 9, -1, 0, 15, 4, 5, -1, 1, 12]
BY_BLOCK = ([8, 0, 4, -1], [8, 9, 10, 11, 0, 4, 5, 6, 7, -1])
LATENT_INDICES = {
    "Norm": ([[7, 0, -1, 2, 3], [0, 1, 2, 3, 4]], [7, 0, -1, 2, 3, 8, 9, 10, 11, 12]),
    "PA": (BY_TOKEN, BY_TOKEN),
    "PA_NZ": (BY_TOKEN, BY_TOKEN),
    "PA_BLK_BNSD": BY_BLOCK,
    "PA_BLK_NZ": BY_BLOCK,
}


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("mode", LATENT_INDICES)
def test_a_latent_cache_gets_normalised_and_rotated_tokens(mode, dtype, device):
    given, (index, slots) = latent_inputs(), LATENT_INDICES[mode]
    shape = (2, 1, 8) if mode == "Norm" else (4, BLOCK, 1)
    caches = [values(*shape, size, dtype=dtype) for size in (32, 64)]
    scales = [torch.rand(size) * 90 if dtype == torch.int8 else None for size in (32, 64)]
    placed = moved([*given, torch.tensor(index), *caches], device)
    key_scale, latent_scale = (own if own is None else own.to(device) for own in scales)
    with no_host_calls():
        results = torch.ops.npu.npu_kv_rmsnorm_rope_cache(
            *placed,
            k_rope_scale=key_scale,
            c_kv_scale=latent_scale,
            k_rope_offset=None,
            c_kv_offset=None,
            v=None,
            epsilon=1e-5,
            cache_mode=mode,
            is_output_kv=True,
        )
    assert_equal(results[:2], placed[5:])
    for i, expected in enumerate(key_and_latent(*given)):
        torch.testing.assert_close(results[2 + i].cpu(), expected.float())
        rows = expected if scales[i] is None else (expected * scales[i]).round().clamp(-128, 127)
        is_nz, run = mode.endswith("NZ"), 32 if dtype == torch.int8 else 16
        cache = caches[i].view(4, -1, BLOCK, run) if is_nz else caches[i].view(4, BLOCK, 1, -1)
        cache = written(rows.flatten(0, 2).to(dtype), cache, slots, is_nz).view(caches[i].shape)
        tolerance = 1 if dtype == torch.int8 else 1e-5
        torch.testing.assert_close(results[i].cpu(), cache, rtol=0, atol=tolerance)


def test_a_position_past_its_sequence_raises():
    caches = [torch.zeros(2, 1, 5, size) for size in (32, 64)]
    index = torch.tensor([[1, 2, 3, 4, 5], [-1] * 5])
    with pytest.raises(IndexError, match="out of bounds"):
        torch_npu.npu_kv_rmsnorm_rope_cache(*latent_inputs(), index, *caches)


@pytest.mark.usefixtures("fresh_dynamo")
def test_compiled_writes_make_no_copy_of_a_cache():
    def step(key, value, keys, values, slots, table, lengths, latent, latent_caches):
        torch.ops.npu._npu_reshape_and_cache(key, value, keys, values, slots)
        torch_npu.npu_kv_rmsnorm_rope_cache(*latent, *latent_caches, cache_mode="PA")
        outs = torch.zeros_like(key), torch.zeros_like(value)
        torch_npu.npu_gather_pa_kv_cache(keys, values, table, lengths, *outs)
        return outs

    def arguments():
        torch.manual_seed(0)
        caches = [torch.zeros(4096, BLOCK, HEADS, size).half() for size in (32, 16)]
        indices = [torch.tensor(own) for own in (SLOTS[0], [[1, 2]], [5])]
        latent = [*latent_inputs(), torch.tensor(BY_TOKEN)]
        latent_caches = [torch.zeros(4096, BLOCK, 1, size) for size in (32, 64)]
        return on_npu([*tokens_and_caches()[:2], *caches, *indices, latent, latent_caches])

    compiled, eager, given = torch.compile(step, fullgraph=True), arguments(), arguments()
    expected = step(*eager)
    torch.npu.reset_peak_memory_stats()
    with no_host_calls():
        actual = compiled(*given)
    assert torch.npu.max_memory_allocated() - torch.npu.memory_allocated() < given[3].nbytes // 2
    torch.testing.assert_close([actual, given], [expected, eager])


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"slot_mapping": torch.arange(4)}, RuntimeError, r"should have shape \[5\]"),
        ({"slot_mapping": torch.ones(5)}, RuntimeError, "int32 or int64"),
        ({"value": torch.ones(5, HEADS, 16)}, RuntimeError, "float32 and torch.float16"),
        ({"value": values(5, HEADS, 8)}, RuntimeError, "does not hold"),
        ({"value_cache": values(2, BLOCK, HEADS, 16)}, RuntimeError, "the same blocks"),
        ({"cache_mode": "NHSD"}, RuntimeError, "cache_mode"),
        ({"compress_lens": torch.arange(5)}, NotImplementedError, "compress_lens"),
    ],
)
def test_a_refused_write_changes_nothing(change, error, words):
    given = dict(
        zip(["key", "value", "key_cache", "value_cache"], tokens_and_caches(), strict=True)
    )
    placed = on_npu(given | {"slot_mapping": torch.arange(5)} | change)
    with pytest.raises(error, match=words):
        torch_npu.npu_scatter_pa_kv_cache(**placed)
    assert_equal(placed["key_cache"], given["key_cache"])


def test_slots_on_another_device_are_refused():
    with pytest.raises(RuntimeError, match="same device"):
        torch_npu._npu_reshape_and_cache(*on_npu(tokens_and_caches()), torch.arange(5))
