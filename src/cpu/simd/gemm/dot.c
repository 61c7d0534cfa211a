/* The GEMM for few rows of `a`, with each column of b contiguous, as in a linear layer's weights.
 * It is bound by memory, so b is read once, in place. */
#include "cpu/simd/gemm/blocks.h"
#include "cpu/simd/gemm/pack_words.h"
#include "cpu/simd/gemm/paths.h"

enum {
    TILE_ROWS = 4,
    /* With one or two rows a register tile's columns are far apart, so each is its own stream
     * through b. Eight streams get a third more bandwidth than one. With more rows the arithmetic
     * hides prefetches, and the columns are neighbours. */
    MOST_STREAMING_ROWS = 2,
    WIDE = 8,
    WIDE_ROWS = VEC_REGISTERS == 32 ? 2 : 1,
    NARROW = VEC_REGISTERS == 32 ? 6 : 3,
    STRIP = 1536 /* the columns whose sums are held at once */
};

typedef struct dots {
    const float *a;         /* words, padded with zeros to whole vectors */
    const uint32_t *starts; /* for integers, what each row's sums start at */
    int64_t a_pitch, k_size;
    const char *columns[WIDE];
    /* The first prefetch's offset in bytes, or 0 for none, and its step for each line read. */
    int64_t ahead, pace;
    float *sums;
    int64_t sums_pitch, spacing; /* from row to row, and from one of the columns to the next */
} dots;

/* `k` and `count` are in elements, of b's `dtype`. */
ALWAYS_INLINE void add_vectors(vec sums[TILE_ROWS][WIDE], const dots *tile, int64_t k,
                               int64_t count, int rows, int columns, word_format format,
                               cairn_dtype dtype) {
    vec b[WIDE];
    UNROLLED for (int j = 0; j < columns; j++) b[j] =
        format == ONE_FLOAT
            ? vec_load_some(tile->columns[j] + k * float_bytes(dtype), count, dtype)
            : as_b(load_words(tile->columns[j] + k * factor_bytes(format), count, format), format);
    UNROLLED for (int i = 0; i < rows; i++) {
        vec a = vec_load(tile->a + i * tile->a_pitch + (size_t)k / (size_t)word_depth(format));
        UNROLLED for (int j = 0; j < columns; j++) sums[i][j] =
            format == ONE_FLOAT ? vec_fma(a, b[j], sums[i][j])
                                : add_products(sums[i][j], a, b[j], format);
    }
}

ALWAYS_INLINE void multiply_tile(const dots *tile, int rows, int columns, word_format format,
                                 cairn_dtype dtype) {
    const int64_t line = CAIRN_CACHE_LINE / (is_integer(format) ? 1 : float_bytes(dtype));
    const int64_t whole = VEC_LANES * word_depth(format);
    vec sums[TILE_ROWS][WIDE];
    UNROLLED for (int i = 0; i < rows * columns; i++) sums[i / columns][i % columns] = vec_splat(0);
    int64_t k = 0;
    for (int64_t ahead = tile->ahead; k + line <= tile->k_size; k += line, ahead += tile->pace) {
        if (tile->ahead) {
            UNROLLED for (int j = 0; j < columns; j++) vec_prefetch_near(tile->columns[j], ahead);
        }
        UNROLLED for (int64_t step = 0; step < line; step += whole)
            add_vectors(sums, tile, k + step, whole, rows, columns, format, dtype);
    }
    for (; k < tile->k_size; k += whole)
        add_vectors(sums, tile, k, tile->k_size - k, rows, columns, format, dtype);
    if (rows == 4 && !is_integer(format)) {
        UNROLLED for (int j = 0; j < columns; j++) {
            float totals[4];
            vec_sum_each(totals, (vec[]){sums[0][j], sums[1][j], sums[2][j], sums[3][j]});
            UNROLLED for (int i = 0; i < 4; i++)
                tile->sums[i * tile->sums_pitch + j * tile->spacing] += totals[i];
        }
        return;
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < columns; j++) {
            float *to = tile->sums + i * tile->sums_pitch + j * tile->spacing;
            if (is_integer(format))
                *(uint32_t *)to += tile->starts[i] + vec_sum_bits((vec_bits)sums[i][j]);
            else
                *to += vec_sum(sums[i][j]);
        }
    }
}

ALWAYS_INLINE void multiply_rows(const dots *tile, int64_t rows, int columns, word_format format,
                                 cairn_dtype dtype) {
    if (columns == WIDE && rows == 1)
        multiply_tile(tile, 1, WIDE, format, dtype);
    else if (columns == WIDE)
        multiply_tile(tile, WIDE_ROWS, WIDE, format, dtype);
    else if (rows >= 4)
        multiply_tile(tile, 4, NARROW, format, dtype);
    else if (rows == 3)
        multiply_tile(tile, 3, NARROW, format, dtype);
    else if (rows == 2)
        multiply_tile(tile, 2, NARROW, format, dtype);
    else
        multiply_tile(tile, 1, NARROW, format, dtype);
}

/* A function for each kind of b, which compiles much faster than one for all. */
typedef void (*tile_function)(const dots *tile, int64_t rows, int columns);

#define DEFINE_TILES(name, format, dtype)                                                          \
    static void multiply_##name(const dots *tile, int64_t rows, int columns) {                     \
        multiply_rows(tile, rows, columns, format, dtype);                                         \
    }
#define DEFINE_FORMAT(format) DEFINE_TILES(format, format, factor_dtype(format))
#define LIST_FORMAT(format) [format] = multiply_##format,

DEFINE_FORMAT(ONE_FLOAT)
DEFINE_TILES(widened_bfloat16, ONE_FLOAT, CAIRN_BFLOAT16)
DEFINE_TILES(widened_float16, ONE_FLOAT, CAIRN_FLOAT16)
NARROW_FORMATS(DEFINE_FORMAT)

static tile_function tiles_for(word_format format, cairn_dtype dtype) {
    static const tile_function functions[WORD_FORMATS] = {LIST_FORMAT(ONE_FLOAT)
                                                              NARROW_FORMATS(LIST_FORMAT)};
    if (dtype == factor_dtype(format))
        return functions[format];
    return dtype == CAIRN_BFLOAT16 ? multiply_widened_bfloat16 : multiply_widened_float16;
}

/* An odd number of lines apart, so that rows do not share cache sets. */
static int64_t a_pitch(int64_t k_size) {
    return (cairn_ceil_div(cairn_min(k_size, CAIRN_DOT_K_BLOCK), LINE_FLOATS) | 1) * LINE_FLOATS;
}

static int64_t sums_pitch(int64_t columns) {
    return cairn_round_up(cairn_min(columns, STRIP) + WIDE, LINE_FLOATS);
}

int64_t ISA(dot_floats)(int64_t rows, int64_t columns, int64_t k_size) {
    return rows * (a_pitch(k_size) + sums_pitch(columns));
}

/* The prefetch distance, or 0, for a stream that reads `run` bytes and then the same `step` bytes
 * further on. Long streams are a third faster with the hardware's prefetcher alone. */
static int64_t prefetch_distance(int64_t step, int64_t run) {
    enum { LONG_RUN = 1024 };
    return step == run || run >= LONG_RUN ? 0 : step * cairn_ceil_div(LONG_RUN / 2, run);
}

static void add_strip(const cairn_gemm *gemm, cairn_matrix b, int64_t columns, int64_t k_size,
                      const float *a, float *sums, word_format format) {
    const tile_function multiply = tiles_for(format, b.dtype);
    uint32_t starts[MOST_DOT_ROWS] = {0};
    for (int64_t row = 0; format == FOUR_INT8 && row < gemm->rows; row++)
        starts[row] = starting_sum((const char *)(a + row * a_pitch(gemm->k_size)),
                                   cairn_ceil_div(k_size, 4));
    int streams = gemm->rows <= WIDE_ROWS ? WIDE : NARROW;
    int64_t bytes = cairn_dtype_bytes(b.dtype);
    int64_t step = b.column_stride * bytes;
    int64_t sweeps = cairn_ceil_div(gemm->rows, TILE_ROWS);
    int64_t share = k_size * bytes / sweeps;
    const bool lie_apart = gemm->rows <= MOST_STREAMING_ROWS;
    const int64_t advance = lie_apart ? 1 : streams;
    dots tile = {.a_pitch = a_pitch(gemm->k_size),
                 .pace = cairn_ceil_div(CAIRN_CACHE_LINE, sweeps),
                 .k_size = k_size,
                 .sums_pitch = sums_pitch(gemm->columns),
                 .spacing = lie_apart ? cairn_ceil_div(columns, streams) : 1};
    for (int64_t first = 0; first < (lie_apart ? tile.spacing : columns); first += advance) {
        for (int j = 0; j < streams; j++)
            tile.columns[j] = b.data + cairn_min(first + j * tile.spacing, columns - 1) * step;
        for (int64_t top = 0; top < gemm->rows; top += TILE_ROWS) {
            /* Each sweep over these columns prefetches a part of the next ones, so that memory
             * stays busy for as long as the arithmetic lasts. */
            tile.ahead = lie_apart ? prefetch_distance(step, k_size * bytes)
                                   : advance * step + top / TILE_ROWS * share;
            tile.a = a + top * tile.a_pitch;
            tile.sums = sums + top * tile.sums_pitch + first;
            tile.starts = starts + top;
            multiply(&tile, gemm->rows - top, streams);
        }
    }
}

void ISA(multiply_dot)(const cairn_gemm *gemm, float *scratch, word_format format) {
    int64_t rows = gemm->rows;
    int64_t pitch = a_pitch(gemm->k_size);
    float *sums = scratch + rows * pitch;
    for (int64_t left = 0; left < gemm->columns; left += STRIP) {
        int64_t columns = cairn_min(STRIP, gemm->columns - left);
        memset(sums, 0, (size_t)(rows * sums_pitch(gemm->columns)) * sizeof(float));
        for (int64_t k = 0; k < gemm->k_size; k += CAIRN_DOT_K_BLOCK) {
            int64_t k_size = cairn_min(CAIRN_DOT_K_BLOCK, gemm->k_size - k);
            if (left == 0 || gemm->k_size > CAIRN_DOT_K_BLOCK)
                ISA(pack_rows)
            (scratch, pitch, cairn_matrix_from(gemm->a, 0, k), rows, k_size, format);
            add_strip(gemm, cairn_matrix_from(gemm->b, k, left), columns, k_size, scratch, sums,
                      format);
        }
        ISA(finish_block)(gemm, 0, left, sums, sums_pitch(gemm->columns), rows, columns);
    }
}
