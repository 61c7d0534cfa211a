#include "cpu/simd/attention/sweeps.h"

enum {
    TILE_KEYS = 4,
    TILE_VECTORS = 4, /* across the values */
    PAIR = 2 * VEC_LANES
};

/* Two vectors' worth of elements. Of bfloat16 they are the even and the odd ones, which takes half
 * the instructions of widening them in order. */
ALWAYS_INLINE void load_pair(vec pair[2], const char *from, cairn_dtype dtype) {
    if (dtype == CAIRN_BFLOAT16) {
        vec_bits both = vec_load_bytes(from, sizeof(vec));
        pair[0] = (vec)(both << 16);
        pair[1] = (vec)(both & 0xFFFF0000);
    } else {
        pair[0] = vec_load_as(from, dtype);
        pair[1] = vec_load_as(from + VEC_LANES * float_bytes(dtype), dtype);
    }
}

/* Stores what has load_pair's order in the usual one. */
ALWAYS_INLINE void store_pair(float *to, const vec pair[2], cairn_dtype dtype) {
    vec_store(to,
              dtype == CAIRN_BFLOAT16 ? VEC_SHUFFLE(pair[0], pair[1], VEC_LOW_HALVES) : pair[0]);
    vec_store(to + VEC_LANES,
              dtype == CAIRN_BFLOAT16 ? VEC_SHUFFLE(pair[0], pair[1], VEC_HIGH_HALVES) : pair[1]);
}

void ISA(load_query)(float *to, cairn_matrix query, int64_t width, cairn_dtype keys) {
    if (width > 0)
        vec_store(to + (width - 1) / VEC_LANES * VEC_LANES, vec_splat(0));
    widen_block(to, 0, query, 1, width);
    for (int64_t k = 0; keys == CAIRN_BFLOAT16 && k + PAIR <= width; k += PAIR) {
        vec low = vec_load(to + k);
        vec high = vec_load(to + k + VEC_LANES);
        vec_store(to + k, VEC_SHUFFLE(low, high, VEC_EVENS));
        vec_store(to + k + VEC_LANES, VEC_SHUFFLE(low, high, VEC_ODDS));
    }
}

/* Looking each row up costs a tenth more, so `is_listed` is a constant of each loop. */
ALWAYS_INLINE int64_t row_offset(rows_at rows, int64_t row, bool is_listed) {
    return is_listed ? rows.offsets[row] : row * rows.step;
}

ALWAYS_INLINE void prefetch_row(rows_at ahead, int64_t row, int64_t offset, int64_t bytes,
                                bool is_listed) {
    UNROLLED for (int64_t line = 0; line < bytes; line += CAIRN_CACHE_LINE)
        vec_prefetch_near(ahead.data, row_offset(ahead, row, is_listed) + offset + line);
}

/* Leaves each query's products with TILE_KEYS keys as vec_sum_fours does. Keys past the last repeat
 * it. */
ALWAYS_INLINE void score_tile(vec out[SWEEP_ROWS][VEC_LANES / 4], int part, const sweep *work,
                              int64_t first, int rows, bool is_listed, cairn_dtype dtype) {
    const int64_t bytes = float_bytes(dtype);
    const char *keys[TILE_KEYS];
    vec sums[SWEEP_ROWS][TILE_KEYS];
    UNROLLED for (int j = 0; j < TILE_KEYS; j++) {
        keys[j] = work->read.data +
                  row_offset(work->read, cairn_min(first + j, work->keys - 1), is_listed);
        UNROLLED for (int i = 0; i < rows; i++) sums[i][j] = vec_splat(0);
    }
    int64_t k = 0;
    for (; k + PAIR <= work->width; k += PAIR) {
        UNROLLED for (int j = 0; j < TILE_KEYS; j++) {
            vec key[2];
            load_pair(key, keys[j] + k * bytes, dtype);
            prefetch_row(work->ahead, first + j, k * bytes, PAIR * bytes, is_listed);
            UNROLLED for (int64_t i = 0; i < 2 * (int64_t)rows; i++) sums[i / 2][j] =
                vec_fma(vec_load(work->vectors + i / 2 * work->pitch + k + i % 2 * VEC_LANES),
                        key[i % 2], sums[i / 2][j]);
        }
    }
    for (; k < work->width; k += VEC_LANES) {
        UNROLLED for (int j = 0; j < TILE_KEYS; j++) {
            vec key = vec_load_some(keys[j] + k * bytes, work->width - k, dtype);
            prefetch_row(work->ahead, first + j, k * bytes, 1, is_listed);
            UNROLLED for (int i = 0; i < rows; i++) sums[i][j] =
                vec_fma(vec_load(work->vectors + i * work->pitch + k), key, sums[i][j]);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) out[i][part] = vec_sum_fours(sums[i]);
}

ALWAYS_INLINE void score_keys(const sweep *given, int rows, bool is_listed, cairn_dtype dtype) {
    const sweep work = *given;
    for (int64_t first = 0; first < work.keys; first += VEC_LANES) {
        vec parts[SWEEP_ROWS][VEC_LANES / 4];
        ROLLED for (int part = 0; part < VEC_LANES / 4; part++) score_tile(
            parts, part, &work, first + (int64_t)part * TILE_KEYS, rows, is_listed, dtype);
        UNROLLED for (int64_t i = 0; i < rows; i++) {
            float *to = work.scores + i * SCORES_PITCH + first;
            const vec scores = vec_join_fours(parts[i]) * work.scale;
            vec_store(to, work.adds ? vec_load(to) + scores : scores);
        }
    }
}

/* Sums TILE_VECTORS whole vectors of the values from column `left` on, or else at most one. */
ALWAYS_INLINE void sum_columns(const sweep *work, int64_t left, int rows, int vectors,
                               bool is_listed, cairn_dtype dtype) {
    const int64_t bytes = float_bytes(dtype);
    const int together = vectors > 1 ? 2 : 1;
    vec sums[SWEEP_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows * vectors; i++) sums[i / vectors][i % vectors] = vec_splat(0);
    for (int64_t key = 0; key < work->keys; key++) {
        const char *from = work->read.data + row_offset(work->read, key, is_listed) + left * bytes;
        prefetch_row(work->ahead, key, left * bytes, bytes * vectors * VEC_LANES, is_listed);
        UNROLLED for (int j = 0; j < vectors; j += together) {
            vec values[2];
            if (vectors > 1)
                load_pair(values, from + bytes * j * VEC_LANES, dtype);
            else
                values[0] = vec_load_some(from, work->width - left, dtype);
            UNROLLED for (int64_t i = 0; i < rows; i++) {
                vec weight = vec_splat(work->scores[i * SCORES_PITCH + key]);
                UNROLLED for (int n = 0; n < together; n++) sums[i][j + n] =
                    vec_fma(weight, values[n], sums[i][j + n]);
            }
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        float *to = work->vectors + i * work->pitch + left;
        if (vectors == 1)
            vec_store(to, sums[i][0]);
        UNROLLED for (int64_t j = 0; j + 1 < vectors; j += 2)
            store_pair(to + j * VEC_LANES, &sums[i][j], dtype);
    }
}

ALWAYS_INLINE void sum_values(const sweep *given, int rows, bool is_listed, cairn_dtype dtype) {
    enum { COLUMNS = TILE_VECTORS * VEC_LANES };
    const sweep work = *given;
    int64_t left = 0;
    for (; left + COLUMNS <= work.width; left += COLUMNS)
        sum_columns(&work, left, rows, TILE_VECTORS, is_listed, dtype);
    for (; left < work.width; left += VEC_LANES)
        sum_columns(&work, left, rows, 1, is_listed, dtype);
}

#if VEC_REGISTERS == 32
#define TILE_HEIGHTS(ROW) ROW(1) ROW(2) ROW(3) ROW(4)
#else
#define TILE_HEIGHTS(ROW) ROW(1) ROW(2) ROW(3)
#endif
#define WITH_KIND_OF_ROWS(function, work, rows)                                                    \
    ((work)->read.offsets ? WITH_FLOAT_DTYPE((work)->dtype, function, work, rows, true)            \
                          : WITH_FLOAT_DTYPE((work)->dtype, function, work, rows, false))
#define DEFINE_SWEEPS(rows)                                                                        \
    static void score_keys_##rows(const sweep *work) {                                             \
        WITH_KIND_OF_ROWS(score_keys, work, rows);                                                 \
    }                                                                                              \
    static void sum_values_##rows(const sweep *work) {                                             \
        WITH_KIND_OF_ROWS(sum_values, work, rows);                                                 \
    }
#define LIST_SWEEPS(rows) {score_keys_##rows, sum_values_##rows},

TILE_HEIGHTS(DEFINE_SWEEPS)
static const struct {
    void (*score_keys)(const sweep *work);
    void (*sum_values)(const sweep *work);
} sweeps[SWEEP_ROWS] = {TILE_HEIGHTS(LIST_SWEEPS)};

/* Most sweeps have one register tile, and go to it with no copy of their description. */
ALWAYS_INLINE void sweep_tiles(const sweep *work, int64_t rows, bool of_values) {
    sweep rest;
    for (const int64_t height = rows > SWEEP_ROWS ? sweep_height(rows) : rows;; rows -= height) {
        const int64_t row = cairn_min(rows, height) - 1;
        (of_values ? sweeps[row].sum_values : sweeps[row].score_keys)(work);
        if (rows <= height)
            return;
        rest = *work;
        rest.scores += height * SCORES_PITCH;
        rest.vectors += height * rest.pitch;
        work = &rest;
    }
}

void ISA(score_keys)(const sweep *work, int64_t rows) {
    sweep_tiles(work, rows, false);
}

void ISA(sum_values)(const sweep *work, int64_t rows) {
    sweep_tiles(work, rows, true);
}
