/* Loops for the per-point work of a few common programs, such as batch norm's. Each gives the bits
 * that the interpreter's own steps would. */
#ifndef CAIRN_CPU_SIMD_IDIOMS_H
#define CAIRN_CPU_SIMD_IDIOMS_H

#include "ir/op.h"

/* Rows that are `stride` elements apart. */
typedef struct cairn_strided_rows {
    char *data;
    int64_t stride;
} cairn_strided_rows;

/* out = inputs[0] * scales[0] + shift, or with two terms
 * out = inputs[0] * scales[0] + (inputs[1] * scales[1] + shift). The rows of `out` and the inputs
 * are contiguous floats of one dtype. The factors are float32. */
typedef struct cairn_affine_map {
    cairn_strided_rows out, inputs[2], scales[2], shift;
    int terms;
    cairn_dtype dtype;
    bool factors_vary; /* they are contiguous along a row; otherwise a row has one of each */
} cairn_affine_map;

/* The sums of a and of a * b, in float64. Both have contiguous rows of floats of one dtype, and may
 * be the same. */
typedef struct cairn_summed_pair {
    cairn_strided_rows a, b;
    cairn_dtype dtype;
} cairn_summed_pair;

typedef struct cairn_idiom_kernels {
    void (*map_affinely)(const cairn_affine_map *map, int64_t rows, int64_t columns);
    /* Takes the rows one after another as a chunk of a reduction with lanes, and gives its sums. */
    void (*sum_across)(double sums[2], const cairn_summed_pair *pair, int64_t first, int64_t end,
                       int64_t columns);
    /* Adds each column's rows, in order, to its element of both arrays. */
    void (*sum_down)(double *const sums[2], const cairn_summed_pair *pair, int64_t rows,
                     int64_t columns);
} cairn_idiom_kernels;

#endif
