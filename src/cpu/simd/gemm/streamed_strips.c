/* All rows pass one span of a packed weight while the next span arrives. */
#include "cpu/simd/gemm/streamed_tiles.h"

typedef struct span_tile {
    const float *a;
    const char *b;
    int64_t words;
    float *carried;     /* the sums of this block of K so far, in rows of TILE_COLUMNS */
    float *sums;        /* of the blocks of K so far; NULL unless the span ends one */
    bool continues;     /* the span is not its block's first */
    bool has_sums;      /* nor is its block */
    int64_t ahead, gap; /* the first address to prefetch, and the bytes to the next */
} span_tile;

ALWAYS_INLINE void add_step(vec sums[TILE_ROWS][TILE_VECTORS], const float *a, const char *b,
                            int rows, word_format format, cairn_dtype dtype) {
    vec across[TILE_VECTORS];
    UNROLLED for (int64_t j = 0; j < TILE_VECTORS; j++) across[j] =
        vec_load_as(b + j * VEC_LANES * float_bytes(dtype), dtype);
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        const vec down = splat_word(a + i * SPAN_WORDS);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) sums[i][j] =
            add_products(sums[i][j], down, across[j], format);
    }
}

/* How often a tile prefetches in UNROLLED_STEPS: enough for all that it reads, or for half. */
ALWAYS_INLINE int64_t prefetches_a_round(bool is_alone, int64_t bytes) {
    return cairn_ceil_div(bytes * UNROLLED_STEPS * TILE_COLUMNS,
                          (is_alone ? 1 : 2) * (int64_t)CAIRN_CACHE_LINE);
}

ALWAYS_INLINE void multiply_tile(const span_tile *work, int rows, bool is_alone, word_format format,
                                 cairn_dtype dtype) {
    const int64_t pitch = TILE_COLUMNS * float_bytes(dtype);
    const int64_t prefetches = prefetches_a_round(is_alone, float_bytes(dtype));
    const int64_t gap = work->gap;
    float *const carried = work->carried;
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int64_t i = 0; i < (int64_t)rows * TILE_VECTORS; i++)
        sums[i / TILE_VECTORS][i % TILE_VECTORS] =
            work->continues ? vec_load(carried + i * VEC_LANES) : vec_splat(0);
    const float *a = work->a;
    const float *const end = a + work->words;
    const char *b = work->b;
    int64_t ahead = work->ahead;
    ROLLED for (; end - a >= UNROLLED_STEPS; a += UNROLLED_STEPS, b += UNROLLED_STEPS * pitch) {
        UNROLLED for (int64_t k = 0; k < UNROLLED_STEPS; k++) {
            UNROLLED for (int64_t i = k; i < prefetches; i += UNROLLED_STEPS) {
                vec_prefetch_near(NULL, ahead);
                ahead = opaque(ahead + gap);
            }
            add_step(sums, a + k, b + k * pitch, rows, format, dtype);
        }
    }
    ROLLED for (; a < end; a++, b += pitch) add_step(sums, a, b, rows, format, dtype);
    float *const to = work->sums ? work->sums : carried;
    const int64_t to_pitch = work->sums ? STREAMED_PITCH : TILE_COLUMNS;
    const bool adds = work->sums && work->has_sums;
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        UNROLLED for (int64_t j = 0; j < TILE_VECTORS; j++) {
            float *place = to + i * to_pitch + j * VEC_LANES;
            vec_store(place, adds ? sums[i][j] + vec_load(place) : sums[i][j]);
        }
    }
}

/* Tiles that share a span have at least half of TILE_ROWS. */
#define TILE_CASE(count, format, dtype)                                                            \
    case count:                                                                                    \
        if (is_alone || 2 * (count) < TILE_ROWS)                                                   \
            multiply_tile(work, count, true, format, dtype);                                       \
        else                                                                                       \
            multiply_tile(work, count, false, format, dtype);                                      \
        break;
#define DEFINE_TILES(name, format, dtype)                                                          \
    static void multiply_##name(const span_tile *work, int64_t rows, bool is_alone) {              \
        switch (rows) {                                                                            \
            TILE_CASE(1, format, dtype)                                                            \
            TILE_CASE(2, format, dtype)                                                            \
            TILE_CASE(3, format, dtype)                                                            \
            TILE_CASE(4, format, dtype)                                                            \
            TILE_CASE(5, format, dtype)                                                            \
            TILE_CASE(6, format, dtype)                                                            \
        }                                                                                          \
    }
#define LIST_TILES(name, format, dtype) multiply_##name,

STREAMED_KINDS(DEFINE_TILES)

/* Strips follow each other in memory, so the end of one prefetches the next. */
static void multiply_strip(const streamed *self, cairn_matrix b, float *sums) {
    static void (*const kinds[])(const span_tile *, int64_t, bool) = {STREAMED_KINDS(LIST_TILES)};
    const int kind = streamed_kind(self->format, b.dtype);
    const int64_t bytes = word_bytes(self->format, b.dtype);
    const int64_t pitch = TILE_COLUMNS * bytes;
    const int64_t tiles = cairn_ceil_div(self->rows, TILE_ROWS);
    const int64_t height = self->rows / tiles;
    const int64_t taller = self->rows % tiles;
    const int64_t prefetches = prefetches_a_round(tiles == 1, bytes);
    span_tile work = {.gap = cairn_ceil_div(UNROLLED_STEPS * pitch, tiles * prefetches)};
    for (int64_t k = 0; k < self->words; k += SPAN_WORDS) {
        const int64_t end = cairn_min(k + SPAN_WORDS, self->words);
        const bool ends_block = end % CAIRN_PACKED_K_BLOCK == 0 || end == self->words;
        work.words = end - k;
        work.b = b.data + k * pitch;
        work.continues = k % CAIRN_PACKED_K_BLOCK > 0;
        work.has_sums = k >= CAIRN_PACKED_K_BLOCK;
        work.ahead = (int64_t)(uintptr_t)work.b + SPAN_WORDS * pitch;
        for (int64_t tile = 0, top = 0, rows = 0; tile < tiles; tile++, top += rows) {
            rows = height + (tile < taller);
            work.a = self->a + k * self->rows + top * SPAN_WORDS;
            work.carried = self->carried + top * TILE_COLUMNS;
            work.sums = ends_block ? sums + top * STREAMED_PITCH : NULL;
            kinds[kind](&work, rows, tiles == 1);
            work.ahead += work.words / UNROLLED_STEPS * prefetches * work.gap;
        }
    }
}

void ISA(stream_strips)(const streamed *self, cairn_matrix b, int64_t columns, float *sums) {
    for (int64_t left = 0; left < columns; left += TILE_COLUMNS)
        multiply_strip(self, cairn_matrix_from(b, 0, left), sums + left);
}
