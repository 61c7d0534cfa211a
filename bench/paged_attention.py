"""Attention over a paged cache, against the same keys in one piece. It counts CPU time."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import torch_npu

HEADS, GROUPS, WIDTH = 32, 8, 128
CASES = [(1, 1, 16384), (16, 1, 1024), (1, 512, 512)]  # sequences, queries and keys
BLOCKS = (128, 16)
ROUNDS = 15


def contenders(sequences: int, queries: int, keys: int) -> list[Callable[[], object]]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="npu")

    query = normal(sequences, queries, HEADS, WIDTH)
    key, value = normal(2, sequences, GROUPS, keys, WIDTH)
    whole = query.transpose(1, 2), key, value
    caches = normal(2, sequences * keys, GROUPS * WIDTH)
    calls: list[Callable[[], object]] = [
        partial(F.scaled_dot_product_attention, *whole, is_causal=queries > 1, enable_gqa=True)
    ]
    return calls + [
        partial(
            torch_npu.npu_fused_infer_attention_score,
            query,
            *caches.unflatten(1, (-1, block)),
            block_table=torch.randperm(sequences * keys // block).view(sequences, -1).to("npu"),
            actual_seq_lengths_kv=[keys],
            num_heads=HEADS,
            num_key_value_heads=GROUPS,
            scale=WIDTH**-0.5,
            input_layout="BSND",
            sparse_mode=3,
        )
        for block in BLOCKS
    ]


def milliseconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    torch_npu.npu.synchronize()
    return 1000 * (time.process_time() - start)


def main() -> None:
    print("| Sequences, queries, keys | Contiguous |", *(f"Blocks of {n} |" for n in BLOCKS))
    print("|---" * (2 + len(BLOCKS)) + "|")
    for case in CASES:
        calls = contenders(*case)
        rounds = [[milliseconds(call) for call in calls] for _ in range(ROUNDS)]
        medians = (f"{statistics.median(own):.1f} |" for own in zip(*rounds, strict=True))
        print("|", ", ".join(map(str, case)), "|", *medians)


if __name__ == "__main__":
    main()
