/* The packed path's parts: a tile of sums that stays in registers, and the packing that feeds it.
 */
#ifndef CAIRN_CPU_SIMD_GEMM_TILE_H
#define CAIRN_CPU_SIMD_GEMM_TILE_H

#include "cpu/simd/gemm/gemm.h"

enum {
    TILE_ROWS = 6,
    ROW_STEP = TILE_ROWS / 3, /* a short tile has a multiple of this many rows */
    TILE_VECTORS = VEC_REGISTERS / 8,
    TILE_COLUMNS = TILE_VECTORS * VEC_LANES,
    /* Two tiles high, so that packing a column-major `a` uses most of each cache line. */
    PANEL_ROWS = 2 * TILE_ROWS,
    /* A panel keeps the order that `a` has in memory, so packing it never transposes. */
    ROW_PITCH = CAIRN_PACKED_K_BLOCK + LINE_FLOATS,
    DEPTH_PITCH = (PANEL_ROWS + VEC_LANES - 1) / VEC_LANES * VEC_LANES,
    PANEL_FLOATS = DEPTH_PITCH * ROW_PITCH,
    /* A tile asks for a burst of lines once in so many steps of depth. */
    BURST_STEPS = 16,
    BURST_LINES = 8
};

/* Memory that later tiles will need. */
typedef struct bursts {
    const char *start;
    int64_t gap, step; /* bytes from line to line, and from burst to burst */
    int64_t count;
} bursts;

/* to = (earlier + a b) * alpha + beta * bias. Pitches count floats. */
typedef struct tile {
    const float *a, *b;
    int64_t a_pitch, b_pitch, depth;
    const float *earlier, *bias; /* each may be NULL */
    float *to;
    int64_t earlier_pitch, bias_pitch, to_pitch;
    float alpha, beta;
    bursts ahead;
} tile;

/* By rows / ROW_STEP - 1, by vectors - 1, and by whether `a` is a panel packed by depth. */
extern void (*const ISA(tiles)[3][TILE_VECTORS][2])(const tile *work);

/* Into strips of TILE_COLUMNS, each in the order of k, and padded to whole vectors. */
void ISA(pack_b)(float *packed, cairn_matrix b, int64_t depth, int64_t columns);

/* Up to PANEL_ROWS rows, padded to a multiple of ROW_STEP. `readable` counts the rows of `a` from
 * here on: where they exist, whole vectors load faster. */
void ISA(pack_a)(float *panel, cairn_matrix a, int64_t readable, int64_t depth, bool by_depth);

#endif
