/* The GEMM of one step of a blocked loop, such as a Triton kernel's. It is too small to hide the
 * packed path's setting up, or to prefetch for itself, so it prefetches for the next step. It gives
 * the packed path's bits. */
#include "cpu/simd/gemm/pack.h"
#include "cpu/simd/gemm/paths.h"

/* The cache lines of a matrix that are yet to be prefetched. A burst takes a line of eight runs. */
typedef struct upcoming {
    const char *start;
    int64_t runs, stride, lines, line;
} upcoming;

static upcoming upcoming_of(cairn_matrix matrix, int64_t shift, int64_t rows, int64_t columns) {
    const bool along_rows = matrix.column_stride == 1;
    const int64_t bytes = float_bytes(matrix.dtype);
    if (shift == 0)
        return (upcoming){0};
    const int64_t skew = (int64_t)(((uintptr_t)matrix.data + (uint64_t)shift) % CAIRN_CACHE_LINE);
    return (upcoming){
        matrix.data + shift, along_rows ? rows : columns,
        (along_rows ? matrix.row_stride : matrix.column_stride) * bytes,
        cairn_ceil_div(skew + (along_rows ? columns : rows) * bytes, CAIRN_CACHE_LINE), 0};
}

ALWAYS_INLINE bursts take_bursts(upcoming *from, int64_t most) {
    if (from->runs <= 0)
        return (bursts){0};
    const bursts taken = {from->start + from->line * CAIRN_CACHE_LINE, from->stride,
                          CAIRN_CACHE_LINE, cairn_min(most, from->lines - from->line)};
    from->line += taken.count;
    if (from->line == from->lines) {
        from->line = 0;
        from->runs -= BURST_LINES;
        from->start += BURST_LINES * from->stride;
    }
    return taken;
}

void ISA(multiply_small)(const cairn_gemm *gemm, int64_t a_shift, int64_t b_shift, float *scratch) {
    const int64_t k_size = gemm->k_size;
    const bool is_in_place = gemm->a.dtype == CAIRN_FLOAT32 && gemm->a.column_stride == 1;
    float *const packed = scratch + (is_in_place ? 0 : gemm->rows * k_size);
    upcoming next_a = upcoming_of(gemm->a, a_shift, gemm->rows, k_size);
    upcoming next_b = upcoming_of(gemm->b, b_shift, k_size, gemm->columns);
    if (!is_in_place)
        widen_block(scratch, k_size, gemm->a, gemm->rows, k_size);
    ISA(pack_b)(packed, gemm->b, k_size, gemm->columns, ONE_FLOAT);
    register_tile work = {.a = is_in_place ? gemm->a.data : (const char *)scratch,
                          .a_pitch = (is_in_place ? gemm->a.row_stride : k_size) * 4,
                          .b_pitch = TILE_COLUMNS,
                          .k_size = k_size,
                          .bias_pitch = gemm->columns,
                          .to_pitch = gemm->columns,
                          .alpha = 1,
                          .beta = 1};
    const int64_t vectors = cairn_min(gemm->columns, TILE_COLUMNS) / VEC_LANES;
    const int64_t burst_count = cairn_ceil_div(k_size, BURST_STEPS);
    for (int64_t top = 0, rows = 0; top < gemm->rows; top += rows, work.a += rows * work.a_pitch) {
        /* Two rows cannot fill the pipeline, so the last eight are cut evenly. */
        rows = gemm->rows - top == 8 ? 4 : cairn_min(gemm->rows - top, TILE_ROWS);
        void (*const tile)(const register_tile *) =
            ISA(row_major_tiles)[ONE_FLOAT][rows / ROW_STEP - 1][vectors - 1];
        for (int64_t left = 0; left < gemm->columns; left += TILE_COLUMNS) {
            const int64_t at = top * gemm->columns + left;
            work.b = packed + left * k_size;
            work.to = (float *)gemm->out.data + at;
            work.bias = gemm->beta != 0 ? (const float *)gemm->bias.data + at : NULL;
            work.ahead = take_bursts(next_b.runs > 0 ? &next_b : &next_a, burst_count);
            tile(&work);
        }
    }
}
