"""What libraries get wrong once they find torch_npu. tests/libraries has their whole jobs."""

import importlib
import sys

import pytest
import torch

from support import assert_replay_is_eager, no_host_calls, on_cpu, on_npu, output_of
from torch_cairn._import_hooks import after_import
from torch_npu._libraries import flash_attention

FLASH = flash_attention.FlashAttention(wants_top_left=False)
OPTIONS = [
    {},
    {"causal": True},
    {"causal": True, "window_size": (2, 2)},
    {"window_size": (1, 3), "softmax_scale": 0.7},
    {"window_size": (-1, 1)},
    {"causal": True, "softcap": 0.5},
    {"causal": True, "window_size": (3, 0), "s_aux": torch.tensor([0.5, -1, 2, 0])},
    {"alibi_slopes": torch.tensor([0.5, 0.25, 1, 2]), "softcap": 2.0},
]


def attention_by_rows(
    q, k, v, causal=False, window_size=(-1, -1), softmax_scale=8**-0.5, softcap=0, **by_head
):
    """Of one sequence, as [positions, heads, width]."""
    k, v = (own.repeat_interleave(2, 1) for own in (k, v))
    before, after = (99 if reach < 0 else reach for reach in window_size)
    rows = []
    for place, query in enumerate(q, len(k) - len(q)):
        seen = [j for j in range(len(k)) if -before <= j - place <= (0 if causal else after)]
        scores = (query * k[seen]).sum(-1) * softmax_scale
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        distances = (torch.tensor(seen) - place).abs()[:, None]
        weights = (scores - distances * by_head.get("alibi_slopes", 0)).exp()
        total = weights.sum(0) + by_head.get("s_aux", torch.tensor(-700.0).double()).exp()
        rows.append((weights[..., None] * v[seen]).sum(0) / total[:, None])
    return torch.stack(rows)


def with_gradients(function, *inputs, **options):
    leaves = [own.detach().requires_grad_() for own in inputs]
    out = function(*leaves, **options)
    return out, torch.autograd.grad(out.sin().sum(), leaves)


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_flash_attention_follows_its_formula(options, device, monkeypatch):
    monkeypatch.setattr(flash_attention, "_BLOCK", 4)
    lengths = [(9, 9), (1, 6), (0, 2), (3, 7), (7, 2), (2, 0)]
    starts = torch.tensor([(0, 0), *lengths]).cumsum(0).T
    q, k, v = torch.randn(23, 4, 8), torch.randn(26, 2, 8), torch.randn(26, 2, 8)

    def packed(q, k, v):
        queries, keys = zip(*lengths, strict=True)
        parts = zip(q[:-1].split(queries), k.split(keys), v.split(keys), strict=True)
        outs = [attention_by_rows(*part, **options) for part in parts if len(part[0])]
        return torch.cat([*outs, q[-1:] * 0])

    def batched(*inputs):
        return torch.stack(
            [attention_by_rows(*own, **options) for own in zip(*inputs, strict=True)]
        )

    place = on_npu if device == "npu" else lambda tree: tree
    ends = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), starts, strict=True))
    batches = (q[:10].view(2, 5, 4, 8), k.view(2, 13, 2, 8), v.view(2, 13, 2, 8))
    for function, formula, inputs, more in [
        (FLASH.packed, packed, (q, k, v), ends),
        (FLASH.batched, batched, batches, {}),
    ]:
        with no_host_calls():
            actual = with_gradients(function, *place(inputs), **place(options | more))
        expected = with_gradients(formula, *(own.double() for own in inputs))
        torch.testing.assert_close(
            on_cpu(actual), expected, check_dtype=False, atol=1e-5, rtol=1e-4
        )


@pytest.mark.parametrize("options", [{}, {"window_size": (7, 7)}, {"softcap": 9.0}], ids=str)
def test_flash_attention_drops_weights(options):
    zeros, values = torch.zeros(32, 16, 1, 16).npu(), torch.eye(16).expand(32, 1, 16, 16).npu()
    weights, kept = (
        FLASH.batched(zeros, zeros, values.transpose(1, 2), rate, **options).cpu()
        for rate in (0, 0.25)
    )
    torch.testing.assert_close(kept, weights * (kept != 0) / 0.75)
    assert 0.7 < kept.count_nonzero() / weights.count_nonzero() < 0.8


def test_a_window_can_be_captured():
    x = torch.randn(1, 6, 2, 8).npu()
    assert_replay_is_eager(lambda x: FLASH.batched(x, x, x, causal=True, window_size=(2, 0)), x)


def test_flash_attention_refuses_what_it_would_get_wrong():
    x, starts = torch.ones(4, 2, 8), torch.tensor([0, 4])
    with pytest.raises(NotImplementedError, match="block_table"):
        FLASH.packed(x, x, x, starts, starts, block_table=starts)
    with pytest.raises(ValueError, match="cu_seqlens_k should rise from 0 to at most 4"):
        FLASH.packed(x, x, x, starts, starts * 2)
    top_left = flash_attention.FlashAttention(wants_top_left=True)
    with pytest.raises(NotImplementedError, match="NPU_FA2_SPARSE_MODE"):
        top_left.batched(x[None, :2], x[None], x[None], causal=True)


def test_a_group_with_no_backend_named_takes_cpu_tensors_too(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(None, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for device in ("cpu", "npu"):
            layer, x = torch.nn.Linear(2, 1, device=device), torch.rand(2, device=device)
            torch.nn.parallel.DistributedDataParallel(layer)(x).backward()
            torch.distributed.all_reduce(layer.weight.grad)
            assert torch.equal(layer.weight.grad[0], x)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_data_parallel_runs_its_module_where_it_is(device):
    layer, x = torch.nn.Linear(2, 1, device=device), torch.rand(4, 2, device=device)
    assert torch.equal(torch.nn.DataParallel(layer)(x), layer(x))


def test_a_hook_waits_for_the_module_that_adds_it(tmp_path, monkeypatch):
    seen = []
    host = type(sys)("host")
    host.hook = lambda: after_import("guest", lambda: seen.append(sys.modules["guest"].LAST))
    host.divisor = 0
    (tmp_path / "guest.py").write_text("import host\nhost.hook()\nLAST = 1 / host.divisor\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "host", host)
    with pytest.raises(ZeroDivisionError):
        importlib.import_module("guest")
    host.divisor = 2
    importlib.import_module("guest")
    del sys.modules["guest"]
    assert seen == [0.5, 0.5]


def test_diffusers_and_transformers_give_their_own_results():
    """In a new process, where it is they that import torch_npu."""
    printed = output_of(
        """
        import torch, torch.nn.functional as F
        from torch.testing import assert_close
        from diffusers.models.activations import GEGLU
        from diffusers.models.attention_dispatch import dispatch_attention_fn
        from diffusers.models.attention_processor import Attention
        from diffusers.models.normalization import RMSNorm
        from transformers.integrations.sdpa_attention import sdpa_attention_forward
        from transformers.modeling_flash_attention_utils import _flash_attention_forward

        def attend(x, bias):
            heads = x.transpose(1, 2)
            return ((heads @ heads.mT * 8**-0.5 + bias).softmax(-1) @ heads).transpose(1, 2)

        x, bias = torch.randn(1, 6, 2, 8), torch.randn(1, 1, 6, 6).relu()
        future = torch.full((6, 6), -torch.inf).triu(1)
        gate, layer = GEGLU(8, 8), Attention(8, heads=2, dim_head=4, qk_norm="layer_norm")
        value, gated = gate.proj(x).chunk(2, -1)
        mask = torch.tensor([[[0, 0, -1.0, 0, -1e4, -1e4]]])
        attended = layer(x[:, :, 0], attention_mask=mask)
        layer.set_use_npu_flash_attention(True)
        for device in ("cpu", "npu"):
            y, own_bias = x.to(device), bias.to(device)
            heads = [y.transpose(1, 2)] * 3
            flash = _flash_attention_forward(
                y, y, y, None, 6, True, sliding_window=3, attn_implementation="flash_attention_2"
            )
            pairs = [
                (gate.to(device)(y), value * F.gelu(gated)),
                (RMSNorm((2, 8), 1e-6).to(device)(y), F.rms_norm(x, (8,), eps=1e-6)),
                (RMSNorm(8, 1e-6).to(device)(y), F.rms_norm(x, (8,), eps=1e-6)),
                (layer.to(device)(y[:, :, 0], attention_mask=mask.to(device)), attended),
                (dispatch_attention_fn(y, y, y, own_bias, backend="_native_npu"), attend(x, bias)),
                (dispatch_attention_fn(y, y, y, None, 0, True, backend="_native_npu"),
                 attend(x, future)),
                (sdpa_attention_forward(None, *heads, own_bias)[0], attend(x, bias)),
                (flash, attend(x, future + future.T.tril(-3))),
            ]
            for index, (actual, expected) in enumerate(pairs):
                assert_close(actual.cpu(), expected, msg=f"{index} on {device}")
        print(type(layer.processor).__name__, torch.npu.host_call_stats())
        """
    )
    assert printed == "AttnProcessorNPU {}\n"
