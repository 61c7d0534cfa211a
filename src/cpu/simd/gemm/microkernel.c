#include "cpu/simd/gemm/microkernel.h"

enum { HALF_ROWS = TILE_ROWS / 2, BURST_ROUNDS = BURST_STEPS / UNROLLED_STEPS };

typedef enum a_layout { ROW_MAJOR, COLUMN_MAJOR, INDIRECT } a_layout;

/* With a pointer for each half of the rows, x86 addresses every row with no further register. */
typedef struct cursor {
    const char *halves[2], *b;
    int64_t a_pitch, b_pitch;     /* in bytes */
    const float *rows[TILE_ROWS]; /* these two for an indirect `a` */
    const int32_t *steps;
} cursor;

ALWAYS_INLINE void add_steps(vec sums[TILE_ROWS][TILE_VECTORS], cursor *at, int64_t steps, int rows,
                             int vectors, a_layout layout, word_format format) {
    const bool column_major = layout == COLUMN_MAJOR;
    UNROLLED for (int64_t k = 0; k < steps; k++, at->b += at->b_pitch) {
        vec across[TILE_VECTORS];
        at->b_pitch = opaque(at->b_pitch);
        UNROLLED for (int64_t j = 0; j < vectors; j++) across[j] =
            vec_load((const float *)at->b + j * VEC_LANES);
        const int64_t step = layout == INDIRECT ? opaque(at->steps[k]) : 0;
        UNROLLED for (int64_t i = 0; i < rows; i++) {
            at->a_pitch = layout == INDIRECT ? 0 : opaque(at->a_pitch);
            const char *row = column_major
                                  ? at->halves[0] + i * 4
                                  : at->halves[i / HALF_ROWS] + i % HALF_ROWS * at->a_pitch;
            vec down = layout == INDIRECT
                           ? splat_word(at->rows[i] + step)
                           : splat_word(row + (column_major ? k * COLUMN_PITCH : k) * 4);
            UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] =
                add_products(sums[i][j], down, across[j], format);
        }
    }
    if (layout == INDIRECT) {
        at->steps += steps;
        return;
    }
    at->halves[0] += steps * (column_major ? COLUMN_PITCH : 1) * 4;
    at->halves[1] += column_major ? 0 : steps * 4;
}

ALWAYS_INLINE void write_sums(vec sums[TILE_ROWS][TILE_VECTORS], const register_tile *work,
                              int rows, int vectors, word_format format) {
    if (work->earlier) {
        UNROLLED for (int64_t i = 0; i < rows; i++) {
            UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] =
                add_sums(sums[i][j],
                         vec_load(work->earlier + i * work->earlier_pitch + j * VEC_LANES), format);
        }
    }
    if (!is_integer(format) && work->alpha != 1) {
        UNROLLED for (int i = 0; i < rows * vectors; i++) sums[i / vectors][i % vectors] *=
            vec_splat(work->alpha);
    }
    if (work->bias) {
        UNROLLED for (int64_t i = 0; i < rows; i++) {
            UNROLLED for (int64_t j = 0; j < vectors; j++) {
                vec bias = vec_load(work->bias + i * work->bias_pitch + j * VEC_LANES);
                sums[i][j] = is_integer(format) ? add_sums(bias, sums[i][j], format)
                                                : vec_fma(vec_splat(work->beta), bias, sums[i][j]);
            }
        }
    }
    float *const to = work->to;
    const int64_t pitch = work->to_pitch;
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        UNROLLED for (int64_t j = 0; j < vectors; j++)
            vec_store(to + i * pitch + j * VEC_LANES, sums[i][j]);
    }
}

ALWAYS_INLINE void prefetch_some(int64_t *address, int64_t gap, int count) {
    if (gap == 0)
        return;
    UNROLLED for (int i = 0; i < count; i++) {
        vec_prefetch(NULL, *address);
        *address = opaque(*address + gap);
    }
}

ALWAYS_INLINE void microkernel(const register_tile *work, int rows, int vectors, a_layout layout,
                               word_format format) {
    cursor at = {
        .b = (const char *)work->b, work->a_pitch, work->b_pitch * 4, .steps = work->steps};
    UNROLLED for (int i = 0; i < rows; i++) at.rows[i] =
        layout != INDIRECT ? NULL : (const float *)work->a + work->rows[i];
    at.halves[0] = work->a;
    at.halves[1] = at.halves[0] + (rows > HALF_ROWS ? HALF_ROWS * at.a_pitch : 0);
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int64_t i = 0; i < rows; i++) {
        UNROLLED for (int64_t j = 0; j < vectors; j++) sums[i][j] =
            format == FOUR_INT8 ? splat_word(work->starts + i) : vec_splat(0);
        UNROLLED for (int64_t j = 0; j < (int64_t)vectors * VEC_LANES; j += LINE_FLOATS) {
            vec_prefetch(work->to, (i * work->to_pitch + j) * 4);
            if (work->earlier)
                vec_prefetch(work->earlier, (i * work->earlier_pitch + j) * 4);
        }
    }
    /* The loop over K is near the rate at which Intel's cores issue instructions, so bursts are
     * counted outside it. */
    int64_t line = (int64_t)(uintptr_t)work->ahead.start;
    int64_t run = (int64_t)work->run;
    const int64_t run_gap = work->run_gap;
    const int64_t rounds = work->k_size / UNROLLED_STEPS;
    for (int64_t burst = 0; burst * BURST_ROUNDS < rounds; burst++) {
        const int64_t gap = burst < work->ahead.count ? work->ahead.gap : 0;
        ROLLED for (int64_t left = opaque(cairn_min(rounds - burst * BURST_ROUNDS, BURST_ROUNDS));
                    left > 0; left--) {
            prefetch_some(&line, gap, BURST_LINES / BURST_ROUNDS);
            prefetch_some(&run, run_gap, RUN_LINES);
            add_steps(sums, &at, UNROLLED_STEPS, rows, vectors, layout, format);
        }
        line += work->ahead.step - BURST_LINES * gap;
    }
    for (int64_t left = work->k_size % UNROLLED_STEPS; left > 0; left--)
        add_steps(sums, &at, 1, rows, vectors, layout, format);
    write_sums(sums, work, rows, vectors, format);
}

#if VEC_REGISTERS == 32
#define TILE_WIDTHS(ROW, ...)                                                                      \
    ROW(1, __VA_ARGS__) ROW(2, __VA_ARGS__) ROW(3, __VA_ARGS__) ROW(4, __VA_ARGS__)
#else
#define TILE_WIDTHS(ROW, ...) ROW(1, __VA_ARGS__) ROW(2, __VA_ARGS__)
#endif
#define TILE_SHAPES(ROW, ...)                                                                      \
    TILE_WIDTHS(ROW, 1, __VA_ARGS__)                                                               \
    TILE_WIDTHS(ROW, 2, __VA_ARGS__) TILE_WIDTHS(ROW, 3, __VA_ARGS__)
#define DEFINE_TILE(vectors, steps, layout, format)                                                \
    static void tile_##format##_##layout##_##steps##_##vectors(const register_tile *work) {        \
        microkernel(work, (steps)*ROW_STEP, vectors, layout, format);                              \
    }
#define LIST_TILE(vectors, steps, layout, format)                                                  \
    [(steps)-1][(vectors)-1] = tile_##format##_##layout##_##steps##_##vectors,
#define DEFINE_FORMAT(format) TILE_SHAPES(DEFINE_TILE, ROW_MAJOR, format)
#define LIST_FORMAT(format) [format] = {TILE_SHAPES(LIST_TILE, ROW_MAJOR, format)},

DEFINE_FORMAT(ONE_FLOAT)
NARROW_FORMATS(DEFINE_FORMAT)
TILE_SHAPES(DEFINE_TILE, COLUMN_MAJOR, ONE_FLOAT)
TILE_SHAPES(DEFINE_TILE, INDIRECT, ONE_FLOAT)
#ifdef CAIRN_FOR_AVX512
TILE_SHAPES(DEFINE_TILE, INDIRECT, TWO_BFLOAT16)
#endif

tile_shapes ISA(row_major_tiles)[WORD_FORMATS] = {LIST_FORMAT(ONE_FLOAT)
                                                      NARROW_FORMATS(LIST_FORMAT)};
tile_shapes ISA(column_major_tiles) = {TILE_SHAPES(LIST_TILE, COLUMN_MAJOR, ONE_FLOAT)};
tile_shapes ISA(indirect_tiles)[WORD_FORMATS] = {
    [ONE_FLOAT] = {TILE_SHAPES(LIST_TILE, INDIRECT, ONE_FLOAT)},
#ifdef CAIRN_FOR_AVX512
    [TWO_BFLOAT16] = {TILE_SHAPES(LIST_TILE, INDIRECT, TWO_BFLOAT16)},
#endif
};
