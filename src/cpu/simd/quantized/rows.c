/* One row at a time: activations become int8, and a weight's row becomes floats. */
#include <math.h>

#include "cpu/simd/gemm/blocks.h"
#include "cpu/simd/quantized/panel.h"

enum { STRIP = 512, HALF = CAIRN_CHUNK / 2, CHUNK_VECTORS = CAIRN_CHUNK / VEC_LANES };

/* Exchanges the lanes whose numbers differ in one bit. */
ALWAYS_INLINE vec partners(vec value, int bit) {
    return bit == 1   ? VEC_SHUFFLE(value, value, VEC_XOR(1))
           : bit == 2 ? VEC_SHUFFLE(value, value, VEC_XOR(2))
           : bit == 4 ? VEC_SHUFFLE(value, value, VEC_XOR(4 % VEC_LANES))
                      : VEC_SHUFFLE(value, value, VEC_XOR(8 % VEC_LANES));
}

/* One round of the Hadamard transform. The product is exact, so fusing it changes no bit. */
ALWAYS_INLINE vec lane_butterflies(vec value, int bit) {
    vec_ints has_bit = ((vec_ints){VEC_XOR(0)} & bit) != 0;
    return vec_fma(value, vec_choose(has_bit, vec_splat(-1), vec_splat(1)), partners(value, bit));
}

/* Applies `step` with each bit of a lane's number, in order. */
#if VEC_LANES == 16
#define EACH_LANE_BIT(step, value) step(step(step(step(value, 1), 2), 4), 8)
#elif VEC_LANES == 8
#define EACH_LANE_BIT(step, value) step(step(step(value, 1), 2), 4)
#else
#define EACH_LANE_BIT(step, value) step(step(value, 1), 2)
#endif

/* Rotates a chunk, or with `is_inverse` applies the transpose, which undoes it 32 times over. */
ALWAYS_INLINE void rotate_chunk(vec parts[CHUNK_VECTORS], bool is_inverse) {
    vec signs[CHUNK_VECTORS];
    UNROLLED for (int64_t i = 0; i < CHUNK_VECTORS; i++) {
        UNROLLED for (int lane = 0; lane < VEC_LANES; lane++) signs[i][lane] =
            rotation_sign(i * VEC_LANES + lane);
        parts[i] = EACH_LANE_BIT(lane_butterflies, is_inverse ? parts[i] : parts[i] * signs[i]);
    }
    butterflies(parts, CHUNK_VECTORS);
    UNROLLED for (int64_t i = 0; is_inverse && i < CHUNK_VECTORS; i++) parts[i] *= signs[i];
}

ALWAYS_INLINE vec larger_partner(vec value, int bit) {
    return vec_max(value, partners(value, bit));
}

ALWAYS_INLINE float largest_magnitude(const vec parts[CHUNK_VECTORS]) {
    vec largest = {0};
    UNROLLED for (int i = 0; i < CHUNK_VECTORS; i++) largest =
        vec_max(largest, (vec)((vec_bits)parts[i] & INT32_MAX));
    return EACH_LANE_BIT(larger_partner, largest)[0];
}

/* A value that is not finite makes its code and so the sum NaN. The scale then passes that on. */
ALWAYS_INLINE void quantize_chunk(cairn_activations *out, const vec parts[CHUNK_VECTORS],
                                  int zero_point, int bits) {
    const float largest = largest_magnitude(parts);
    const vec inverse = vec_splat(largest > 0x1p-120F ? 127 / largest : 0);
    vec halves[2] = {0};
    UNROLLED for (int64_t i = 0; i < CHUNK_VECTORS; i++) {
        vec shifted = parts[i] * inverse + ROUNDER; /* its low byte is the code */
        vec_store_bytes(out->codes + i * VEC_LANES, (vec_ints)shifted);
        halves[i >= CHUNK_VECTORS / 2] += shifted - ROUNDER;
    }
    const float sum = vec_sum(halves[0] + halves[1]);
    const int32_t whole = isnan(sum) ? 0 : (int32_t)sum;
    const int32_t first = bits != 6 || isnan(sum) ? whole : (int32_t)vec_sum(halves[0]);
    out->scale = largest * (1.0F / 127) + sum * 0;
    out->sum = out->scale * sum;
    out->starts[0] = -zero_point * first;
    out->starts[1] = bits == 8 ? (128 - zero_point) * whole : -zero_point * (whole - first);
}

ALWAYS_INLINE void quantize_chunks(cairn_activations *out, const char *values, int64_t chunks,
                                   const cairn_weight_format *format, cairn_dtype dtype) {
    const cairn_weight_format own = *format;
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        vec parts[CHUNK_VECTORS];
        UNROLLED for (int64_t i = 0; i < CHUNK_VECTORS; i++) parts[i] =
            vec_load_as(values + (chunk * CAIRN_CHUNK + i * VEC_LANES) * float_bytes(dtype), dtype);
        if (own.is_rotated)
            rotate_chunk(parts, false);
        quantize_chunk(out + chunk, parts, cairn_zero_point(&own), own.bits);
    }
}

void ISA(quantize_activations)(cairn_activations *out, cairn_matrix row, int64_t columns,
                               const cairn_weight_format *format) {
    int64_t chunk = row.column_stride == 1 ? columns / CAIRN_CHUNK : 0;
    WITH_FLOAT_DTYPE(row.dtype, quantize_chunks, out, row.data, chunk, format);
    for (; chunk * CAIRN_CHUNK < columns; chunk++) {
        float values[CAIRN_CHUNK] = {0};
        widen_block(values, CAIRN_CHUNK, cairn_matrix_from(row, 0, chunk * CAIRN_CHUNK), 1,
                    cairn_min(CAIRN_CHUNK, columns - chunk * CAIRN_CHUNK));
        quantize_chunks(out + chunk, (const char *)values, 1, format, CAIRN_FLOAT32);
    }
}

ALWAYS_INLINE void read_codes(uint8_t *out, const char *codes, int bits) {
    UNROLLED for (int64_t quad = 0; quad < CAIRN_QUADS; quad++) {
        uint32_t four = read_quad(codes, quad, bits);
        memcpy(out + quad * 4, &four, sizeof four);
    }
}

/* List 0 is a row's scale and list 1 its offset, for one half of a chunk. */
ALWAYS_INLINE float factor_of(const char *panel, chunk_place place, int64_t row, int list, int half,
                              const cairn_weight_format *format) {
    int64_t bytes = float_bytes(format->scale_dtype);
    _Alignas(float) char stored[sizeof(float)];
    const char *from = panel + place.group + ((int64_t)list * CAIRN_PANEL_ROWS + row) * bytes;
    if (bytes == 2)
        memcpy(stored, from, 2);
    else
        memcpy(stored, from, 4);
    float factor = scalar_load_as(stored, format->scale_dtype);
    int64_t own = format->subgroup == HALF ? half : list;
    if (format->subgroup)
        factor *= (float)(int8_t)panel[place.chunk + own * CAIRN_PANEL_ROWS + row];
    return factor;
}

void ISA(dequantize_row)(cairn_matrix out, const char *panel, int64_t row, int64_t columns,
                         const cairn_weight_format *format) {
    _Alignas(CAIRN_CACHE_LINE) float values[STRIP];
    _Alignas(CAIRN_CACHE_LINE) uint8_t codes[STRIP];
    float scales[STRIP / HALF];
    float offsets[STRIP / HALF];
    const cairn_panel_layout layout = cairn_layout_of(format);
    const int zero_point = cairn_zero_point(format);
    chunk_place place = place_of_chunk(&layout, 0);
    for (int64_t left = 0; left < columns; left += STRIP) {
        int64_t count = cairn_min(STRIP, columns - left);
        int64_t halves = 0;
        for (; halves * HALF < count; halves += 2, next_chunk(&place, &layout)) {
            WITH_BITS(format->bits, read_codes, codes + halves * HALF,
                      panel + place.chunk + layout.chunk_header + row * 4);
            scales[halves] = factor_of(panel, place, row, 0, 0, format);
            scales[halves + 1] = format->subgroup == HALF
                                     ? factor_of(panel, place, row, 0, 1, format)
                                     : scales[halves];
            /* Adding -0 changes no value, not even a zero's sign. */
            offsets[halves] = offsets[halves + 1] =
                format->has_offsets ? factor_of(panel, place, row, 1, 0, format) : -0.0F;
        }
        for (int64_t half = 0; half < halves; half++)
            UNROLLED for (int64_t i = half * HALF; i < (half + 1) * HALF; i += VEC_LANES) {
                vec_ints steps = vec_load_unsigned_bytes(codes + i) - zero_point;
                vec_store(values + i,
                          __builtin_convertvector(steps, vec) * scales[half] + offsets[half]);
            }
        for (int64_t i = 0; format->is_rotated && i < count; i += CAIRN_CHUNK)
            rotate_chunk((vec *)(values + i), true);
        cairn_grid grid = cairn_run_of(count, out.column_stride);
        ISA(transfers).store[out.dtype](cairn_matrix_from(out, 0, left).data, values, &grid);
    }
}

const cairn_quantized_kernels ISA(quantized) = {ISA(quantize_activations), ISA(dequantize_row),
                                                ISA(quantize_panel), ISA(pack_panel)};
