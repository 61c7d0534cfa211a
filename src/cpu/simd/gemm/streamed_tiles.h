/* The tiles that stream a weight, for streamed.c. K counts words. */
#ifndef CAIRN_CPU_SIMD_GEMM_STREAMED_TILES_H
#define CAIRN_CPU_SIMD_GEMM_STREAMED_TILES_H

#include "cpu/simd/gemm/microkernel.h"

enum {
    /* A **span** of a packed strip. Two of them, and the rows' parts and sums, fit 32 KiB of L1. */
    SPAN_BYTES = 12 << 10,
    SPAN_WORDS = SPAN_BYTES / 4 / TILE_COLUMNS,
    /* The sums that are finished together, which repays a call of the epilogue. */
    STREAMED_COLUMNS = 128,
    STREAMED_PITCH = STREAMED_COLUMNS + LINE_FLOATS,
    /* One tile takes all rows, where the weight is not packed. */
    MOST_COLUMN_ROWS = VEC_REGISTERS == 32 ? 24 : 12
};

_Static_assert(CAIRN_PACKED_K_BLOCK % SPAN_WORDS == 0 && SPAN_WORDS % VEC_LANES == 0,
               "a span lies in one block of K, and is whole vectors");

typedef struct streamed {
    const float *a; /* for each span, each row's words */
    int64_t rows, words;
    word_format format;
    float *carried; /* room for a strip's sums */
} streamed;

/* For a weight that is not packed, the rows are padded to this many. */
static inline int64_t column_tile_rows(int64_t rows) {
    return rows == 1 ? 1 : cairn_round_up(rows, rows <= 8 ? 2 : 4);
}

/* Each gives the sums of some of b's columns, in rows of STREAMED_PITCH. The first takes whole
 * strips of a packed weight. The second takes any columns that are contiguous, in whole words. */
void ISA(stream_strips)(const streamed *self, cairn_matrix b, int64_t columns, float *sums);
void ISA(stream_columns)(const streamed *self, cairn_matrix b, int64_t columns, float *sums);

/* The kinds of b, as ROW(name, format, dtype). Words of several elements pass for float32. */
#ifdef CAIRN_FOR_AVX512
#define STREAMED_PAIRS(ROW) ROW(bfloat16_pairs, TWO_BFLOAT16, CAIRN_FLOAT32)
#else
#define STREAMED_PAIRS(ROW)
#endif
#define STREAMED_KINDS(ROW)                                                                        \
    ROW(floats, ONE_FLOAT, CAIRN_FLOAT32)                                                          \
    ROW(widened_bfloat16, ONE_FLOAT, CAIRN_BFLOAT16)                                               \
    ROW(widened_float16, ONE_FLOAT, CAIRN_FLOAT16) STREAMED_PAIRS(ROW)

#define KIND_NUMBER(name, format, dtype) STREAMED_##name,
enum { STREAMED_KINDS(KIND_NUMBER) };

/* b's place in that list. */
static inline int streamed_kind(word_format b_format, cairn_dtype b_dtype) {
#define RETURN_IF_KIND(name, format, dtype)                                                        \
    if (b_format == (format) && (b_format != ONE_FLOAT || b_dtype == (dtype)))                     \
        return STREAMED_##name;
    STREAMED_KINDS(RETURN_IF_KIND)
    return STREAMED_floats;
}

static inline int64_t word_bytes(word_format format, cairn_dtype dtype) {
    return float_bytes(dtype) * word_depth(format);
}

#endif
