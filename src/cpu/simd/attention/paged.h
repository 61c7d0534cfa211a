/* One thread's part of attention over a paged cache. */
#ifndef CAIRN_CPU_SIMD_ATTENTION_PAGED_H
#define CAIRN_CPU_SIMD_ATTENTION_PAGED_H

#include "cpu/simd/attention/kernels.h"
#include "ir/paged_attention.h"

/* Enough rows to repay packing a span of keys, and few enough that their scores stay in L2. */
enum { CAIRN_MOST_TILE_ROWS = 192 };

/* Some rows of one sequence, in each of some groups. A group's rows are its queries, each with all
 * the heads that share the group's keys. */
typedef struct cairn_query_tile {
    cairn_sequence sequence;
    int64_t first_group, groups, top, rows;
    cairn_key_range keys; /* that any of the rows sees */
} cairn_query_tile;

/* A tile's spans count from the one with its first key. With no keys, it has one that is empty. */
static inline int64_t cairn_tile_spans(const cairn_query_tile *tile) {
    return cairn_max(
        cairn_ceil_div(tile->keys.end, CAIRN_KEY_SPAN) - tile->keys.begin / CAIRN_KEY_SPAN, 1);
}

static inline cairn_key_range cairn_keys_of_span(const cairn_query_tile *tile, int64_t span) {
    const int64_t left = (tile->keys.begin / CAIRN_KEY_SPAN + span) * CAIRN_KEY_SPAN;
    return (cairn_key_range){cairn_max(left, tile->keys.begin),
                             cairn_min(left + CAIRN_KEY_SPAN, tile->keys.end)};
}

/* The most rows that a tile has in one group. */
static inline int64_t cairn_most_group_rows(const cairn_op *op) {
    return cairn_min(cairn_op_tensor(op, CAIRN_PAGED_QUERY)->shape[2] * cairn_heads_per_group(op),
                     CAIRN_MOST_TILE_ROWS);
}

/* In floats. A row's partial result is its weighted sum of values, padded, and then a cache line
 * with its peak and its total. */
static inline int64_t cairn_partial_pitch(const cairn_op *op) {
    const int64_t line = CAIRN_CACHE_LINE / sizeof(float);
    return cairn_round_up(cairn_cache_width(op, CAIRN_PAGED_VALUE), line) + line;
}

/* Each span has a softmax of its own, and a row's spans are folded together in order. So its bits
 * do not depend on which threads take them, nor on the size of a block. */
typedef struct cairn_paged_kernels {
    size_t (*scratch_size)(const cairn_op *op);
    /* Gives a partial result for each of the group's rows. `next` is NULL, or the tile's span to
     * prefetch. Here groups count from the tile's first. */
    void (*attend)(const cairn_op *op, const cairn_query_tile *tile, cairn_key_span span,
                   const cairn_key_span *next, float *partials, void *scratch);
    void (*fold)(const cairn_op *op, float *sums, const float *partials, int64_t rows);
    /* Writes the outputs of `rows` rows from `first` on, counted through the tile's groups. */
    void (*finish)(const cairn_op *op, const cairn_query_tile *tile, int64_t first, int64_t rows,
                   float *sums);
} cairn_paged_kernels;

#endif
