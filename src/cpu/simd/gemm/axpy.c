/* Few rows, with each row of b contiguous. Several streams, each through its own part of a slab of
 * b, pass sums that stay in L1. */
#include "cpu/simd/gemm/gemm.h"

enum {
    TILE_ROWS = VEC_REGISTERS == 32 ? 4 : 2,
    STRIP_FLOATS = 4096, /* the sums held at once, over all rows */
    LEAST_STRIP = 1024   /* columns: shorter runs of b do not stream */
};

/* More rows of b at once mean fewer passes over the sums, but each needs registers for `a`. */
#define STREAMS(rows) ((rows) == 1 ? 8 : 4)

typedef struct streams {
    const float *a; /* rows are CAIRN_SLAB_K_BLOCK apart */
    const char *b;
    int64_t b_step;  /* bytes from row to row */
    int64_t spacing; /* rows from stream to stream */
    float *sums;
    int64_t pitch, columns;
} streams;

ALWAYS_INLINE void add_vector(const streams *from, vec a[TILE_ROWS][STREAMS(1)], int64_t column,
                              int64_t count, int rows, int depth, cairn_dtype dtype) {
    vec sums[TILE_ROWS];
    UNROLLED for (int i = 0; i < rows; i++) sums[i] =
        vec_load(from->sums + i * from->pitch + column);
    UNROLLED for (int k = 0; k < depth; k++) {
        vec b = vec_load_some(
            from->b + k * from->spacing * from->b_step + column * float_bytes(dtype), count, dtype);
        UNROLLED for (int i = 0; i < rows; i++) sums[i] = vec_fma(a[i][k], b, sums[i]);
    }
    UNROLLED for (int i = 0; i < rows; i++)
        vec_store(from->sums + i * from->pitch + column, sums[i]);
}

ALWAYS_INLINE void add_streams(const streams *given, int rows, int depth, cairn_dtype dtype) {
    const streams from = *given;
    const int64_t line = CAIRN_CACHE_LINE / float_bytes(dtype);
    vec a[TILE_ROWS][STREAMS(1)];
    UNROLLED for (int64_t i = 0; i < (int64_t)rows * depth; i++) a[i / depth][i % depth] =
        vec_splat(from.a[i / depth * CAIRN_SLAB_K_BLOCK + i % depth * from.spacing]);
    int64_t column = 0;
    for (; column + line <= from.columns; column += line) {
        UNROLLED for (int64_t step = 0; step < line; step += VEC_LANES)
            add_vector(&from, a, column + step, VEC_LANES, rows, depth, dtype);
    }
    for (; column < from.columns; column += VEC_LANES)
        add_vector(&from, a, column, from.columns - column, rows, depth, dtype);
}

/* Adds `depth` rows of b, which is 1 or STREAMS(rows), to every row of sums. */
ALWAYS_INLINE void add_to_rows(streams from, int64_t rows, int64_t depth, cairn_dtype dtype) {
    for (int64_t left = rows, taken = 0; left > 0; left -= taken) {
        taken = depth == 1 || left == 1 ? 1 : (left >= TILE_ROWS ? TILE_ROWS : 2);
        if (depth == 1)
            add_streams(&from, 1, 1, dtype);
        else if (rows == 1)
            add_streams(&from, 1, STREAMS(1), dtype);
        else if (taken == 1)
            add_streams(&from, 1, STREAMS(2), dtype);
        else if (taken < TILE_ROWS)
            add_streams(&from, 2, STREAMS(2), dtype);
        else
            add_streams(&from, TILE_ROWS, STREAMS(2), dtype);
        from.a += taken * CAIRN_SLAB_K_BLOCK;
        from.sums += taken * from.pitch;
    }
}

static int64_t strip_pitch(int64_t rows, int64_t columns) {
    int64_t strips = cairn_ceil_div(columns, cairn_max(STRIP_FLOATS / rows, LEAST_STRIP));
    return cairn_round_up(cairn_ceil_div(columns, strips), LINE_FLOATS);
}

int64_t ISA(axpy_floats)(int64_t rows, int64_t columns, int64_t depth) {
    (void)depth;
    return rows *
           (CAIRN_SLAB_K_BLOCK + 2 * cairn_round_up(cairn_min(columns, STRIP_FLOATS), LINE_FLOATS));
}

static void sum_slab(streams from, int64_t rows, int64_t depth, cairn_dtype dtype) {
    memset(from.sums, 0, (size_t)(rows * from.pitch) * sizeof(float));
    from.spacing = depth / STREAMS(rows);
    for (int64_t k = 0; k < depth; k++) {
        streams at = from;
        at.a += k;
        at.b += k * from.b_step;
        if (k < from.spacing || k >= from.spacing * STREAMS(rows))
            WITH_FLOAT_DTYPE(dtype, add_to_rows, at, rows, k < from.spacing ? STREAMS(rows) : 1);
    }
}

static void add_slab(float *totals, const float *slab, int64_t count) {
    for (int64_t i = 0; i < count; i += VEC_LANES)
        vec_store(totals + i, vec_load(totals + i) + vec_load(slab + i));
}

void ISA(join_slabs)(const cairn_gemm *product, float *sums, int64_t pitch) {
    int64_t count = product->rows * pitch;
    for (int64_t slab = 1; slab * CAIRN_SLAB_K_BLOCK < product->depth; slab++)
        add_slab(sums, sums + slab * count, count);
    ISA(finish_block)(product, 0, 0, sums, pitch, product->rows, product->columns);
}

void ISA(multiply_axpy)(const cairn_gemm *product, float *scratch) {
    int64_t rows = product->rows;
    int64_t pitch = strip_pitch(rows, product->columns);
    int64_t bytes = float_bytes(product->b.dtype);
    float *totals = scratch + rows * CAIRN_SLAB_K_BLOCK;
    float *slab = totals + rows * pitch;
    for (int64_t left = 0; left < product->columns; left += pitch) {
        streams from = {.a = scratch,
                        .b_step = product->b.row_stride * bytes,
                        .pitch = pitch,
                        .columns = cairn_min(pitch, product->columns - left)};
        for (int64_t k = 0; k < product->depth; k += CAIRN_SLAB_K_BLOCK) {
            int64_t depth = cairn_min(CAIRN_SLAB_K_BLOCK, product->depth - k);
            widen_block(scratch, CAIRN_SLAB_K_BLOCK, cairn_matrix_from(product->a, 0, k), rows,
                        depth);
            from.b = cairn_matrix_from(product->b, k, left).data;
            from.sums = k == 0 ? totals : slab;
            sum_slab(from, rows, depth, product->b.dtype);
            if (k > 0)
                add_slab(totals, slab, rows * pitch);
        }
        ISA(finish_block)(product, 0, left, totals, pitch, rows, from.columns);
    }
}
