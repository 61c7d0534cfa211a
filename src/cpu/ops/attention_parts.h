/* Blocked attention with too few heads and blocks for the threads. Tasks then take parts of blocks,
 * which repeats some work and changes no bit. */
#ifndef CAIRN_CPU_OPS_ATTENTION_PARTS_H
#define CAIRN_CPU_OPS_ATTENTION_PARTS_H

#include "cpu/simd/attention/kernels.h"

typedef struct cairn_attention_parts {
    int64_t tasks;  /* 0 if whole blocks share well enough */
    int64_t length; /* of a part: queries forward, and keys backward */
    size_t scratch; /* for each worker */
} cairn_attention_parts;

/* The op would otherwise have `units` of work, which take about `nanoseconds` in all. */
cairn_attention_parts cairn_plan_attention_parts(const cairn_op *op, int64_t units,
                                                 double nanoseconds);

void cairn_run_attention_parts(const cairn_op *op, const cairn_attention_parts *parts,
                               cairn_random_key key, void *workspace);

#endif
