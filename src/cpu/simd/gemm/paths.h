/* The ways to compute a GEMM, among which gemm.c chooses. */
#ifndef CAIRN_CPU_SIMD_GEMM_PATHS_H
#define CAIRN_CPU_SIMD_GEMM_PATHS_H

#include "cpu/simd/gemm/words.h"

enum { MOST_DOT_ROWS = 24 };

/* How many floats stay in L2 while others stream past them. */
static inline int64_t l2_floats(void) {
    return (int64_t)cairn_cpu_l2_size / 2 / (int64_t)sizeof(float);
}

/* Each path says how many floats of scratch it needs. K is at least 1, and counts words for the
 * packed path. */
int64_t ISA(packed_floats)(int64_t rows, int64_t columns, int64_t k_size);
int64_t ISA(axpy_floats)(int64_t rows, int64_t columns, int64_t k_size);
int64_t ISA(dot_floats)(int64_t rows, int64_t columns, int64_t k_size);
void ISA(multiply_packed)(const cairn_gemm *given, float *scratch, word_format format);
/* The packed path's way for few rows. It gives how many columns it has done, which may be none. */
int64_t ISA(multiply_streamed)(const cairn_gemm *gemm, float *scratch, word_format format);
int64_t ISA(streamed_floats)(int64_t rows, int64_t k_size);
void ISA(multiply_axpy)(const cairn_gemm *gemm, float *scratch);
void ISA(sum_k_blocks)(const cairn_gemm *gemm, float *sums, int64_t pitch);
void ISA(multiply_dot)(const cairn_gemm *gemm, float *scratch, word_format format);
void ISA(multiply_small)(const cairn_gemm *gemm, int64_t a_shift, int64_t b_shift, float *scratch);

#endif
