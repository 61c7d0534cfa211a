#include "cpu/simd/gemm/pack.h"

#include "cpu/simd/gemm/pack_words.h"

ALWAYS_INLINE void pack_b_rows(float *packed, cairn_matrix b, int64_t k_size, int64_t columns,
                               cairn_dtype dtype) {
    enum { ROWS_AHEAD = 12 };
    const int64_t bytes = float_bytes(dtype);
    for (int64_t k = 0; k < k_size; k++) {
        const char *row = b.data + k * b.row_stride * bytes;
        float *out = packed + k * TILE_COLUMNS;
        int64_t j = 0;
        for (; j + TILE_COLUMNS <= columns; j += TILE_COLUMNS, out += k_size * TILE_COLUMNS) {
            UNROLLED for (int i = 0; i < TILE_COLUMNS; i += VEC_LANES) {
                if (i * bytes % CAIRN_CACHE_LINE == 0)
                    vec_prefetch(row, (ROWS_AHEAD * b.row_stride + j + i) * bytes);
                vec_store(out + i, vec_load_as(row + (j + i) * bytes, dtype));
            }
        }
        for (; j < columns; j += VEC_LANES, out += VEC_LANES)
            vec_store(out, vec_load_some(row + j * bytes, columns - j, dtype));
    }
}

/* Transposes `count` steps of K for one vector's width of columns. Columns past the last repeat
 * it. */
ALWAYS_INLINE void pack_square(float *out, const char *from, int64_t step, int64_t columns,
                               int64_t count, cairn_dtype dtype) {
    vec square[VEC_LANES];
    UNROLLED for (int i = 0; i < VEC_LANES; i++, from += i < columns ? step : 0) {
        vec_prefetch(from, VEC_LANES * step);
        square[i] = vec_load_some(from, count, dtype);
    }
    vec_transpose(square);
    UNROLLED for (int64_t i = 0; i < VEC_LANES; i++) {
        if (i < count)
            vec_store(out + i * TILE_COLUMNS, square[i]);
    }
}

ALWAYS_INLINE void pack_b_columns(float *packed, cairn_matrix b, int64_t k_size, int64_t columns,
                                  cairn_dtype dtype) {
    const int64_t bytes = float_bytes(dtype);
    const int64_t step = b.column_stride * bytes;
    for (int64_t j = 0; j < columns; j += VEC_LANES) {
        float *out = packed + (j - j % TILE_COLUMNS) * k_size + j % TILE_COLUMNS;
        const char *from = b.data + j * step;
        int64_t k = 0;
        for (; j + VEC_LANES <= columns && k + VEC_LANES <= k_size; k += VEC_LANES)
            pack_square(out + k * TILE_COLUMNS, from + k * bytes, step, VEC_LANES, VEC_LANES,
                        dtype);
        for (; k < k_size; k += VEC_LANES)
            pack_square(out + k * TILE_COLUMNS, from + k * bytes, step, columns - j, k_size - k,
                        dtype);
    }
}

void ISA(pack_b)(float *packed, cairn_matrix b, int64_t k_size, int64_t columns,
                 word_format format) {
    if (format != ONE_FLOAT) {
        ISA(pack_b_words)(packed, b, k_size, columns, format);
    } else if (b.column_stride == 1) {
        WITH_FLOAT_DTYPE(b.dtype, pack_b_rows, packed, b, k_size, columns);
    } else if (b.row_stride == 1) {
        WITH_FLOAT_DTYPE(b.dtype, pack_b_columns, packed, b, k_size, columns);
    } else {
        memset(packed, 0, (size_t)(cairn_round_up(columns, TILE_COLUMNS) * k_size) * sizeof(float));
        for (int64_t j = 0; j < columns; j += TILE_COLUMNS)
            widen_block(packed + j * k_size, TILE_COLUMNS, cairn_matrix_from(b, 0, j), k_size,
                        cairn_min(TILE_COLUMNS, columns - j));
    }
}

void ISA(pack_strips)(float *packed, cairn_matrix b, int64_t k_size, int64_t columns) {
    const int64_t rest = columns % TILE_COLUMNS;
    const int64_t whole = columns - rest;
    ISA(pack_b)(packed, b, k_size, whole, ONE_FLOAT);
    if (rest > 0)
        widen_block(packed + whole * k_size, rest, cairn_matrix_from(b, 0, whole), k_size, rest);
}

ALWAYS_INLINE void pack_a_columns(float *panel, cairn_matrix a, int64_t readable, int64_t k_size,
                                  cairn_dtype dtype) {
    for (int64_t k = 0; k < k_size; k++) {
        UNROLLED for (int i = 0; i < COLUMN_PITCH; i += VEC_LANES)
            vec_store(panel + k * COLUMN_PITCH + i,
                      vec_load_some(a.data + (k * a.column_stride + i) * float_bytes(dtype),
                                    readable - i, dtype));
    }
}

void ISA(pack_a)(float *panel, cairn_matrix a, int64_t readable, int64_t k_size, bool column_major,
                 word_format format) {
    if (column_major) {
        if (readable >= COLUMN_PITCH)
            WITH_FLOAT_DTYPE(a.dtype, pack_a_columns, panel, a, COLUMN_PITCH, k_size);
        else
            WITH_FLOAT_DTYPE(a.dtype, pack_a_columns, panel, a, readable, k_size);
        return;
    }
    int64_t rows = cairn_min(readable, PANEL_ROWS);
    ISA(pack_rows)(panel, ROW_PITCH, a, rows, k_size, format);
    for (int64_t row = rows; row % ROW_STEP != 0; row++)
        memset(panel + row * ROW_PITCH, 0,
               (size_t)cairn_ceil_div(k_size, word_depth(format)) * sizeof(float));
}
