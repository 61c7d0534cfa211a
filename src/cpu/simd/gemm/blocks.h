/* Moves blocks between a GEMM's matrices and float32 scratch memory, for all of its paths. */
#ifndef CAIRN_CPU_SIMD_GEMM_BLOCKS_H
#define CAIRN_CPU_SIMD_GEMM_BLOCKS_H

#include "cpu/simd/parts.h"

enum { LINE_FLOATS = CAIRN_CACHE_LINE / sizeof(float) };

/* Widens a block of a matrix into rows of floats that are `pitch` apart. */
static inline void widen_block(float *to, int64_t pitch, cairn_matrix from, int64_t rows,
                               int64_t columns) {
    cairn_grid grid = {rows, columns, from.row_stride, from.column_stride, pitch};
    if (columns > 0)
        ISA(transfers).load[from.dtype](to, from.data, &grid);
}

/* Scales a block of sums, adds the bias and writes it at (top, left) of the output. Each row of
 * sums may be read up to a whole vector. For an int32 output, the sums are int32 too. */
void ISA(write_block)(const cairn_gemm *gemm, int64_t top, int64_t left, const float *sums,
                      int64_t pitch, int64_t rows, int64_t columns);

/* The same, and then calls the GEMM's `written` callback. */
void ISA(finish_block)(const cairn_gemm *gemm, int64_t top, int64_t left, const float *sums,
                       int64_t pitch, int64_t rows, int64_t columns);

#endif
