#include "cpu/simd/idioms.h"

#include "cpu/simd/parts.h"

enum {
    LANES = CAIRN_REDUCTION_LANES,
    DOUBLES = VEC_LANES / 2,
    PARTS = LANES / DOUBLES,
    /* Enough rows to repay loading the sums, and few enough to read each cache line just once. */
    BAND = 16
};

ALWAYS_INLINE char *element_of(cairn_strided_rows rows, int64_t row, int64_t column,
                               cairn_dtype dtype) {
    return rows.data + (row * rows.stride + column) * float_bytes(dtype);
}

/* Rounds once on every instruction set, as the primitive does. */
ALWAYS_INLINE vec fused(vec a, vec b, vec c) {
#if VEC_LANES > 4
    return vec_fma(a, b, c);
#else
    for (int i = 0; i < VEC_LANES; i++)
        c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#endif
}

ALWAYS_INLINE void map_vector(const cairn_affine_map *map, const vec *of_row, int64_t row,
                              int64_t column, int64_t count, int terms, cairn_dtype dtype) {
    vec sum = of_row ? of_row[terms]
                     : vec_load_some(element_of(map->shift, row, column, CAIRN_FLOAT32), count,
                                     CAIRN_FLOAT32);
    UNROLLED for (int i = terms - 1; i >= 0; i--) {
        vec scale = of_row ? of_row[i]
                           : vec_load_some(element_of(map->scales[i], row, column, CAIRN_FLOAT32),
                                           count, CAIRN_FLOAT32);
        sum = fused(vec_load_some(element_of(map->inputs[i], row, column, dtype), count, dtype),
                    scale, sum);
    }
    vec_store_some(element_of(map->out, row, column, dtype), sum, count, dtype);
}

/* The map is a copy, which the stores cannot alias. */
ALWAYS_INLINE void map_rows(const cairn_affine_map map, int64_t rows, int64_t columns, int terms,
                            bool factors_vary, cairn_dtype dtype) {
    for (int64_t row = 0; row < rows; row++) {
        vec of_row[3];
        UNROLLED for (int i = 0; i <= terms; i++) of_row[i] = vec_splat(*(const float *)element_of(
            i < terms ? map.scales[i] : map.shift, row, 0, CAIRN_FLOAT32));
        int64_t column = 0;
        for (; column + VEC_LANES <= columns; column += VEC_LANES)
            map_vector(&map, factors_vary ? NULL : of_row, row, column, VEC_LANES, terms, dtype);
        if (column < columns)
            map_vector(&map, factors_vary ? NULL : of_row, row, column,
                       (columns - column) % VEC_LANES, terms, dtype);
    }
}

ALWAYS_INLINE void map_in_dtype(const cairn_affine_map *map, int64_t rows, int64_t columns,
                                cairn_dtype dtype) {
    if (map->terms == 1 && map->factors_vary)
        map_rows(*map, rows, columns, 1, true, dtype);
    else if (map->terms == 1)
        map_rows(*map, rows, columns, 1, false, dtype);
    else if (map->factors_vary)
        map_rows(*map, rows, columns, 2, true, dtype);
    else
        map_rows(*map, rows, columns, 2, false, dtype);
}

static void map_affinely(const cairn_affine_map *map, int64_t rows, int64_t columns) {
    WITH_FLOAT_DTYPE(map->dtype, map_in_dtype, map, rows, columns);
}

typedef struct lane_sums {
    vec_doubles of[2][PARTS];
} lane_sums;

/* The lanes past `count` are 0, which changes no sum. */
ALWAYS_INLINE void load_doubles(vec_doubles *out, const char *from, int64_t count,
                                cairn_dtype dtype) {
    float widened[LANES];
    if (dtype != CAIRN_FLOAT32 || count < LANES) {
        UNROLLED for (int64_t i = 0; i < LANES; i += VEC_LANES) vec_store(
            widened + i,
            i < count ? vec_load_some(from + i * float_bytes(dtype), count - i, dtype) : (vec){0});
        from = (const char *)widened;
    }
    UNROLLED for (int64_t i = 0; i < PARTS; i++) out[i] =
        vec_load_doubled((const float *)from + i * DOUBLES);
}

ALWAYS_INLINE void add_to_lanes(lane_sums *sums, const cairn_summed_pair *pair, int64_t row,
                                int64_t column, int64_t count, bool squares, cairn_dtype dtype) {
    vec_doubles a[PARTS];
    vec_doubles b[PARTS];
    load_doubles(a, element_of(pair->a, row, column, dtype), count, dtype);
    if (!squares)
        load_doubles(b, element_of(pair->b, row, column, dtype), count, dtype);
    UNROLLED for (int i = 0; i < PARTS; i++) {
        sums->of[0][i] += a[i];
        sums->of[1][i] += a[i] * (squares ? a[i] : b[i]);
    }
}

/* Makes lane `first` the first, so that the next row can start a vector. Halving the lanes pairs
 * the same ones however they are rotated, so they need not be turned back. */
ALWAYS_INLINE void rotate_lanes(lane_sums *sums, int64_t first) {
    UNROLLED for (int k = 0; k < 2; k++) {
        double twice[2 * LANES];
        UNROLLED for (int64_t i = 0; i < 2 * (int64_t)PARTS; i++)
            memcpy(twice + i * DOUBLES, &sums->of[k][i % PARTS], sizeof(vec_doubles));
        UNROLLED for (int64_t i = 0; i < PARTS; i++)
            memcpy(&sums->of[k][i], twice + first + i * DOUBLES, sizeof(vec_doubles));
    }
}

ALWAYS_INLINE double sum_of_lanes(vec_doubles lanes[PARTS]) {
    UNROLLED for (int half = PARTS / 2; half > 0; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    }
    vec_doubles value = lanes[0];
    UNROLLED for (int half = DOUBLES / 2; half > 0; half /= 2) {
        vec_doubles upper = value;
        UNROLLED for (int i = 0; i < half; i++) upper[i] = value[i + half];
        value += upper;
    }
    return value[0];
}

ALWAYS_INLINE void sum_across_as(double out[2], const cairn_summed_pair *pair, int64_t first,
                                 int64_t end, int64_t columns, bool squares, cairn_dtype dtype) {
    lane_sums sums = {0};
    int64_t row = first < columns ? 0 : first / columns;
    for (; row * columns < end; row++) {
        int64_t column = cairn_max(first - row * columns, 0);
        int64_t limit = cairn_min(end - row * columns, columns);
        for (; column + LANES <= limit; column += LANES)
            add_to_lanes(&sums, pair, row, column, LANES, squares, dtype);
        if (column < limit) {
            add_to_lanes(&sums, pair, row, column, (limit - column) % LANES, squares, dtype);
            rotate_lanes(&sums, limit - column);
        }
    }
    out[0] = sum_of_lanes(sums.of[0]);
    out[1] = sum_of_lanes(sums.of[1]);
}

static bool is_square(const cairn_summed_pair *pair) {
    return pair->a.data == pair->b.data && pair->a.stride == pair->b.stride;
}

static void sum_across(double sums[2], const cairn_summed_pair *pair, int64_t first, int64_t end,
                       int64_t columns) {
    if (is_square(pair))
        WITH_FLOAT_DTYPE(pair->dtype, sum_across_as, sums, pair, first, end, columns, true);
    else
        WITH_FLOAT_DTYPE(pair->dtype, sum_across_as, sums, pair, first, end, columns, false);
}

ALWAYS_INLINE void sum_band(double *const out[2], const cairn_summed_pair *pair, int64_t top,
                            int64_t bottom, int64_t column, int64_t count, bool squares,
                            cairn_dtype dtype) {
    lane_sums sums;
    UNROLLED for (int k = 0; k < 2; k++) {
        UNROLLED for (int64_t i = 0; i < PARTS; i++) sums.of[k][i] =
            i * DOUBLES < count
                ? (vec_doubles)vec_load_some(out[k] + column + i * DOUBLES,
                                             2 * (count - i * DOUBLES), CAIRN_FLOAT32)
                : (vec_doubles){0};
    }
    for (int64_t row = top; row < bottom; row++)
        add_to_lanes(&sums, pair, row, column, count, squares, dtype);
    UNROLLED for (int k = 0; k < 2; k++) {
        UNROLLED for (int64_t i = 0; i < PARTS; i++) if (i * DOUBLES < count)
            vec_store_some(out[k] + column + i * DOUBLES, (vec)sums.of[k][i],
                           2 * (count - i * DOUBLES), CAIRN_FLOAT32);
    }
}

ALWAYS_INLINE void sum_down_as(double *const sums[2], const cairn_summed_pair pair, int64_t rows,
                               int64_t columns, bool squares, cairn_dtype dtype) {
    for (int64_t top = 0; top < rows; top += BAND) {
        int64_t bottom = cairn_min(top + BAND, rows);
        int64_t column = 0;
        for (; column + LANES <= columns; column += LANES)
            sum_band(sums, &pair, top, bottom, column, LANES, squares, dtype);
        if (column < columns)
            sum_band(sums, &pair, top, bottom, column, (columns - column) % LANES, squares, dtype);
    }
}

static void sum_down(double *const sums[2], const cairn_summed_pair *pair, int64_t rows,
                     int64_t columns) {
    if (is_square(pair))
        WITH_FLOAT_DTYPE(pair->dtype, sum_down_as, sums, *pair, rows, columns, true);
    else
        WITH_FLOAT_DTYPE(pair->dtype, sum_down_as, sums, *pair, rows, columns, false);
}

const cairn_idiom_kernels ISA(idioms) = {map_affinely, sum_across, sum_down};
