/* The packed path for few rows and an [N, K] weight, which takes about as long to read from memory
 * as to multiply. The two overlap only if the weight is prefetched evenly, a little ahead, and
 * straight into L1. Each sum is still added up in the packed path's order. */
#include "cpu/simd/gemm/streamed_tiles.h"

#include "cpu/simd/gemm/pack_words.h"
#include "cpu/simd/gemm/paths.h"

enum {
    MOST_ROWS = 48,
    /* Each tile widens the weight again, where the other way's copy serves all rows. */
    MOST_WIDENING_ROWS = 24
};

/* All of `a` is packed at once, and read again for each strip. */
int64_t ISA(streamed_floats)(int64_t rows, int64_t k_size) {
    rows = column_tile_rows(cairn_min(rows, MOST_ROWS));
    return rows * (TILE_COLUMNS + STREAMED_PITCH) +
           cairn_min(rows * cairn_round_up(k_size, SPAN_WORDS), l2_floats());
}

static int64_t streamed_columns(const cairn_gemm *gemm, const streamed *work) {
    const bool is_widened = gemm->b.dtype != factor_dtype(work->format);
    if (gemm->indirect || gemm->b_is_cached || is_integer(work->format) ||
        gemm->k_size % word_depth(work->format) != 0 ||
        work->rows * cairn_round_up(work->words, SPAN_WORDS) > l2_floats())
        return 0;
    if (!gemm->b_is_packed)
        return gemm->b.row_stride == 1 && gemm->rows <= MOST_COLUMN_ROWS ? gemm->columns : 0;
    if (gemm->rows > (is_widened ? MOST_WIDENING_ROWS : MOST_ROWS))
        return 0;
    return gemm->columns - gemm->columns % TILE_COLUMNS;
}

int64_t ISA(multiply_streamed)(const cairn_gemm *gemm, float *scratch, word_format format) {
    const int64_t rows = gemm->b_is_packed ? gemm->rows : column_tile_rows(gemm->rows);
    const int64_t depth = word_depth(format);
    streamed work = {NULL, rows, gemm->k_size / depth, format, scratch};
    const int64_t end = streamed_columns(gemm, &work);
    if (end == 0)
        return 0;
    float *const sums = scratch + rows * TILE_COLUMNS;
    float *const a = sums + rows * STREAMED_PITCH;
    for (int64_t k = 0; k < work.words; k += SPAN_WORDS) {
        const cairn_matrix span = cairn_matrix_from(gemm->a, 0, k * depth);
        const int64_t elements = cairn_min(SPAN_WORDS, work.words - k) * depth;
        ISA(pack_rows)(a + k * rows, SPAN_WORDS, span, gemm->rows, elements, format);
        memset(a + k * rows + gemm->rows * SPAN_WORDS, 0,
               (size_t)(rows - gemm->rows) * SPAN_WORDS * sizeof(float));
    }
    work.a = a;
    for (int64_t left = 0; left < end; left += STREAMED_COLUMNS) {
        const int64_t columns = cairn_min(STREAMED_COLUMNS, end - left);
        (gemm->b_is_packed ? ISA(stream_strips) : ISA(stream_columns))(
            &work, cairn_matrix_from(gemm->b, 0, left), columns, sums);
        ISA(finish_block)(gemm, 0, left, sums, STREAMED_PITCH, gemm->rows, columns);
    }
    return end;
}
