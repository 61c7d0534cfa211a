/* The packed path's microkernel, which keeps a register tile of sums while it runs along K. */
#ifndef CAIRN_CPU_SIMD_GEMM_MICROKERNEL_H
#define CAIRN_CPU_SIMD_GEMM_MICROKERNEL_H

#include "cpu/simd/gemm/blocks.h"
#include "cpu/simd/gemm/words.h"

enum {
    TILE_ROWS = 6,
    ROW_STEP = TILE_ROWS / 3, /* a short tile has a multiple of this many rows */
    TILE_VECTORS = VEC_REGISTERS / 8,
    TILE_COLUMNS = TILE_VECTORS * VEC_LANES,
    /* Two tiles high, so that packing a column-major `a` uses most of each cache line. */
    PANEL_ROWS = 2 * TILE_ROWS,
    /* A panel keeps the order that `a` has in memory, so packing it never transposes. */
    ROW_PITCH = CAIRN_PACKED_K_BLOCK + LINE_FLOATS,
    COLUMN_PITCH = (PANEL_ROWS + VEC_LANES - 1) / VEC_LANES * VEC_LANES,
    PANEL_FLOATS = COLUMN_PITCH * ROW_PITCH,
    /* The microkernel prefetches a burst of cache lines once in so many words of K. */
    BURST_STEPS = 16,
    BURST_LINES = 8,
    /* It also prefetches so many evenly spaced addresses of a run of memory, in so many words. */
    RUN_LINES = TILE_COLUMNS > 2 * LINE_FLOATS ? 2 : 1,
    UNROLLED_STEPS = 4
};

/* Memory to prefetch for later calls. */
typedef struct bursts {
    const char *start;
    int64_t gap, step; /* bytes from line to line, and from burst to burst */
    int64_t count;
} bursts;

/* to = (earlier + a b) * alpha + beta * bias; integers are not scaled. K and the pitches count
 * words, but a's pitch counts bytes. */
typedef struct register_tile {
    const char *a;
    const float *b;
    const uint32_t *starts;      /* for FOUR_INT8, each row's starting_sum */
    const int32_t *rows, *steps; /* for an indirect `a`, the offsets of its rows and along K */
    int64_t a_pitch, b_pitch, k_size;
    const float *earlier, *bias; /* each may be NULL */
    float *to;
    int64_t earlier_pitch, bias_pitch, to_pitch;
    float alpha, beta;
    bursts ahead;
    uintptr_t run; /* memory to prefetch too, at every `run_gap` bytes, unless that is 0 */
    int64_t run_gap;
} register_tile;

/* Indexed by rows / ROW_STEP - 1, and by vectors - 1. */
typedef void (*const tile_shapes[3][TILE_VECTORS])(const register_tile *work);

/* For each format, with a row-major `a`; for floats in a column-major panel; and for an indirect
 * matrix. */
extern tile_shapes ISA(row_major_tiles)[WORD_FORMATS], ISA(column_major_tiles),
    ISA(indirect_tiles)[WORD_FORMATS];

#endif
