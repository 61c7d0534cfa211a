/* One row at a time: activations become int8, and a weight's row becomes floats. */
#include "cpu/simd/gemm/blocks.h"
#include "cpu/simd/quantized/panel.h"

enum { STRIP = 512, HALF = CAIRN_CHUNK / 2, CHUNK_VECTORS = CAIRN_CHUNK / VEC_LANES };

/* One round of the Hadamard transform, between the lanes whose numbers differ in bit `n`. */
#define LANE_BUTTERFLIES(value, n)                                                                 \
    (VEC_SHUFFLE(value, value, VEC_XOR(n)) +                                                       \
     (vec)((vec_bits)(value) ^ ((vec_bits){VEC_XOR(0)} / (n)) << 31))

/* Rotates a chunk, or with `is_inverse` applies the transpose, which undoes it 32 times over. */
ALWAYS_INLINE void rotate_chunk(float *values, bool is_inverse) {
    vec parts[CHUNK_VECTORS];
    vec signs[CHUNK_VECTORS];
    UNROLLED for (int64_t i = 0; i < CHUNK_VECTORS; i++) {
        UNROLLED for (int lane = 0; lane < VEC_LANES; lane++) signs[i][lane] =
            rotation_sign(i * VEC_LANES + lane);
        vec part = vec_load(values + i * VEC_LANES) * (is_inverse ? vec_splat(1) : signs[i]);
        part = LANE_BUTTERFLIES(part, 1);
        part = LANE_BUTTERFLIES(part, 2);
#if VEC_LANES >= 8
        part = LANE_BUTTERFLIES(part, 4);
#endif
#if VEC_LANES == 16
        part = LANE_BUTTERFLIES(part, 8);
#endif
        parts[i] = part;
    }
    butterflies(parts, CHUNK_VECTORS);
    UNROLLED for (int64_t i = 0; i < CHUNK_VECTORS; i++)
        vec_store(values + i * VEC_LANES, is_inverse ? parts[i] * signs[i] : parts[i]);
}

/* As an integer, a NaN's magnitude is above all others, so it reaches the scale and the results. */
ALWAYS_INLINE float largest_magnitude(const float *values) {
    int32_t largest = 0;
    _Pragma("omp simd reduction(max : largest)") for (int i = 0; i < CAIRN_CHUNK; i++) {
        int32_t magnitude = (int32_t)(maths_bits(values[i]) & INT32_MAX);
        largest = magnitude > largest ? magnitude : largest;
    }
    float result;
    memcpy(&result, &largest, sizeof result);
    return result;
}

ALWAYS_INLINE void quantize_chunk(cairn_activations *out, const float *values, int zero_point,
                                  int bits) {
    float largest = largest_magnitude(values);
    bool has_codes = largest > 0x1p-120F && largest <= 0x1.fffffep127F;
    vec inverse = vec_splat(has_codes ? 127 / largest : 0);
    vec halves[2] = {0};
    UNROLLED for (int64_t i = 0; i < CHUNK_VECTORS; i++) {
        vec codes = has_codes ? vec_round(vec_load(values + i * VEC_LANES) * inverse) : inverse;
        vec_store_bytes(out->codes + i * VEC_LANES, __builtin_convertvector(codes, vec_ints));
        halves[bits == 6 && i >= CHUNK_VECTORS / 2] += codes;
    }
    int32_t first = (int32_t)vec_sum(halves[0]);
    int32_t second = bits == 6 ? (int32_t)vec_sum(halves[1]) : 0;
    out->scale = largest / 127;
    out->sum = out->scale * (float)(first + second);
    out->starts[0] = -zero_point * first;
    out->starts[1] = bits == 8 ? (128 - zero_point) * first : -zero_point * second;
}

void ISA(quantize_activations)(cairn_activations *out, cairn_matrix row, int64_t columns,
                               const cairn_weight_format *format) {
    _Alignas(CAIRN_CACHE_LINE) float values[STRIP];
    const int zero_point = cairn_zero_point(format);
    for (int64_t left = 0; left < columns; left += STRIP) {
        int64_t count = cairn_min(STRIP, columns - left);
        widen_block(values, STRIP, cairn_matrix_from(row, 0, left), 1, count);
        for (int64_t i = count; i % CAIRN_CHUNK != 0; i++)
            values[i] = 0;
        for (int64_t i = 0; format->is_rotated && i < count; i += CAIRN_CHUNK)
            rotate_chunk(values + i, false);
        for (int64_t i = 0; i < count; i += CAIRN_CHUNK)
            WITH_BITS(format->bits, quantize_chunk, out++, values + i, zero_point);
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
            rotate_chunk(values + i, true);
        cairn_grid grid = cairn_run_of(count, out.column_stride);
        ISA(transfers).store[out.dtype](cairn_matrix_from(out, 0, left).data, values, &grid);
    }
}

const cairn_quantized_kernels ISA(quantized) = {ISA(quantize_activations), ISA(dequantize_row),
                                                ISA(quantize_panel), ISA(pack_panel)};
