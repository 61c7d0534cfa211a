/* A word is the 32 bits of a factor that one lane multiplies at a time: a float, or a few
 * neighbours along K. Kernels count K in words, and so serve every format with one loop. A `vec`
 * carries words and their sums, whatever their type. */
#ifndef CAIRN_CPU_SIMD_GEMM_WORDS_H
#define CAIRN_CPU_SIMD_GEMM_WORDS_H

#include "cpu/simd/dots.h"
#include "cpu/simd/parts.h"

typedef enum word_format {
    ONE_FLOAT,    /* widened from any float */
    TWO_BFLOAT16, /* as they are */
    TWO_INT16,    /* widened from int8, since a sum of two products of bytes may not fit int16 */
    /* VNNI multiplies signed bytes by unsigned ones. So 128 is added to each of b's, and the sums
     * start at -128 times the sum of a's row. */
    FOUR_INT8,
    WORD_FORMATS
} word_format;

/* The formats that this instruction set multiplies: ROW(format). */
#if defined(CAIRN_FOR_AVX512)
#define NARROW_FORMATS(ROW) ROW(TWO_BFLOAT16) ROW(TWO_INT16) ROW(FOUR_INT8)
#elif defined(CAIRN_FOR_AVX2)
#define NARROW_FORMATS(ROW) ROW(TWO_INT16) ROW(FOUR_INT8)
#else
#define NARROW_FORMATS(ROW) ROW(TWO_INT16)
#endif

/* Elements in a word. */
ALWAYS_INLINE int64_t word_depth(word_format format) {
    return format == ONE_FLOAT ? 1 : (format == FOUR_INT8 ? 4 : 2);
}

ALWAYS_INLINE bool is_integer(word_format format) {
    return format == TWO_INT16 || format == FOUR_INT8;
}

/* The dtype of the factors; for ONE_FLOAT, the one that needs no widening. */
ALWAYS_INLINE cairn_dtype factor_dtype(word_format format) {
    return is_integer(format) ? CAIRN_INT8 : (format == ONE_FLOAT ? CAIRN_FLOAT32 : CAIRN_BFLOAT16);
}

ALWAYS_INLINE int64_t factor_bytes(word_format format) {
    return is_integer(format) ? 1 : float_bytes(factor_dtype(format));
}

ALWAYS_INLINE vec splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (vec)(word + (vec_bits){0});
}

/* A vector of words from contiguous elements, of which only `count` are read. The rest are 0. Not
 * for ONE_FLOAT. */
ALWAYS_INLINE vec load_words(const char *from, int64_t count, word_format format) {
    if (format == TWO_INT16)
        return (vec)vec_load_to_shorts(from, count);
    return (vec)vec_load_bytes(from, count * factor_bytes(format));
}

/* b's words, as add_products takes them. */
ALWAYS_INLINE vec as_b(vec words, word_format format) {
    return format == FOUR_INT8 ? (vec)((vec_bits)words ^ 0x80808080) : words;
}

ALWAYS_INLINE vec add_products(vec sum, vec a, vec b, word_format format) {
    if (format == ONE_FLOAT)
        return vec_accumulate(sum, a, b);
    if (format == TWO_BFLOAT16)
        return vec_dot_bfloat16(sum, (vec_bits)a, (vec_bits)b);
    if (format == TWO_INT16)
        return (vec)vec_add_dot_shorts((vec_bits)sum, (vec_shorts)a, (vec_shorts)b);
    return (vec)vec_dot_bytes((vec_ints)sum, (vec_bits)b, (vec_bits)a);
}

ALWAYS_INLINE vec add_sums(vec a, vec b, word_format format) {
    return is_integer(format) ? (vec)((vec_bits)a + (vec_bits)b) : a + b;
}

/* What the FOUR_INT8 sums of a row of `a` start at. */
static inline uint32_t starting_sum(const char *row, int64_t words) {
    enum { CHAINS = 4 }; /* to hide the instruction's latency */
    vec sums[CHAINS] = {0};
    const vec offset = as_b(vec_splat(0), FOUR_INT8);
    int64_t k = 0;
    for (; k + (int64_t)CHAINS * VEC_LANES <= words; k += (int64_t)CHAINS * VEC_LANES) {
        UNROLLED for (int64_t i = 0; i < CHAINS; i++) sums[i] =
            add_products(sums[i], load_words(row + 4 * (k + i * VEC_LANES), sizeof(vec), FOUR_INT8),
                         offset, FOUR_INT8);
    }
    for (; k < words; k += VEC_LANES)
        sums[0] = add_products(sums[0], load_words(row + 4 * k, 4 * (words - k), FOUR_INT8), offset,
                               FOUR_INT8);
    return 0 - vec_sum_bits(((vec_bits)sums[0] + (vec_bits)sums[1]) +
                            ((vec_bits)sums[2] + (vec_bits)sums[3]));
}

#endif
