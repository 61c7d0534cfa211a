/* Reductions over a block, in the order that cairn_reduction_order fixes. */
#include "cpu/simd/parts.h"

enum { WIDE_LANES = VEC_LANES / 2, PARTS = CAIRN_REDUCTION_LANES / WIDE_LANES };

/* Integer and floating-point accumulators are both held as 64-bit patterns. */
typedef int64_t wide __attribute__((vector_size(sizeof(vec))));
typedef uint64_t wide_unsigned __attribute__((vector_size(sizeof(vec))));

ALWAYS_INLINE int64_t identity(cairn_reducer reducer, bool real) {
    static const cairn_word words[2][CAIRN_REDUCER_COUNT] = {
        {{.integer = 0}, {.integer = 1}, {.integer = INT64_MIN}, {.integer = INT64_MAX}},
        {{.real = 0}, {.real = 1}, {.real = -__builtin_inf()}, {.real = __builtin_inf()}}};
    return words[real][reducer].integer;
}

ALWAYS_INLINE wide combine(wide a, wide b, cairn_reducer reducer, bool real) {
    vec_doubles x = (vec_doubles)a;
    vec_doubles y = (vec_doubles)b;
    if (reducer == CAIRN_REDUCE_SUM)
        return real ? (wide)(x + y) : (wide)((wide_unsigned)a + (wide_unsigned)b);
    if (reducer == CAIRN_REDUCE_PRODUCT)
        return real ? (wide)(x * y) : (wide)((wide_unsigned)a * (wide_unsigned)b);
    wide takes_b = reducer == CAIRN_REDUCE_MAX ? (wide)(a < b) : (wide)(a > b);
    /* Only NaN differs from itself. */
    if (real)
        takes_b = (reducer == CAIRN_REDUCE_MAX ? (wide)(x < y) : (wide)(x > y)) |
                  (wide)(y != (vec_doubles)b);
    return (b & takes_b) | (a & ~takes_b);
}

ALWAYS_INLINE wide load_wide(const char *from, cairn_type type) {
    wide value;
    if (type == CAIRN_F32)
        return (wide)vec_load_doubled(from);
    if (type == CAIRN_I32) {
        int32_t __attribute__((vector_size(sizeof(vec) / 2))) narrow;
        memcpy(&narrow, from, sizeof narrow);
        return __builtin_convertvector(narrow, wide);
    }
    memcpy(&value, from, sizeof value);
    return value;
}

ALWAYS_INLINE int64_t load_one(const char *from, cairn_type type) {
    if (type == CAIRN_F32)
        return (cairn_word){.real = *(const float *)from}.integer;
    return type == CAIRN_I32 ? *(const int32_t *)from : ((const cairn_word *)from)->integer;
}

ALWAYS_INLINE int64_t combine_one(int64_t a, int64_t b, cairn_reducer reducer, bool real) {
    return combine(a - (wide){0}, b - (wide){0}, reducer, real)[0];
}

ALWAYS_INLINE int64_t reduce_lanes(wide lanes[PARTS], cairn_reducer reducer, bool real) {
    UNROLLED for (int half = PARTS / 2; half > 0; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) lanes[i] =
            combine(lanes[i], lanes[i + half], reducer, real);
    }
    wide value = lanes[0];
    UNROLLED for (int half = WIDE_LANES / 2; half > 0; half /= 2) {
        wide upper = value;
        UNROLLED for (int i = 0; i < half; i++) upper[i] = value[i + half];
        value = combine(value, upper, reducer, real);
    }
    return value[0];
}

ALWAYS_INLINE void reduce_across(cairn_word *results, cairn_word *kept, bool first,
                                 const char *block, int64_t rows, int64_t columns,
                                 cairn_reducer reducer, cairn_type type) {
    const bool real = cairn_type_is_float(type);
    const int64_t bytes = cairn_type_bytes(type);
    for (int64_t row = 0; row < rows; row++, block += columns * bytes) {
        wide lanes[PARTS];
        UNROLLED for (int64_t i = 0; i < PARTS; i++) lanes[i] =
            first ? identity(reducer, real) - (wide){0}
                  : load_wide((const char *)(kept + i * WIDE_LANES), CAIRN_I64);
        int64_t done = 0;
        for (; done + CAIRN_REDUCTION_LANES <= columns; done += CAIRN_REDUCTION_LANES) {
            UNROLLED for (int64_t i = 0; i < PARTS; i++) lanes[i] = combine(
                lanes[i], load_wide(block + (done + i * WIDE_LANES) * bytes, type), reducer, real);
        }
        if (done < columns) {
            int64_t rest[CAIRN_REDUCTION_LANES];
            for (int64_t i = 0; i < CAIRN_REDUCTION_LANES; i++)
                rest[i] = done + i < columns ? load_one(block + (done + i) * bytes, type)
                                             : identity(reducer, real);
            UNROLLED for (int64_t i = 0; i < PARTS; i++) lanes[i] =
                combine(lanes[i], load_wide((const char *)(rest + i * WIDE_LANES), CAIRN_I64),
                        reducer, real);
        }
        if (results) {
            results[row].integer = reduce_lanes(lanes, reducer, real);
        } else {
            UNROLLED for (int64_t i = 0; i < PARTS; i++)
                vec_store((float *)(kept + i * WIDE_LANES), (vec)lanes[i]);
        }
    }
}

ALWAYS_INLINE void reduce_down(cairn_word *results, bool first, const char *block, int64_t rows,
                               int64_t columns, cairn_reducer reducer, cairn_type type) {
    const bool real = cairn_type_is_float(type);
    const int64_t bytes = cairn_type_bytes(type);
    for (int64_t i = 0; first && i < columns; i++)
        results[i].integer = identity(reducer, real);
    for (int64_t row = 0; row < rows; row++, block += columns * bytes) {
        int64_t i = 0;
        for (; i + WIDE_LANES <= columns; i += WIDE_LANES) {
            wide sum = combine(load_wide((const char *)(results + i), CAIRN_I64),
                               load_wide(block + i * bytes, type), reducer, real);
            memcpy(results + i, &sum, sizeof sum);
        }
        for (; i < columns; i++)
            results[i].integer =
                combine_one(results[i].integer, load_one(block + i * bytes, type), reducer, real);
    }
}

#define FOR_TYPES(ROW, reducer)                                                                    \
    ROW(reducer, I32) ROW(reducer, I64) ROW(reducer, F32) ROW(reducer, F64)
#define REDUCTIONS(ROW)                                                                            \
    FOR_TYPES(ROW, SUM) FOR_TYPES(ROW, PRODUCT) FOR_TYPES(ROW, MAX) FOR_TYPES(ROW, MIN)

#define DEFINE_REDUCTIONS(reducer, type)                                                           \
    static void across_##reducer##_##type(cairn_word *results, cairn_word *lanes, bool first,      \
                                          const void *block, int64_t rows, int64_t columns) {      \
        reduce_across(results, lanes, first, block, rows, columns, CAIRN_REDUCE_##reducer,         \
                      CAIRN_##type);                                                               \
    }                                                                                              \
    static void down_##reducer##_##type(cairn_word *results, bool first, const void *block,        \
                                        int64_t rows, int64_t columns) {                           \
        reduce_down(results, first, block, rows, columns, CAIRN_REDUCE_##reducer, CAIRN_##type);   \
    }

REDUCTIONS(DEFINE_REDUCTIONS)

#define LIST_REDUCTIONS(reducer, type)                                                             \
    .across[CAIRN_REDUCE_##reducer][CAIRN_##type] = across_##reducer##_##type,                     \
    .down[CAIRN_REDUCE_##reducer][CAIRN_##type] = down_##reducer##_##type,

const cairn_reductions ISA(reductions) = {REDUCTIONS(LIST_REDUCTIONS)};
