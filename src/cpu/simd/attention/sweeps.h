/* The products of a few queries with a span of keys, and of their weights with its values. They are
 * bound by memory, so each row is read where it lies. */
#ifndef CAIRN_CPU_SIMD_ATTENTION_SWEEPS_H
#define CAIRN_CPU_SIMD_ATTENTION_SWEEPS_H

#include "cpu/simd/attention/rows.h"

enum {
    SWEEP_ROWS = VEC_REGISTERS == 32 ? 4 : 3, /* in a register tile: queries, of any of the heads */
    SCORES_PITCH = CAIRN_KEY_SPAN + LINE_FLOATS
};

/* Rows of keys or values. Distances are in bytes. */
typedef struct rows_at {
    const char *data;
    int64_t step;
    /* If not NULL, this lists them instead, for as many rows as fill whole vectors of scores. */
    const int64_t *offsets;
} rows_at;

/* Some queries, and one sweep of theirs over a span's keys or values. */
typedef struct sweep {
    rows_at read, ahead; /* each row read prefetches one of `ahead`; both are listed or neither */
    int64_t keys, width;
    float *scores;
    float *vectors; /* the queries, or the sums of values */
    int64_t pitch;
    float scale;
    cairn_dtype dtype; /* of the rows that are read */
    bool adds;         /* to the scores that are there */
} sweep;

/* The height that shares the rows evenly among the fewest register tiles. */
static inline int64_t sweep_height(int64_t rows) {
    return cairn_ceil_div(rows, cairn_ceil_div(rows, SWEEP_ROWS));
}

/* Widens a query in the order in which keys of this dtype are loaded, and pads it with zeros to
 * whole vectors. */
void ISA(load_query)(float *to, cairn_matrix query, int64_t width, cairn_dtype keys);

/* Both take at least one row, and write whole vectors. */
void ISA(score_keys)(const sweep *work, int64_t rows);
void ISA(sum_values)(const sweep *work, int64_t rows);

#endif
