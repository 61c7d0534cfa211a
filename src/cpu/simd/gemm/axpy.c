/* The GEMM for few rows of `a`, with each row of b contiguous. Several rows of b, spread over one K
 * block, are read as parallel streams and added to sums that stay in L1.
 *
 * int8 factors are multiplied as floats, which hold one K block's sums exactly. The blocks are then
 * added as integers. */
#include "cpu/simd/gemm/blocks.h"
#include "cpu/simd/gemm/paths.h"

enum {
    TILE_ROWS = VEC_REGISTERS == 32 ? 4 : 2,
    STRIP_FLOATS = 4096, /* the sums held at once, over all rows */
    LEAST_STRIP = 1024   /* columns: shorter runs of b do not stream */
};

_Static_assert(CAIRN_AXPY_K_BLOCK * 128 * 128 <= 1 << 24, "a block's int8 sums must fit a float");

/* More rows of b at once mean fewer sweeps over the sums, but each needs registers for `a`. */
#define STREAMS(rows) ((rows) == 1 ? 8 : 4)

typedef struct streams {
    const float *a; /* rows are CAIRN_AXPY_K_BLOCK apart */
    const char *b;
    int64_t b_step;  /* bytes from row to row */
    int64_t spacing; /* rows from stream to stream */
    float *sums;
    int64_t pitch, columns;
} streams;

ALWAYS_INLINE int64_t element_bytes(cairn_dtype dtype) {
    return dtype == CAIRN_INT8 ? 1 : float_bytes(dtype);
}

ALWAYS_INLINE vec load_elements(const char *from, int64_t count, cairn_dtype dtype) {
    if (dtype != CAIRN_INT8)
        return vec_load_some(from, count, dtype);
    if (count >= VEC_LANES)
        return __builtin_convertvector(vec_load_signed_bytes(from), vec);
    const vec_bits few = vec_load_bytes(from, count);
    return __builtin_convertvector(vec_load_signed_bytes(&few), vec);
}

ALWAYS_INLINE void add_vector(const streams *from, vec a[TILE_ROWS][STREAMS(1)], int64_t column,
                              int64_t count, int rows, int k_size, cairn_dtype dtype) {
    vec sums[TILE_ROWS];
    UNROLLED for (int i = 0; i < rows; i++) sums[i] =
        vec_load(from->sums + i * from->pitch + column);
    UNROLLED for (int k = 0; k < k_size; k++) {
        vec b = load_elements(from->b + k * from->spacing * from->b_step +
                                  column * element_bytes(dtype),
                              count, dtype);
        UNROLLED for (int i = 0; i < rows; i++) sums[i] = vec_fma(a[i][k], b, sums[i]);
    }
    UNROLLED for (int i = 0; i < rows; i++)
        vec_store(from->sums + i * from->pitch + column, sums[i]);
}

ALWAYS_INLINE void add_streams(const streams *given, int rows, int k_size, cairn_dtype dtype) {
    const streams from = *given;
    const int64_t line = CAIRN_CACHE_LINE / element_bytes(dtype);
    vec a[TILE_ROWS][STREAMS(1)];
    UNROLLED for (int64_t i = 0; i < (int64_t)rows * k_size; i++) a[i / k_size][i % k_size] =
        vec_splat(from.a[i / k_size * CAIRN_AXPY_K_BLOCK + i % k_size * from.spacing]);
    int64_t column = 0;
    for (; column + line <= from.columns; column += line) {
        UNROLLED for (int64_t step = 0; step < line; step += VEC_LANES)
            add_vector(&from, a, column + step, VEC_LANES, rows, k_size, dtype);
    }
    for (; column < from.columns; column += VEC_LANES)
        add_vector(&from, a, column, from.columns - column, rows, k_size, dtype);
}

/* Adds `k_size` rows of b, which is 1 or STREAMS(rows), to every row of sums. */
ALWAYS_INLINE void add_to_rows(streams from, int64_t rows, int64_t k_size, cairn_dtype dtype) {
    for (int64_t left = rows, taken = 0; left > 0; left -= taken) {
        taken = k_size == 1 || left == 1 ? 1 : (left >= TILE_ROWS ? TILE_ROWS : 2);
        if (k_size == 1)
            add_streams(&from, 1, 1, dtype);
        else if (rows == 1)
            add_streams(&from, 1, STREAMS(1), dtype);
        else if (taken == 1)
            add_streams(&from, 1, STREAMS(2), dtype);
        else if (taken < TILE_ROWS)
            add_streams(&from, 2, STREAMS(2), dtype);
        else
            add_streams(&from, TILE_ROWS, STREAMS(2), dtype);
        from.a += taken * CAIRN_AXPY_K_BLOCK;
        from.sums += taken * from.pitch;
    }
}

static int64_t strip_pitch(int64_t rows, int64_t columns) {
    int64_t strips = cairn_ceil_div(columns, cairn_max(STRIP_FLOATS / rows, LEAST_STRIP));
    return cairn_round_up(cairn_ceil_div(columns, strips), LINE_FLOATS);
}

int64_t ISA(axpy_floats)(int64_t rows, int64_t columns, int64_t k_size) {
    (void)k_size;
    return rows *
           (CAIRN_AXPY_K_BLOCK + 2 * cairn_round_up(cairn_min(columns, STRIP_FLOATS), LINE_FLOATS));
}

static void multiply_k_block(streams from, int64_t rows, int64_t k_size, cairn_dtype dtype) {
    memset(from.sums, 0, (size_t)(rows * from.pitch) * sizeof(float));
    from.spacing = k_size / STREAMS(rows);
    for (int64_t k = 0; k < k_size; k++) {
        streams at = from;
        at.a += k;
        at.b += k * from.b_step;
        if (k >= from.spacing && k < from.spacing * STREAMS(rows))
            continue;
        const int64_t taken = k < from.spacing ? STREAMS(rows) : 1;
        if (dtype == CAIRN_INT8)
            add_to_rows(at, rows, taken, CAIRN_INT8);
        else
            WITH_FLOAT_DTYPE(dtype, add_to_rows, at, rows, taken);
    }
    for (int64_t i = 0; dtype == CAIRN_INT8 && i < rows * from.pitch; i += VEC_LANES)
        vec_store(from.sums + i, (vec) __builtin_convertvector(vec_load(from.sums + i), vec_ints));
}

static void widen_rows(float *to, cairn_matrix a, int64_t rows, int64_t k_size) {
    widen_block(to, CAIRN_AXPY_K_BLOCK, a, rows, k_size);
    for (int64_t i = 0; a.dtype == CAIRN_INT8 && i < rows * CAIRN_AXPY_K_BLOCK; i += VEC_LANES)
        vec_store(to + i, __builtin_convertvector((vec_ints)vec_load(to + i), vec));
}

static void add_partial_sums(const cairn_gemm *gemm, float *totals, const float *k_block,
                             int64_t count) {
    const word_format format = gemm->out.dtype == CAIRN_INT32 ? TWO_INT16 : ONE_FLOAT;
    for (int64_t i = 0; i < count; i += VEC_LANES)
        vec_store(totals + i, add_sums(vec_load(totals + i), vec_load(k_block + i), format));
}

void ISA(sum_k_blocks)(const cairn_gemm *gemm, float *sums, int64_t pitch) {
    int64_t count = gemm->rows * pitch;
    for (int64_t k_block = 1; k_block * CAIRN_AXPY_K_BLOCK < gemm->k_size; k_block++)
        add_partial_sums(gemm, sums, sums + k_block * count, count);
    ISA(finish_block)(gemm, 0, 0, sums, pitch, gemm->rows, gemm->columns);
}

void ISA(multiply_axpy)(const cairn_gemm *gemm, float *scratch) {
    int64_t rows = gemm->rows;
    int64_t pitch = strip_pitch(rows, gemm->columns);
    int64_t bytes = element_bytes(gemm->b.dtype);
    float *totals = scratch + rows * CAIRN_AXPY_K_BLOCK;
    float *k_block = totals + rows * pitch;
    for (int64_t left = 0; left < gemm->columns; left += pitch) {
        streams from = {.a = scratch,
                        .b_step = gemm->b.row_stride * bytes,
                        .pitch = pitch,
                        .columns = cairn_min(pitch, gemm->columns - left)};
        for (int64_t k = 0; k < gemm->k_size; k += CAIRN_AXPY_K_BLOCK) {
            int64_t k_size = cairn_min(CAIRN_AXPY_K_BLOCK, gemm->k_size - k);
            widen_rows(scratch, cairn_matrix_from(gemm->a, 0, k), rows, k_size);
            from.b = cairn_matrix_from(gemm->b, k, left).data;
            from.sums = k == 0 ? totals : k_block;
            multiply_k_block(from, rows, k_size, gemm->b.dtype);
            if (k > 0)
                add_partial_sums(gemm, totals, k_block, rows * pitch);
        }
        ISA(finish_block)(gemm, 0, left, totals, pitch, rows, from.columns);
    }
}
