#include "gguf/widen.h"

ALWAYS_INLINE float from_half(uint16_t bits, cairn_dtype dtype) {
    return dtype == CAIRN_FLOAT16 ? maths_from_f16(bits) : maths_from_bf16(bits);
}

static void dequantize(cairn_gguf_type type, const uint8_t *row, int64_t columns, float *values) {
    enum { HALF = CAIRN_CHUNK / 2 };
    const cairn_weight_format *format = &cairn_gguf_blocks[type].format;
    const int zero_point = cairn_zero_point(format);
    for (int64_t left = 0; left < columns; left += CAIRN_CHUNK) {
        const cairn_gguf_chunk chunk = cairn_gguf_decode(type, row, (uint32_t)left / CAIRN_CHUNK);
        uint8_t codes[2][HALF];
        memcpy(codes, chunk.codes, sizeof codes);
        for (int64_t half = 0; half < 2; half++) {
            float scale =
                from_half(chunk.scale, format->scale_dtype) * (float)chunk.subscales[half];
            /* Adding -0 changes no value, not even a zero's sign. */
            float offset = format->has_offsets
                               ? maths_from_f16(chunk.offset) * (float)chunk.suboffsets[half]
                               : -0.0F;
#pragma omp simd
            for (int64_t i = 0; i < HALF; i++)
                values[left + half * HALF + i] =
                    scale * (float)(codes[half][i] - zero_point) + offset;
        }
    }
}

static void load_values(cairn_gguf_type type, const uint8_t *row, int64_t columns, float *values) {
    if (type == GGUF_F32)
        memcpy(values, row, (size_t)columns * sizeof *values);
    else if (type == GGUF_F16)
        for (int64_t i = 0; i < columns; i++)
            values[i] = maths_from_f16(half_at(row + 2 * i));
    else if (type == GGUF_BF16)
        for (int64_t i = 0; i < columns; i++)
            values[i] = maths_from_bf16(half_at(row + 2 * i));
    else
        dequantize(type, row, columns, values);
}

static void store_values(cairn_dtype dtype, const float *values, int64_t columns, char *to) {
    if (dtype == CAIRN_FLOAT32)
        memcpy(to, values, (size_t)columns * sizeof *values);
    else if (dtype == CAIRN_FLOAT16)
        for (int64_t i = 0; i < columns; i++)
            memcpy(to + 2 * i, &(uint16_t){maths_to_f16(values[i])}, 2);
    else if (dtype == CAIRN_BFLOAT16)
        for (int64_t i = 0; i < columns; i++)
            memcpy(to + 2 * i, &(uint16_t){maths_to_bf16(values[i])}, 2);
    else
        for (int64_t i = 0; i < columns; i++)
            memcpy(to + 8 * i, &(double){values[i]}, 8);
}

static bool floats_are_finite(const float *values, int64_t columns) {
    int seen = 0;
    for (int64_t i = 0; i < columns; i++)
        seen |= (maths_bits(values[i]) & 0x7F800000) == 0x7F800000;
    return !seen;
}

static bool halves_are_finite(const uint8_t *row, int64_t columns, cairn_dtype dtype) {
    const uint16_t exponent = dtype == CAIRN_FLOAT16 ? 0x7C00 : 0x7F80;
    uint16_t seen = 0;
    for (int64_t i = 0; i < columns; i++)
        seen |= (half_at(row + 2 * i) & exponent) == exponent;
    return !seen;
}

bool cairn_gguf_widen(const cairn_gguf_widening *widening, cairn_gguf_type type, const uint8_t *row,
                      float *scratch, char *to) {
    const int64_t columns = widening->columns;
    const int64_t *order = widening->column_order;
    const cairn_dtype dtype = widening->dtype;
    if (!order && ((type == GGUF_F16 && dtype == CAIRN_FLOAT16) ||
                   (type == GGUF_BF16 && dtype == CAIRN_BFLOAT16))) {
        memcpy(to, row, (size_t)columns * 2);
        return halves_are_finite(row, columns, dtype);
    }
    float *loaded = order ? scratch + columns : scratch;
    load_values(type, row, columns, loaded);
    for (int64_t i = 0; order && i < columns; i++)
        scratch[i] = loaded[order[i]];
    store_values(dtype, scratch, columns, to);
    return floats_are_finite(scratch, columns);
}
