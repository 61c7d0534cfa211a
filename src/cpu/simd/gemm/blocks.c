#include "cpu/simd/gemm/blocks.h"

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

ALWAYS_INLINE void finish_row(const cairn_gemm *gemm, char *out, const char *bias,
                              const float *sums, int64_t columns, cairn_dtype dtype) {
    const vec alpha = vec_splat(gemm->alpha);
    const vec beta = vec_splat(gemm->beta);
    const bool biased = gemm->beta != 0;
    const int64_t out_stride = gemm->out.column_stride;
    const int64_t bias_stride = gemm->bias.column_stride;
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

static void finish_integers(const cairn_gemm *gemm, uint32_t *out, const uint32_t *bias,
                            const uint32_t *sums, int64_t columns) {
    const int64_t out_stride = gemm->out.column_stride;
    const int64_t bias_stride = gemm->bias.column_stride;
    if (gemm->beta == 0 && out_stride == 1)
        memcpy(out, sums, (size_t)columns * sizeof *out);
    else
        for (int64_t i = 0; i < columns; i++)
            out[i * out_stride] = sums[i] + (gemm->beta != 0 ? bias[i * bias_stride] : 0);
}

/* One vector of each row, so that a narrow block costs little for each row. */
static void write_floats(const cairn_gemm *gemm, int64_t top, int64_t left, const float *sums,
                         int64_t pitch, int64_t rows, int64_t columns) {
    const vec alpha = vec_splat(gemm->alpha);
    const vec beta = vec_splat(gemm->beta);
    const int64_t out_pitch = gemm->out.row_stride;
    const int64_t bias_pitch = gemm->bias.row_stride;
    float *out = (float *)gemm->out.data + top * out_pitch + left;
    const float *bias =
        gemm->beta != 0 ? (const float *)gemm->bias.data + top * bias_pitch + left : NULL;
    for (int64_t row = 0; row < rows; row++) {
        vec value = vec_load(sums + row * pitch) * alpha;
        if (bias)
            value = vec_fma(beta, vec_load_some(bias + row * bias_pitch, columns, CAIRN_FLOAT32),
                            value);
        vec_store_some(out + row * out_pitch, value, columns, CAIRN_FLOAT32);
    }
}

void ISA(write_block)(const cairn_gemm *gemm, int64_t top, int64_t left, const float *sums,
                      int64_t pitch, int64_t rows, int64_t columns) {
    if (gemm->out.dtype == CAIRN_FLOAT32 && gemm->out.column_stride == 1 &&
        (gemm->beta == 0 || gemm->bias.column_stride == 1) && columns <= 4 * (int64_t)VEC_LANES) {
        for (int64_t j = 0; j < columns; j += VEC_LANES)
            write_floats(gemm, top, left + j, sums + j, pitch, rows, columns - j);
        return;
    }
    for (int64_t row = 0; row < rows && columns > 0; row++) {
        char *out = cairn_matrix_from(gemm->out, top + row, left).data;
        const char *bias = cairn_matrix_from(gemm->bias, top + row, left).data;
        if (gemm->out.dtype == CAIRN_INT32)
            finish_integers(gemm, (uint32_t *)out, (const uint32_t *)bias,
                            (const uint32_t *)sums + row * pitch, columns);
        else
            WITH_FLOAT_DTYPE(gemm->out.dtype, finish_row, gemm, out, bias, sums + row * pitch,
                             columns);
    }
}

void ISA(finish_block)(const cairn_gemm *gemm, int64_t top, int64_t left, const float *sums,
                       int64_t pitch, int64_t rows, int64_t columns) {
    ISA(write_block)(gemm, top, left, sums, pitch, rows, columns);
    if (gemm->written)
        gemm->written(gemm->context, top, left, rows, columns);
}
