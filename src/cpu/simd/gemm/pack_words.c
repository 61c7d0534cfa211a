/* A line is a row of `a` or a column of b. */
#include "cpu/simd/gemm/pack_words.h"

#include "cpu/simd/gemm/microkernel.h"

/* Not inlined, since only odd strides need it. */
static __attribute__((noinline)) void gather(char *to, const char *from, int64_t stride,
                                             int64_t count, int64_t bytes) {
    for (int64_t i = 0; i < count; i++)
        for (int64_t byte = 0; byte < bytes; byte++)
            to[i * bytes + byte] = from[i * stride * bytes + byte];
}

/* The next VEC_LANES words of one line, which has `count` elements left. */
ALWAYS_INLINE vec words_along(const char *from, int64_t stride, int64_t count, word_format format) {
    char gathered[sizeof(vec)];
    if (stride != 1)
        gather(gathered, from, stride, cairn_min(count, VEC_LANES * word_depth(format)),
               factor_bytes(format));
    return load_words(stride == 1 ? from : gathered, count, format);
}

/* The next word of each of up to VEC_LANES lines that lie side by side. */
ALWAYS_INLINE vec words_across(const char *from, int64_t step, int64_t lines, int64_t count,
                               word_format format) {
    vec_bits words = {0};
    UNROLLED for (int k = 0; k < word_depth(format); k++) {
        if (k >= count)
            break;
        vec_bits elements = vec_load_to_lanes(from + k * step, lines, factor_bytes(format));
        if (format == TWO_INT16)
            elements = (vec_bits)((vec_shorts)(elements << 8) >> 8);
        words |= elements << (32 / word_depth(format) * k);
    }
    return (vec)words;
}

static bool lies_across(cairn_matrix lines) {
    return lines.row_stride == 1 && lines.column_stride != 1;
}

static int64_t strip_offset(int64_t column, int64_t words) {
    return (column - column % TILE_COLUMNS) * words + column % TILE_COLUMNS;
}

ALWAYS_INLINE void pack_b_rows(float *packed, cairn_matrix b, int64_t k_size, int64_t columns,
                               word_format format) {
    enum { ROWS_AHEAD = 12 };
    const int64_t bytes = factor_bytes(format);
    const int64_t depth = word_depth(format);
    const int64_t step = b.row_stride * bytes;
    const int64_t words = cairn_ceil_div(k_size, depth);
    for (int64_t k = 0; k < k_size; k += depth, packed += TILE_COLUMNS) {
        const char *row = b.data + k * step;
        int64_t j = 0;
        for (; k + depth <= k_size && j + TILE_COLUMNS <= columns; j += TILE_COLUMNS) {
            UNROLLED for (int64_t i = 0; i < TILE_COLUMNS; i += VEC_LANES) {
                for (int n = 0; n < depth && i * bytes % CAIRN_CACHE_LINE == 0; n++)
                    vec_prefetch(row, (ROWS_AHEAD + n) * step + (j + i) * bytes);
                vec words_of_b =
                    words_across(row + (j + i) * bytes, step, VEC_LANES, depth, format);
                vec_store(packed + j * words + i, as_b(words_of_b, format));
            }
        }
        for (; j < columns; j += VEC_LANES)
            vec_store(
                packed + strip_offset(j, words),
                as_b(words_across(row + j * bytes, step, columns - j, k_size - k, format), format));
    }
}

/* Stores the first `count` rows of a square's transpose. */
ALWAYS_INLINE void store_transposed(float *to, int64_t pitch, vec square[VEC_LANES],
                                    int64_t count) {
    vec_transpose(square);
    UNROLLED for (int64_t i = 0; i < VEC_LANES; i++) {
        if (i < count)
            vec_store(to + i * pitch, square[i]);
    }
}

static __attribute__((noinline)) void store_ragged(float *to, int64_t pitch, vec square[VEC_LANES],
                                                   int64_t count) {
    store_transposed(to, pitch, square, count);
}

/* Columns past the last repeat it. */
ALWAYS_INLINE void pack_b_columns(float *packed, cairn_matrix b, int64_t k_size, int64_t columns,
                                  word_format format) {
    const int64_t bytes = factor_bytes(format);
    const int64_t side = VEC_LANES * word_depth(format);
    const int64_t step = b.column_stride * bytes;
    const int64_t words = cairn_ceil_div(k_size, word_depth(format));
    for (int64_t j = 0; j < columns; j += VEC_LANES) {
        float *out = packed + strip_offset(j, words);
        int64_t k = 0;
        for (; b.row_stride == 1 && j + VEC_LANES <= columns && k + side <= k_size;
             k += side, out += (int64_t)VEC_LANES * TILE_COLUMNS) {
            vec square[VEC_LANES];
            const char *from = b.data + j * step + k * bytes;
            UNROLLED for (int i = 0; i < VEC_LANES; i++) {
                vec_prefetch(from, (VEC_LANES + i) * step);
                square[i] = as_b(load_words(from + i * step, side, format), format);
            }
            store_transposed(out, TILE_COLUMNS, square, VEC_LANES);
        }
        for (; k < k_size; k += side, out += (int64_t)VEC_LANES * TILE_COLUMNS) {
            vec square[VEC_LANES];
            ROLLED for (int i = 0; i < VEC_LANES; i++) square[i] =
                as_b(words_along(cairn_matrix_from(b, k, cairn_min(j + i, columns - 1)).data,
                                 b.row_stride, k_size - k, format),
                     format);
            store_ragged(out, TILE_COLUMNS, square, cairn_ceil_div(k_size - k, word_depth(format)));
        }
    }
}

ALWAYS_INLINE void pack_rows(float *to, int64_t pitch, cairn_matrix a, int64_t rows, int64_t k_size,
                             word_format format) {
    const int64_t bytes = factor_bytes(format);
    const int64_t depth = word_depth(format);
    const int64_t step = a.column_stride * bytes;
    if (!lies_across(a) || rows == 1) {
        for (int64_t row = 0; row < rows; row++)
            for (int64_t k = 0; k < k_size; k += VEC_LANES * depth)
                vec_store(to + row * pitch + k / depth,
                          words_along(a.data + row * a.row_stride * bytes + k * step,
                                      a.column_stride, k_size - k, format));
        return;
    }
    for (int64_t k = 0; k < k_size; k += VEC_LANES * depth) {
        for (int64_t row = 0; row < rows; row += VEC_LANES) {
            vec square[VEC_LANES];
            ROLLED for (int64_t i = 0, at = k; i < VEC_LANES; i++, at += depth) square[i] =
                at < k_size ? words_across(a.data + row * bytes + at * step, step, rows - row,
                                           k_size - at, format)
                            : vec_splat(0);
            store_ragged(to + row * pitch + k / depth, pitch, square, rows - row);
        }
    }
}

void ISA(pack_b_words)(float *packed, cairn_matrix b, int64_t k_size, int64_t columns,
                       word_format format) {
#define PACK_B(constant)                                                                           \
    if (format == (constant) && lies_across(cairn_transposed(b)))                                  \
        pack_b_rows(packed, b, k_size, columns, constant);                                         \
    else if (format == (constant))                                                                 \
        pack_b_columns(packed, b, k_size, columns, constant);
    NARROW_FORMATS(PACK_B)
}

void ISA(pack_rows)(float *to, int64_t pitch, cairn_matrix a, int64_t rows, int64_t k_size,
                    word_format format) {
#define PACK_ROWS(constant)                                                                        \
    if (format == (constant))                                                                      \
        pack_rows(to, pitch, a, rows, k_size, constant);
    NARROW_FORMATS(PACK_ROWS)
    if (format != ONE_FLOAT)
        return;
    for (int64_t row = 0; row < rows; row++)
        vec_store(to + row * pitch + (k_size - 1) / VEC_LANES * VEC_LANES, vec_splat(0));
    widen_block(to, pitch, a, rows, k_size);
}
