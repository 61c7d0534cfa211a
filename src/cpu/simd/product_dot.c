/* Few rows, with each column of b contiguous: a linear layer's weights. Memory sets the speed, so b
 * is read once, in place, and fetched ahead. */
#include "cpu/simd/product.h"

enum {
    TILE_ROWS = 4,
    TILE_COLUMNS = VEC_REGISTERS == 32 ? 4 : 3,
    /* Whole columns of usual weights, so that b streams in order. It fixes this path's bits. */
    DOT_DEPTH = 4096,
    STRIP = 768 /* the columns whose sums are held at once */
};

typedef struct dots {
    const float *a; /* widened, and padded with zeros to whole vectors */
    int64_t a_pitch, depth;
    const char *columns[TILE_COLUMNS];
    int64_t ahead; /* bytes from a column to the one to fetch */
    float *sums;
    int64_t sums_pitch;
} dots;

ALWAYS_INLINE void add_products(vec sums[TILE_ROWS][TILE_COLUMNS], const dots *tile, int64_t k,
                                int64_t count, int rows, cairn_dtype dtype) {
    vec b[TILE_COLUMNS];
    UNROLLED for (int j = 0; j < TILE_COLUMNS; j++) b[j] =
        vec_load_some(tile->columns[j] + k * float_bytes(dtype), count, dtype);
    UNROLLED for (int i = 0; i < rows; i++) {
        vec a = vec_load(tile->a + i * tile->a_pitch + k);
        UNROLLED for (int j = 0; j < TILE_COLUMNS; j++) sums[i][j] = vec_fma(a, b[j], sums[i][j]);
    }
}

ALWAYS_INLINE void multiply_tile(const dots *given, int rows, cairn_dtype dtype) {
    const dots tile = *given;
    const int64_t line = CAIRN_CACHE_LINE / float_bytes(dtype);
    vec sums[TILE_ROWS][TILE_COLUMNS];
    UNROLLED for (int i = 0; i < rows * TILE_COLUMNS; i++) sums[i / TILE_COLUMNS][i % TILE_COLUMNS] =
        vec_splat(0);
    int64_t k = 0;
    for (; k + line <= tile.depth; k += line) {
        UNROLLED for (int j = 0; j < TILE_COLUMNS; j++)
            vec_fetch(tile.columns[j], k * float_bytes(dtype) + tile.ahead);
        UNROLLED for (int64_t step = 0; step < line; step += VEC_LANES)
            add_products(sums, &tile, k + step, VEC_LANES, rows, dtype);
    }
    for (; k < tile.depth; k += VEC_LANES)
        add_products(sums, &tile, k, tile.depth - k, rows, dtype);
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < TILE_COLUMNS; j++) tile.sums[i * tile.sums_pitch + j] +=
            vec_sum(sums[i][j]);
    }
}

ALWAYS_INLINE void multiply_rows(const dots *tile, int64_t rows, cairn_dtype dtype) {
    if (rows >= 4)
        multiply_tile(tile, 4, dtype);
    else if (rows == 3)
        multiply_tile(tile, 3, dtype);
    else if (rows == 2)
        multiply_tile(tile, 2, dtype);
    else
        multiply_tile(tile, 1, dtype);
}

/* An odd number of lines apart, so that rows do not share cache sets. */
static int64_t a_pitch(int64_t depth) {
    return (cairn_ceil_div(cairn_min(depth, DOT_DEPTH), LINE_FLOATS) | 1) * LINE_FLOATS;
}

static int64_t sums_pitch(int64_t columns) {
    return cairn_round_up(cairn_min(columns, STRIP) + TILE_COLUMNS, LINE_FLOATS);
}

int64_t ISA(dot_floats)(int64_t rows, int64_t columns, int64_t depth) {
    return rows * (a_pitch(depth) + sums_pitch(columns));
}

static void add_strip(const cairn_product *product, cairn_matrix b, int64_t columns, int64_t depth,
                      const float *a, float *sums) {
    int64_t step = b.column_stride * float_bytes(b.dtype);
    dots tile = {.a_pitch = a_pitch(product->depth),
                 .depth = depth,
                 .ahead = step * TILE_COLUMNS * cairn_ceil_div(FETCH_BYTES, TILE_COLUMNS * depth * float_bytes(b.dtype)),
                 .sums_pitch = sums_pitch(product->columns)};
    for (int64_t left = 0; left < columns; left += TILE_COLUMNS) {
        for (int j = 0; j < TILE_COLUMNS; j++)
            tile.columns[j] = b.data + cairn_min(left + j, columns - 1) * step;
        for (int64_t top = 0; top < product->rows; top += TILE_ROWS) {
            tile.a = a + top * tile.a_pitch;
            tile.sums = sums + top * tile.sums_pitch + left;
            WITH_FLOAT_DTYPE(b.dtype, multiply_rows, &tile, product->rows - top);
        }
    }
}

void ISA(multiply_dot)(const cairn_product *product, float *scratch) {
    int64_t rows = product->rows;
    int64_t pitch = a_pitch(product->depth);
    float *sums = scratch + rows * pitch;
    for (int64_t left = 0; left < product->columns; left += STRIP) {
        int64_t columns = cairn_min(STRIP, product->columns - left);
        memset(sums, 0, (size_t)(rows * sums_pitch(product->columns)) * sizeof(float));
        for (int64_t k = 0; k < product->depth; k += DOT_DEPTH) {
            int64_t depth = cairn_min(DOT_DEPTH, product->depth - k);
            if (left == 0 || product->depth > DOT_DEPTH) {
                for (int64_t row = 0; row < rows; row++)
                    vec_store(scratch + row * pitch + (depth - 1) / VEC_LANES * VEC_LANES,
                              vec_splat(0));
                widen_block(scratch, pitch, cairn_matrix_from(product->a, 0, k), rows, depth);
            }
            add_strip(product, cairn_matrix_from(product->b, k, left), columns, depth, scratch,
                      sums);
        }
        ISA(finish_block)(product, 0, left, sums, sums_pitch(product->columns), rows, columns);
    }
}
