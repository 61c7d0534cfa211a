/* Loads and stores between memory and the interpreter's registers, and gathers and scatters. */
#include "cpu/simd/dtypes.h"
#include "cpu/simd/parts.h"

/* Hardware converts float16 faster than the scalar forms can. Both return the elements done. */
ALWAYS_INLINE int64_t load_vectors(void *to, const void *from, int64_t count, cairn_dtype dtype) {
    int64_t done = 0;
    for (; dtype == CAIRN_FLOAT16 && done + VEC_LANES <= count; done += VEC_LANES)
        vec_store((float *)to + done, vec_load_as((const uint16_t *)from + done, dtype));
    return done;
}

ALWAYS_INLINE int64_t store_vectors(void *to, const void *from, int64_t count, cairn_dtype dtype) {
    int64_t done = 0;
    for (; dtype == CAIRN_FLOAT16 && done + VEC_LANES <= count; done += VEC_LANES)
        vec_store_as((uint16_t *)to + done, vec_load((const float *)from + done), dtype);
    return done;
}

/* A grid whose columns are contiguous is transposed a square at a time. Returns the rows done. */
ALWAYS_INLINE int64_t load_squares(float *to, const char *from, cairn_grid g, cairn_dtype dtype) {
    if (cairn_dtype_type(dtype) != CAIRN_F32 || g.row_stride != 1 || g.columns < VEC_LANES ||
        cairn_abs(g.column_stride) <= 1)
        return 0;
    int64_t top = 0;
    for (; top + VEC_LANES <= g.rows; top += VEC_LANES) {
        for (int64_t next = 0; next < g.columns; next += VEC_LANES) {
            int64_t left = cairn_min(next, g.columns - VEC_LANES); /* the last may overlap */
            vec square[VEC_LANES];
            UNROLLED for (int i = 0; i < VEC_LANES; i++) square[i] = vec_load_as(
                from + (top + (left + i) * g.column_stride) * float_bytes(dtype), dtype);
            vec_transpose(square);
            UNROLLED for (int i = 0; i < VEC_LANES; i++)
                vec_store(to + (top + i) * g.pitch + left, square[i]);
        }
    }
    return top;
}

#define DEFINE_TRANSFERS(dtype, stored, held, loaded, narrowed)                                    \
    typedef stored stored_##dtype;                                                                 \
    typedef held held_##dtype;                                                                     \
    ALWAYS_INLINE held widen_##dtype(stored x) {                                                   \
        return (held)(loaded);                                                                     \
    }                                                                                              \
    ALWAYS_INLINE stored narrow_##dtype(held x) {                                                  \
        return (stored)(narrowed);                                                                 \
    }                                                                                              \
                                                                                                   \
    static void load_##dtype(void *to, const void *from, const cairn_grid *grid) {                 \
        const cairn_grid g = *grid;                                                                \
        for (int64_t row = load_squares(to, from, g, CAIRN_##dtype); row < g.rows; row++) {        \
            held_##dtype *out = (held_##dtype *)to + row * g.pitch;                                \
            const stored *in = (const stored *)from + row * g.row_stride;                          \
            if (g.column_stride == 1) {                                                            \
                int64_t done = load_vectors(out, in, g.columns, CAIRN_##dtype);                    \
                SIMD                                                                               \
                for (int64_t i = done; i < g.columns; i++)                                         \
                    out[i] = widen_##dtype(in[i]);                                                 \
            } else if (g.column_stride == 0) {                                                     \
                const held value = widen_##dtype(*in);                                             \
                SIMD                                                                               \
                for (int64_t i = 0; i < g.columns; i++)                                            \
                    out[i] = value;                                                                \
            } else {                                                                               \
                for (int64_t i = 0; i < g.columns; i++)                                            \
                    out[i] = widen_##dtype(in[i * g.column_stride]);                               \
            }                                                                                      \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    static void store_##dtype(void *to, const void *from, const cairn_grid *grid) {                \
        const cairn_grid g = *grid;                                                                \
        for (int64_t row = 0; row < g.rows; row++) {                                               \
            stored_##dtype *out = (stored_##dtype *)to + row * g.row_stride;                       \
            const held *in = (const held *)from + row * g.pitch;                                   \
            if (g.column_stride == 1) {                                                            \
                int64_t done = store_vectors(out, in, g.columns, CAIRN_##dtype);                   \
                SIMD                                                                               \
                for (int64_t i = done; i < g.columns; i++)                                         \
                    out[i] = narrow_##dtype(in[i]);                                                \
            } else {                                                                               \
                for (int64_t i = 0; i < g.columns; i++)                                            \
                    out[i * g.column_stride] = narrow_##dtype(in[i]);                              \
            }                                                                                      \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    static void gather_##dtype(void *table, const int64_t *offsets, void *list, int64_t stride,    \
                               int64_t count) {                                                    \
        if (!offsets)                                                                              \
            memcpy(list, table, (size_t)count * sizeof(stored));                                   \
        for (int64_t i = 0; offsets && i < count; i++)                                             \
            ((stored_##dtype *)list)[i * stride] = ((const stored *)table)[offsets[i]];            \
    }                                                                                              \
                                                                                                   \
    static void scatter_##dtype(void *table, const int64_t *offsets, void *list, int64_t stride,   \
                                int64_t count) {                                                   \
        if (!offsets)                                                                              \
            memcpy(table, list, (size_t)count * sizeof(stored));                                   \
        for (int64_t i = 0; offsets && i < count; i++)                                             \
            ((stored_##dtype *)table)[offsets[i]] = ((const stored *)list)[i * stride];            \
    }                                                                                              \
                                                                                                   \
    static void scatter_add_##dtype(void *table, const int64_t *offsets, void *list,               \
                                    int64_t stride, int64_t count) {                               \
        stored_##dtype *sums = table;                                                              \
        const stored *in = list;                                                                   \
        if (!offsets) {                                                                            \
            SIMD                                                                                   \
            for (int64_t i = 0; i < count; i++)                                                    \
                sums[i] = narrow_##dtype(widen_##dtype(sums[i]) + widen_##dtype(in[i]));           \
        }                                                                                          \
        for (int64_t i = 0; offsets && i < count; i++)                                             \
            sums[offsets[i]] =                                                                     \
                narrow_##dtype(widen_##dtype(sums[offsets[i]]) + widen_##dtype(in[i * stride]));   \
    }

DTYPES(DEFINE_TRANSFERS)

#define DEFINE_ADD_TO_FLOAT32(dtype)                                                               \
    static void add_to_float32_##dtype(void *table, const int64_t *offsets, void *list,            \
                                       int64_t stride, int64_t count) {                            \
        float *sums = table;                                                                       \
        const stored_##dtype *in = list;                                                           \
        if (!offsets) {                                                                            \
            SIMD                                                                                   \
            for (int64_t i = 0; i < count; i++)                                                    \
                sums[i] += widen_##dtype(in[i]);                                                   \
        }                                                                                          \
        for (int64_t i = 0; offsets && i < count; i++)                                             \
            sums[offsets[i]] += widen_##dtype(in[i * stride]);                                     \
    }

DEFINE_ADD_TO_FLOAT32(FLOAT16)
DEFINE_ADD_TO_FLOAT32(BFLOAT16)

#define LIST_TRANSFERS(dtype, stored, held, loaded, narrowed)                                      \
    .load[CAIRN_##dtype] = load_##dtype, .store[CAIRN_##dtype] = store_##dtype,                    \
    .gather[CAIRN_##dtype] = gather_##dtype, .scatter[CAIRN_##dtype] = scatter_##dtype,            \
    .scatter_add[CAIRN_##dtype] = scatter_add_##dtype,

const cairn_transfers ISA(transfers) = {
    .add_to_float32 =
        {[CAIRN_FLOAT16] = add_to_float32_FLOAT16, [CAIRN_BFLOAT16] = add_to_float32_BFLOAT16},
    DTYPES(LIST_TRANSFERS)};
