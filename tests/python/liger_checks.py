"""Liger's kernels against PyTorch's CPU.

Liger chooses its kernels when it is first imported: Ascend's if transformers finds torch_npu.
Its ops overwrite their inputs and incoming gradients, so each run gets copies of its own.
"""

import copy
from unittest import mock

import torch
from torch.nn import functional

from support import on_cpu, on_npu, small_transformer

ROWS, WIDTH, CLASSES = 22, 200, 333


def results(function, arguments):
    leaves = [a.detach().requires_grad_(a.is_floating_point()) for a in arguments]
    outs = function(*(leaf.clone() for leaf in leaves))
    outs = outs if isinstance(outs, tuple) else (outs,)
    values = [out.detach().clone() for out in outs]
    pulls = [(torch.arange(out.numel()) + 1.0).sin().view(out.shape).to(out) for out in outs]
    return values, torch.autograd.grad(outs, [a for a in leaves if a.requires_grad], pulls)


def assert_agree(liger, formula, *arguments, tolerance=2e-5):
    precise = [a.double() if a.is_floating_point() else a for a in arguments]
    torch.testing.assert_close(
        on_cpu(results(liger, on_npu(arguments))),
        results(formula, precise),
        check_dtype=False,
        rtol=tolerance,
        atol=tolerance,
    )


def rms_norm(ops):
    assert_agree(
        lambda x, weight: ops.LigerRMSNormFunction.apply(x, weight, 1e-6),
        lambda x, weight: functional.rms_norm(x, [WIDTH], weight, 1e-6),
        *(torch.randn(2, ROWS, WIDTH), torch.randn(WIDTH)),
    )


def layer_norm(ops):
    assert_agree(
        lambda x, weight, bias: ops.LigerLayerNormFunction.apply(x, weight, bias, 1e-5),
        lambda x, weight, bias: functional.layer_norm(x, [WIDTH], weight, bias, 1e-5),
        *(torch.randn(2, ROWS, WIDTH), torch.randn(WIDTH), torch.randn(WIDTH)),
    )


def rope(ops):
    """Ascend's has kernels for each layout; for 64 features, one that slices whole rows."""
    angles = torch.randn(1, 32, 32).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()

    def rotated(x):
        return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin

    for layout in (torch.clone, lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)):
        assert_agree(
            lambda q, k: ops.LigerRopeFunction.apply(q, k, cos.npu(), sin.npu()),
            lambda q, k: (rotated(q), rotated(k)),
            *(layout(torch.randn(2, heads, 32, 64)) for heads in (4, 2)),
        )


def swiglu(ops):
    assert_agree(
        ops.LigerSiLUMulFunction.apply,
        lambda gate, up: functional.silu(gate) * up,
        *(torch.randn(ROWS, WIDTH, dtype=torch.bfloat16) for _ in range(2)),
        tolerance=2e-2,
    )


def geglu(ops):
    assert_agree(
        ops.LigerGELUMulFunction.apply,
        lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
        *(torch.randn(ROWS, WIDTH) for _ in range(2)),
    )


def _labels():
    return torch.randint(CLASSES, (ROWS,)).where(torch.arange(ROWS) % 5 != 1, -100)


def cross_entropy(ops):
    assert_agree(
        lambda x, labels: ops.LigerCrossEntropyFunction.apply(x, labels, None, -100, 0, 0.1)[0],
        lambda x, labels: functional.cross_entropy(x, labels, label_smoothing=0.1),
        *(torch.randn(ROWS, CLASSES) * 3, _labels()),
        tolerance=1e-6,
    )


def fused_linear_cross_entropy(ops):
    assert_agree(
        lambda *arguments: ops.LigerFusedLinearCrossEntropyFunction.apply(*arguments)[0],
        lambda x, weight, labels, bias: functional.cross_entropy(x @ weight.T + bias, labels),
        *(
            torch.randn(ROWS, WIDTH),
            torch.randn(CLASSES, WIDTH) / 9,
            _labels(),
            torch.randn(CLASSES),
        ),
        tolerance=1e-6,
    )


def _losses(model, tokens):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(8):
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def llama_training(ops):
    import transformers
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    model, tokens = small_transformer(transformers, "llama").train(), torch.randint(90, (3, 12))
    patched = copy.deepcopy(model).npu()
    expected = _losses(model, tokens)
    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=patched)
        assert modeling_llama.apply_rotary_pos_emb.__module__.startswith("liger_kernel")
        assert patched(tokens.npu(), labels=tokens.npu()).logits is None  # the loss is fused
        losses = _losses(patched, tokens.npu())
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    assert losses[-1] < 0.7 * losses[0]


CHECKS = [
    *(rms_norm, layer_norm, rope, swiglu, geglu),
    *(cross_entropy, fused_linear_cross_entropy, llama_training),
]


def check_ascend():
    """In a process of its own."""
    from liger_kernel import ops

    assert "_ascend" in ops.LigerRopeFunction.__module__
    for check in CHECKS:
        torch.manual_seed(0)
        check(ops)
        print(check.__name__)
