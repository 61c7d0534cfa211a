/* Few rows, with each column of b contiguous: a linear layer's weights. Memory sets the speed, so b
 * is read once, in place. */
#include "cpu/simd/gemm/gemm.h"

enum {
    TILE_ROWS = 4,
    /* A tile's columns are far apart, and each walks its own part of b. Eight such streams draw a
     * third more from memory than one does; with more rows there are registers for fewer. */
    WIDE = 8,
    WIDE_ROWS = VEC_REGISTERS == 32 ? 2 : 1,
    NARROW = VEC_REGISTERS == 32 ? 6 : 3,
    STRIP = 1536 /* the columns whose sums are held at once */
};

typedef struct dots {
    const float *a; /* widened, and padded with zeros to whole vectors */
    int64_t a_pitch, depth;
    const char *columns[WIDE];
    int64_t ahead, pace; /* bytes to what to fetch first, or 0; and on from it for each line read */
    float *sums;
    int64_t sums_pitch, spacing; /* from row to row, and from one of the columns to the next */
} dots;

ALWAYS_INLINE void add_products(vec sums[TILE_ROWS][WIDE], const dots *tile, int64_t k,
                                int64_t count, int rows, int columns, cairn_dtype dtype) {
    vec b[WIDE];
    UNROLLED for (int j = 0; j < columns; j++) b[j] =
        vec_load_some(tile->columns[j] + k * float_bytes(dtype), count, dtype);
    UNROLLED for (int i = 0; i < rows; i++) {
        vec a = vec_load(tile->a + i * tile->a_pitch + k);
        UNROLLED for (int j = 0; j < columns; j++) sums[i][j] = vec_fma(a, b[j], sums[i][j]);
    }
}

ALWAYS_INLINE void multiply_tile(const dots *tile, int rows, int columns, cairn_dtype dtype) {
    const int64_t line = CAIRN_CACHE_LINE / float_bytes(dtype);
    vec sums[TILE_ROWS][WIDE];
    UNROLLED for (int i = 0; i < rows * columns; i++) sums[i / columns][i % columns] = vec_splat(0);
    int64_t k = 0;
    for (int64_t ahead = tile->ahead; k + line <= tile->depth; k += line, ahead += tile->pace) {
        if (tile->ahead) {
            UNROLLED for (int j = 0; j < columns; j++) vec_fetch(tile->columns[j], ahead);
        }
        UNROLLED for (int64_t step = 0; step < line; step += VEC_LANES)
            add_products(sums, tile, k + step, VEC_LANES, rows, columns, dtype);
    }
    for (; k < tile->depth; k += VEC_LANES)
        add_products(sums, tile, k, tile->depth - k, rows, columns, dtype);
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < columns; j++)
            tile->sums[i * tile->sums_pitch + j * tile->spacing] += vec_sum(sums[i][j]);
    }
}

ALWAYS_INLINE void multiply_rows(const dots *tile, int64_t rows, int columns, cairn_dtype dtype) {
    if (columns == WIDE && rows == 1)
        multiply_tile(tile, 1, WIDE, dtype);
    else if (columns == WIDE)
        multiply_tile(tile, WIDE_ROWS, WIDE, dtype);
    else if (rows >= 4)
        multiply_tile(tile, 4, NARROW, dtype);
    else if (rows == 3)
        multiply_tile(tile, 3, NARROW, dtype);
    else if (rows == 2)
        multiply_tile(tile, 2, NARROW, dtype);
    else
        multiply_tile(tile, 1, NARROW, dtype);
}

/* An odd number of lines apart, so that rows do not share cache sets. */
static int64_t a_pitch(int64_t depth) {
    return (cairn_ceil_div(cairn_min(depth, CAIRN_DOT_K_BLOCK), LINE_FLOATS) | 1) * LINE_FLOATS;
}

static int64_t sums_pitch(int64_t columns) {
    return cairn_round_up(cairn_min(columns, STRIP) + WIDE, LINE_FLOATS);
}

int64_t ISA(dot_floats)(int64_t rows, int64_t columns, int64_t depth) {
    return rows * (a_pitch(depth) + sums_pitch(columns));
}

/* How far ahead to fetch, or 0, for a stream that reads `run` bytes and then the same `step` bytes
 * further on. The CPU follows long streams by itself, a third faster than with help. */
static int64_t fetch_distance(int64_t step, int64_t run) {
    enum { LONG_RUN = 1024 };
    return step == run || run >= LONG_RUN ? 0 : step * cairn_ceil_div(LONG_RUN / 2, run);
}

static void add_strip(const cairn_gemm *product, cairn_matrix b, int64_t columns, int64_t depth,
                      const float *a, float *sums) {
    int streams = product->rows <= WIDE_ROWS ? WIDE : NARROW;
    int64_t bytes = float_bytes(b.dtype);
    int64_t step = b.column_stride * bytes;
    int64_t passes = cairn_ceil_div(product->rows, TILE_ROWS);
    int64_t share = depth * bytes / passes;
    dots tile = {.a_pitch = a_pitch(product->depth),
                 .pace = cairn_ceil_div(CAIRN_CACHE_LINE, passes),
                 .depth = depth,
                 .sums_pitch = sums_pitch(product->columns),
                 .spacing = cairn_ceil_div(columns, streams)};
    for (int64_t first = 0; first < tile.spacing; first++) {
        for (int j = 0; j < streams; j++)
            tile.columns[j] = b.data + cairn_min(first + j * tile.spacing, columns - 1) * step;
        for (int64_t top = 0; top < product->rows; top += TILE_ROWS) {
            /* Passes over the same columns each fetch a part of the next ones, so that memory is
             * as busy as the arithmetic lasts. */
            tile.ahead =
                passes > 1 ? step + top / TILE_ROWS * share : fetch_distance(step, depth * bytes);
            tile.a = a + top * tile.a_pitch;
            tile.sums = sums + top * tile.sums_pitch + first;
            WITH_FLOAT_DTYPE(b.dtype, multiply_rows, &tile, product->rows - top, streams);
        }
    }
}

void ISA(multiply_dot)(const cairn_gemm *product, float *scratch) {
    int64_t rows = product->rows;
    int64_t pitch = a_pitch(product->depth);
    float *sums = scratch + rows * pitch;
    for (int64_t left = 0; left < product->columns; left += STRIP) {
        int64_t columns = cairn_min(STRIP, product->columns - left);
        memset(sums, 0, (size_t)(rows * sums_pitch(product->columns)) * sizeof(float));
        for (int64_t k = 0; k < product->depth; k += CAIRN_DOT_K_BLOCK) {
            int64_t depth = cairn_min(CAIRN_DOT_K_BLOCK, product->depth - k);
            if (left == 0 || product->depth > CAIRN_DOT_K_BLOCK) {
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
