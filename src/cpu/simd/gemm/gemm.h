/* What the paths of a matrix product share. */
#ifndef CAIRN_CPU_SIMD_GEMM_GEMM_H
#define CAIRN_CPU_SIMD_GEMM_GEMM_H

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
 * sums may be read up to a whole vector. */
void ISA(write_block)(const cairn_gemm *product, int64_t top, int64_t left, const float *sums,
                      int64_t pitch, int64_t rows, int64_t columns);

/* The same, and then says that the block is written. */
void ISA(finish_block)(const cairn_gemm *product, int64_t top, int64_t left, const float *sums,
                       int64_t pitch, int64_t rows, int64_t columns);

/* Each path says how many floats of scratch it needs. The depth is at least 1. */
int64_t ISA(packed_floats)(int64_t rows, int64_t columns, int64_t depth);
int64_t ISA(axpy_floats)(int64_t rows, int64_t columns, int64_t depth);
int64_t ISA(dot_floats)(int64_t rows, int64_t columns, int64_t depth);
void ISA(multiply_packed)(const cairn_gemm *given, float *scratch);
void ISA(multiply_axpy)(const cairn_gemm *product, float *scratch);
void ISA(join_slabs)(const cairn_gemm *product, float *sums, int64_t pitch);
void ISA(multiply_dot)(const cairn_gemm *product, float *scratch);

#endif
