/* Reading a span of a paged cache. */
#ifndef CAIRN_CPU_SIMD_ATTENTION_CACHE_H
#define CAIRN_CPU_SIMD_ATTENTION_CACHE_H

#include "cpu/simd/attention/sweeps.h"
#include "ir/paged_attention.h"

/* At least one key, and at most a span's. */
typedef struct cached_rows {
    const cairn_op *op;
    const cairn_sequence *sequence;
    int64_t group;
    cairn_key_range keys;
} cached_rows;

/* Whether each of the cache's rows is floats that lie together. */
static inline bool has_plain_rows(const cairn_op *op, int cache) {
    const cairn_tensor *view = cairn_op_tensor(op, cache);
    return view->rank == 4 && view->strides[3] == 1 && view->dtype != CAIRN_INT8;
}

static inline void space_evenly(int64_t *offsets, int64_t count, int64_t first, int64_t step) {
    SIMD
    for (int64_t i = 0; i < count; i++)
        offsets[i] = first + i * step;
}

/* The rows of a plain cache, where they lie. It fills in `count` offsets, or more if there are more
 * rows, and the last one repeats. */
rows_at ISA(locate_rows)(const cached_rows *rows, int cache, int64_t count,
                         int64_t offsets[CAIRN_KEY_SPAN]);

/* The rows of any cache, as a matrix with contiguous rows. Unless they are one already, it is made
 * in `room`, which has a span's rows of floats and two more, each padded to whole cache lines. */
cairn_matrix ISA(stage_rows)(const cached_rows *rows, int cache, float *room);

#endif
