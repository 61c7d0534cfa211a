/* One thread's matrix product: the choice of path, and the last step of each. */
#include "cpu/simd/gemm/gemm.h"

/* Up to these row counts, reading b in place beats packing it. */
enum { AXPY_ROWS = 10, DOT_ROWS = VEC_LANES > 8 ? 24 : 12 };

ALWAYS_INLINE vec load_strided(const char *from, int64_t stride, int64_t count, cairn_dtype dtype) {
    if (stride == 1)
        return vec_load_some(from, count, dtype);
    if (stride == 0)
        return vec_splat(scalar_load_as(from, dtype));
    float values[VEC_LANES] = {0};
    for (int64_t i = 0; i < cairn_min(count, VEC_LANES); i++)
        values[i] = scalar_load_as(from + i * stride * float_bytes(dtype), dtype);
    return vec_load(values);
}

ALWAYS_INLINE void finish_row(const cairn_gemm *product, char *out, const char *bias,
                              const float *sums, int64_t columns, cairn_dtype dtype) {
    const vec alpha = vec_splat(product->alpha);
    const vec beta = vec_splat(product->beta);
    const bool biased = product->beta != 0;
    const int64_t out_stride = product->out.column_stride;
    const int64_t bias_stride = product->bias.column_stride;
    const int64_t bytes = float_bytes(dtype);
    int64_t i = 0;
    if (out_stride == 1 && (!biased || bias_stride == 1)) {
        for (; i + VEC_LANES <= columns; i += VEC_LANES) {
            vec value = vec_load(sums + i) * alpha;
            vec_store_as(
                out + i * bytes,
                biased ? vec_fma(beta, vec_load_as(bias + i * bytes, dtype), value) : value, dtype);
        }
    }
    for (; i < columns; i += VEC_LANES) {
        vec value = vec_load(sums + i) * alpha;
        if (biased)
            value = vec_fma(
                beta, load_strided(bias + i * bias_stride * bytes, bias_stride, columns - i, dtype),
                value);
        if (out_stride == 1) {
            vec_store_some(out + i * bytes, value, columns - i, dtype);
            continue;
        }
        float values[VEC_LANES];
        vec_store(values, value);
        for (int64_t lane = 0; lane < cairn_min(columns - i, VEC_LANES); lane++)
            scalar_store_as(out + (i + lane) * out_stride * bytes, values[lane], dtype);
    }
}

void ISA(write_block)(const cairn_gemm *product, int64_t top, int64_t left, const float *sums,
                      int64_t pitch, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows && columns > 0; row++)
        WITH_FLOAT_DTYPE(product->out.dtype, finish_row, product,
                         cairn_matrix_from(product->out, top + row, left).data,
                         cairn_matrix_from(product->bias, top + row, left).data, sums + row * pitch,
                         columns);
}

void ISA(finish_block)(const cairn_gemm *product, int64_t top, int64_t left, const float *sums,
                       int64_t pitch, int64_t rows, int64_t columns) {
    ISA(write_block)(product, top, left, sums, pitch, rows, columns);
    if (product->written)
        product->written(product->context, top, left, rows, columns);
}

static cairn_gemm_path choose_path(const cairn_gemm *product, bool fixed_order) {
    if (fixed_order)
        return CAIRN_PATH_PACKED;
    if (product->rows <= DOT_ROWS && product->b.row_stride == 1 &&
        product->depth >= VEC_LANES * cairn_max(product->rows / 2, 1))
        return CAIRN_PATH_DOT;
    if (product->rows <= AXPY_ROWS && product->b.column_stride == 1)
        return CAIRN_PATH_AXPY;
    return CAIRN_PATH_PACKED;
}

static const struct {
    int64_t (*floats)(int64_t rows, int64_t columns, int64_t depth);
    void (*multiply)(const cairn_gemm *product, float *scratch);
} paths[CAIRN_PATH_COUNT] = {
    [CAIRN_PATH_PACKED] = {ISA(packed_floats), ISA(multiply_packed)},
    [CAIRN_PATH_AXPY] = {ISA(axpy_floats), ISA(multiply_axpy)},
    [CAIRN_PATH_DOT] = {ISA(dot_floats), ISA(multiply_dot)},
};

static size_t scratch_size(cairn_gemm_path path, int64_t rows, int64_t columns, int64_t depth) {
    if (path != CAIRN_PATH_PACKED)
        rows = cairn_min(rows, path == CAIRN_PATH_DOT ? DOT_ROWS : AXPY_ROWS);
    int64_t floats =
        paths[path].floats(cairn_max(rows, 1), cairn_max(columns, 1), cairn_max(depth, 1));
    return (size_t)cairn_round_up(floats, LINE_FLOATS) * sizeof(float);
}

static void multiply(cairn_gemm_path path, const cairn_gemm *product, void *scratch) {
    static const float zeros[VEC_LANES];
    if (product->rows == 0 || product->columns == 0)
        return;
    if (product->depth > 0) {
        paths[path].multiply(product, scratch);
        return;
    }
    for (int64_t left = 0; left < product->columns; left += VEC_LANES)
        ISA(finish_block)
    (product, 0, left, zeros, 0, product->rows, cairn_min(VEC_LANES, product->columns - left));
}

const cairn_matmul_kernels ISA(matmul) = {choose_path, scratch_size, multiply, ISA(join_slabs)};
