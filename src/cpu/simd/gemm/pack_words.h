/* Packs the factors whose words hold several elements. `k_size` counts elements, and is padded with
 * zeros to whole words. */
#ifndef CAIRN_CPU_SIMD_GEMM_PACK_WORDS_H
#define CAIRN_CPU_SIMD_GEMM_PACK_WORDS_H

#include "cpu/simd/gemm/words.h"

/* pack_b for every format but ONE_FLOAT. */
void ISA(pack_b_words)(float *packed, cairn_matrix b, int64_t k_size, int64_t columns,
                       word_format format);

/* Packs rows of words that are `pitch` apart, and padded with zeros to whole vectors. */
void ISA(pack_rows)(float *to, int64_t pitch, cairn_matrix a, int64_t rows, int64_t k_size,
                    word_format format);

#endif
