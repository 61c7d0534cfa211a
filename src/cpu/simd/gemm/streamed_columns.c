/* A weight that is not packed is transposed in registers, a square at a time, while the next
 * vector's width of columns arrives. */
#include "cpu/simd/gemm/streamed_tiles.h"

typedef struct column_tile {
    const float *a;
    const char *b;
    int64_t words, step; /* the step is in bytes, from column to column */
    int64_t columns;     /* those past the last repeat it */
    float *sums;
} column_tile;

/* Each float is used once, so its broadcast should be part of the FMA. */
ALWAYS_INLINE void add_step(vec *sums, const float *a, vec across, int rows, word_format format) {
    UNROLLED for (int64_t i = 0; i < rows; i++) sums[i] =
        format == ONE_FLOAT ? vec_fma(vec_splat(a[i * SPAN_WORDS]), across, sums[i])
                            : add_products(sums[i], splat_word(a + i * SPAN_WORDS), across, format);
}

/* Not inlined, since only the last square of a column, or the last columns, need it. */
static __attribute__((noinline)) void read_ragged(vec *square, const column_tile *work, int64_t k,
                                                  cairn_dtype dtype) {
    for (int64_t j = 0; j < VEC_LANES; j++)
        square[j] = vec_load_some(work->b + cairn_min(j, work->columns - 1) * work->step +
                                      k * float_bytes(dtype),
                                  work->words - k, dtype);
    vec_transpose(square);
}

ALWAYS_INLINE const float *a_from(const column_tile *work, int64_t k, int rows) {
    return work->a + k + (int64_t)((uint64_t)k / SPAN_WORDS) * SPAN_WORDS * (rows - 1);
}

ALWAYS_INLINE void multiply_tile(const column_tile *work, int rows, word_format format,
                                 cairn_dtype dtype) {
    const int64_t apart = CAIRN_CACHE_LINE / (VEC_LANES * float_bytes(dtype));
    const int64_t whole = work->columns < VEC_LANES ? 0 : work->words / VEC_LANES * VEC_LANES;
    const int64_t step = work->step;
    int64_t ahead = (int64_t)(uintptr_t)work->b + VEC_LANES * step;
    for (int64_t first = 0; first < work->words; first += CAIRN_PACKED_K_BLOCK) {
        const int64_t end = cairn_min(first + CAIRN_PACKED_K_BLOCK, work->words);
        vec sums[MOST_COLUMN_ROWS];
        UNROLLED for (int i = 0; i < rows; i++) sums[i] = vec_splat(0);
        int64_t k = first;
        ROLLED for (; k < cairn_min(end, whole); k += VEC_LANES) {
            const float *a = a_from(work, k, rows);
            int64_t offset = k * float_bytes(dtype);
            vec square[VEC_LANES];
            UNROLLED for (int j = 0; j < VEC_LANES; j++, offset = opaque(offset + step)) square[j] =
                vec_load_as(work->b + offset, dtype);
            vec_transpose(square);
            UNROLLED for (int j = 0; j < VEC_LANES; j++) {
                if (j % apart == 0)
                    vec_prefetch_near(NULL, ahead + j / apart * CAIRN_CACHE_LINE);
                add_step(sums, a + j, square[j], rows, format);
            }
            ahead += VEC_LANES / apart * CAIRN_CACHE_LINE;
        }
        ROLLED for (; k < end; k += VEC_LANES) {
            vec square[VEC_LANES];
            read_ragged(square, work, k, dtype);
            ROLLED for (int64_t j = 0; j < cairn_min(end - k, VEC_LANES); j++)
                add_step(sums, a_from(work, k, rows) + j, square[j], rows, format);
        }
        UNROLLED for (int64_t i = 0; i < rows; i++) {
            float *place = work->sums + i * STREAMED_PITCH;
            vec_store(place, first > 0 ? sums[i] + vec_load(place) : sums[i]);
        }
    }
}

#define TILE_CASE(count, format, dtype)                                                            \
    if ((count) <= MOST_COLUMN_ROWS && rows == (count))                                            \
        multiply_tile(work, (count) <= MOST_COLUMN_ROWS ? (count) : 0, format, dtype);
#define DEFINE_TILES(name, format, dtype)                                                          \
    static void multiply_##name(const column_tile *work, int64_t rows) {                           \
        TILE_CASE(1, format, dtype)                                                                \
        TILE_CASE(2, format, dtype)                                                                \
        TILE_CASE(4, format, dtype)                                                                \
        TILE_CASE(6, format, dtype)                                                                \
        TILE_CASE(8, format, dtype)                                                                \
        TILE_CASE(12, format, dtype)                                                               \
        TILE_CASE(16, format, dtype)                                                               \
        TILE_CASE(20, format, dtype)                                                               \
        TILE_CASE(24, format, dtype)                                                               \
    }
#define LIST_TILES(name, format, dtype) multiply_##name,

STREAMED_KINDS(DEFINE_TILES)

void ISA(stream_columns)(const streamed *self, cairn_matrix b, int64_t columns, float *sums) {
    static void (*const kinds[])(const column_tile *, int64_t) = {STREAMED_KINDS(LIST_TILES)};
    column_tile work = {self->a, .words = self->words,
                        .step = b.column_stride * float_bytes(b.dtype)};
    for (int64_t left = 0; left < columns; left += VEC_LANES) {
        work.b = b.data + left * work.step;
        work.columns = columns - left;
        work.sums = sums + left;
        kinds[streamed_kind(self->format, b.dtype)](&work, self->rows);
    }
}
