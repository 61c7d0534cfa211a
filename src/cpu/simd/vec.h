/* The vector vocabulary: the only file that knows an instruction set's intrinsics. Plain arithmetic
 * on its types uses C's operators. */
#ifndef CAIRN_CPU_SIMD_VEC_H
#define CAIRN_CPU_SIMD_VEC_H

#include <string.h>

#include "cpu/simd/maths.h"
#include "ir/dtype.h"

#if defined(CAIRN_FOR_AVX512)
#include <immintrin.h>
#define CAIRN_ISA_SUFFIX avx512
#define VEC_NAME "avx512"
#define VEC_LANES 16
#define VEC_XOR(n) VEC_FOUR(0, n), VEC_FOUR(4, n), VEC_FOUR(8, n), VEC_FOUR(12, n)
#define VEC_REGISTERS 32
#define VEC_LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define VEC_HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#define VEC_EVENS 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define VEC_ODDS 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(CAIRN_FOR_AVX2)
#include <immintrin.h>
#define CAIRN_ISA_SUFFIX avx2
#define VEC_NAME "avx2"
#define VEC_LANES 8
#define VEC_XOR(n) VEC_FOUR(0, n), VEC_FOUR(4, n)
#define VEC_REGISTERS 16
#define VEC_LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define VEC_HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#define VEC_EVENS 0, 2, 4, 6, 8, 10, 12, 14
#define VEC_ODDS 1, 3, 5, 7, 9, 11, 13, 15
#else
#define CAIRN_ISA_SUFFIX baseline
#define VEC_LANES 4
#define VEC_XOR(n) VEC_FOUR(0, n)
#define VEC_LOW_HALVES 0, 4, 1, 5
#define VEC_HIGH_HALVES 2, 6, 3, 7
#define VEC_EVENS 0, 2, 4, 6
#define VEC_ODDS 1, 3, 5, 7
#ifdef __aarch64__
#include <arm_neon.h>
#define VEC_NAME "baseline (neon)"
#define VEC_REGISTERS 32
#else
#define VEC_NAME "baseline"
#define VEC_REGISTERS 16
#endif
#endif

/* VEC_XOR(n) lists the lanes' numbers, each with the bits of n flipped. */
#define VEC_FOUR(first, n)                                                                         \
    (first) ^ (n), ((first) + 1) ^ (n), ((first) + 2) ^ (n), ((first) + 3) ^ (n)

/* Marks a loop whose iterations are independent, for the compiler to vectorise. */
#define SIMD _Pragma("omp simd")
/* Marks a loop of a known, small count over registers. With a sanitizer's checks in each copy,
 * unrolling only makes the build slow. */
#ifdef CAIRN_SANITIZED
#define UNROLLED
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif
/* Marks a loop whose copies would only make the build slow. */
#define ROLLED _Pragma("GCC unroll 1")

typedef float vec __attribute__((vector_size(VEC_LANES * 4)));
typedef uint32_t vec_bits __attribute__((vector_size(VEC_LANES * 4)));
typedef double vec_doubles __attribute__((vector_size(VEC_LANES * 4)));
typedef uint16_t vec_halves __attribute__((vector_size(VEC_LANES * 2)));

ALWAYS_INLINE vec vec_splat(float value) {
    return value - (vec){0};
}

ALWAYS_INLINE vec vec_load(const float *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

ALWAYS_INLINE void vec_store(float *to, vec value) {
    memcpy(to, &value, sizeof value);
}

/* Half a vector's worth of floats, as doubles. */
ALWAYS_INLINE vec_doubles vec_load_doubled(const void *from) {
#if defined(CAIRN_FOR_AVX512)
    return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif defined(CAIRN_FOR_AVX2)
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
    return (vec_doubles){((const float *)from)[0], ((const float *)from)[1]};
#endif
}

/* Prefetches a cache line into L2. The address may lie outside any buffer. */
ALWAYS_INLINE void vec_prefetch(const void *base, int64_t bytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave the buffer
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)bytes), 0, 2);
}

/* The same, into L1. */
ALWAYS_INLINE void vec_prefetch_near(const void *base, int64_t bytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): as above
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)bytes), 0, 3);
}

/* a * b + c. It rounds once, except on a baseline that has no such instruction. */
ALWAYS_INLINE vec vec_fma(vec a, vec b, vec c) {
#if defined(CAIRN_FOR_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(CAIRN_FOR_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

/* The same, in the sum's own register. In a loop that needs nearly every register, GCC otherwise
 * moves the sums about and spills them. */
ALWAYS_INLINE vec vec_accumulate(vec sum, vec a, vec b) {
#if defined(CAIRN_FOR_AVX512) || defined(CAIRN_FOR_AVX2)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return vec_fma(a, b, sum);
#endif
}

/* Hides a number from the optimiser, which would give each offset made from it a register. */
ALWAYS_INLINE int64_t opaque(int64_t value) {
    __asm__ volatile("" : "+r"(value));
    return value;
}

/* Gives `b` in each lane where either is NaN. */
ALWAYS_INLINE vec vec_max(vec a, vec b) {
#if defined(CAIRN_FOR_AVX512)
    return _mm512_max_ps(a, b);
#elif defined(CAIRN_FOR_AVX2)
    return _mm256_max_ps(a, b);
#else
    vec_bits greater = (vec_bits)(a > b);
    return (vec)(((vec_bits)a & greater) | ((vec_bits)b & ~greater));
#endif
}

ALWAYS_INLINE float vec_sum(vec value) {
#if defined(CAIRN_FOR_AVX512)
    __m256 eight = _mm512_castps512_ps256(value) + _mm512_extractf32x8_ps(value, 1);
#elif defined(CAIRN_FOR_AVX2)
    __m256 eight = value;
#endif
#if VEC_LANES > 4
    __m128 half = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
#else
    return (value[0] + value[2]) + (value[1] + value[3]);
#endif
}

/* Each one's vec_sum, with the same bits. */
ALWAYS_INLINE void vec_sum_each(float sums[4], const vec values[4]) {
#if defined(CAIRN_FOR_AVX512)
    vec low = _mm512_shuffle_f32x4(values[0], values[1], 0x44) +
              _mm512_shuffle_f32x4(values[0], values[1], 0xEE);
    vec high = _mm512_shuffle_f32x4(values[2], values[3], 0x44) +
               _mm512_shuffle_f32x4(values[2], values[3], 0xEE);
    vec fours = _mm512_shuffle_f32x4(low, high, 0x88) + _mm512_shuffle_f32x4(low, high, 0xDD);
    fours += _mm512_permute_ps(fours, 0x4E);
    fours += _mm512_permute_ps(fours, 0xB1);
    _mm_storeu_ps(
        sums, _mm512_castps512_ps128(_mm512_permutexvar_ps(_mm512_set4_epi32(12, 8, 4, 0), fours)));
#else
    UNROLLED for (int i = 0; i < 4; i++) sums[i] = vec_sum(values[i]);
#endif
}

/* Wraps round. */
ALWAYS_INLINE uint32_t vec_sum_bits(vec_bits value) {
#if defined(CAIRN_FOR_AVX512)
    __m256i half = _mm256_add_epi32(_mm512_castsi512_si256((__m512i)value),
                                    _mm512_extracti64x4_epi64((__m512i)value, 1));
#elif defined(CAIRN_FOR_AVX2)
    __m256i half = (__m256i)value;
#endif
#if VEC_LANES > 4
    __m128i four = _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    four = _mm_add_epi32(four, _mm_shuffle_epi32(four, 0x4E));
    return (uint32_t)_mm_cvtsi128_si32(_mm_add_epi32(four, _mm_shuffle_epi32(four, 0xB1)));
#else
    return value[0] + value[1] + value[2] + value[3];
#endif
}

#ifdef __clang__
#define VEC_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define VEC_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vec_bits){__VA_ARGS__})
#endif

/* Lane i gets the value's lane picks[i]. */
ALWAYS_INLINE vec vec_pick(vec value, vec_bits picks) {
#if defined(CAIRN_FOR_AVX512)
    return _mm512_permutexvar_ps((__m512i)picks, value);
#elif defined(CAIRN_FOR_AVX2)
    return _mm256_permutevar8x32_ps(value, (__m256i)picks);
#else
    return (vec){value[picks[0]], value[picks[1]], value[picks[2]], value[picks[3]]};
#endif
}

/* No lane may be NaN. */
ALWAYS_INLINE float vec_largest(vec value) {
    UNROLLED for (int round = 0; round < __builtin_ctz(VEC_LANES); round++) value =
        vec_max(VEC_SHUFFLE(value, value, VEC_EVENS), VEC_SHUFFLE(value, value, VEC_ODDS));
    return value[0];
}

/* The sums of VEC_LANES vectors take these two steps, which add each one's lanes in the same order.
 * Here, lane i of each four gets the sum of those four lanes of values[i]. */
ALWAYS_INLINE vec vec_sum_fours(const vec values[4]) {
#if defined(CAIRN_FOR_AVX512)
    vec low = _mm512_unpacklo_ps(values[0], values[1]) + _mm512_unpackhi_ps(values[0], values[1]);
    vec high = _mm512_unpacklo_ps(values[2], values[3]) + _mm512_unpackhi_ps(values[2], values[3]);
    return _mm512_shuffle_ps(low, high, 0x44) + _mm512_shuffle_ps(low, high, 0xEE);
#elif defined(CAIRN_FOR_AVX2)
    vec low = _mm256_unpacklo_ps(values[0], values[1]) + _mm256_unpackhi_ps(values[0], values[1]);
    vec high = _mm256_unpacklo_ps(values[2], values[3]) + _mm256_unpackhi_ps(values[2], values[3]);
    return _mm256_shuffle_ps(low, high, 0x44) + _mm256_shuffle_ps(low, high, 0xEE);
#else
    vec low =
        VEC_SHUFFLE(values[0], values[1], VEC_EVENS) + VEC_SHUFFLE(values[0], values[1], VEC_ODDS);
    vec high =
        VEC_SHUFFLE(values[2], values[3], VEC_EVENS) + VEC_SHUFFLE(values[2], values[3], VEC_ODDS);
    return VEC_SHUFFLE(low, high, VEC_EVENS) + VEC_SHUFFLE(low, high, VEC_ODDS);
#endif
}

/* The result's i-th four lanes are the sum of the fours of parts[i]. */
ALWAYS_INLINE vec vec_join_fours(const vec parts[VEC_LANES / 4]) {
#if defined(CAIRN_FOR_AVX512)
    vec low = _mm512_shuffle_f32x4(parts[0], parts[1], 0x44) +
              _mm512_shuffle_f32x4(parts[0], parts[1], 0xEE);
    vec high = _mm512_shuffle_f32x4(parts[2], parts[3], 0x44) +
               _mm512_shuffle_f32x4(parts[2], parts[3], 0xEE);
    return _mm512_shuffle_f32x4(low, high, 0x88) + _mm512_shuffle_f32x4(low, high, 0xDD);
#elif defined(CAIRN_FOR_AVX2)
    return _mm256_permute2f128_ps(parts[0], parts[1], 0x20) +
           _mm256_permute2f128_ps(parts[0], parts[1], 0x31);
#else
    return parts[0];
#endif
}

/* maths_exp, with the same bits, for lanes that are not above 0. */
ALWAYS_INLINE vec vec_exp_of_negative(vec x) {
#ifdef CAIRN_FOR_AVX512
    /* One instruction here does the work of the two scales, and a mask that of the clamps. */
    __mmask16 stays = _mm512_cmp_ps_mask(x, vec_splat(-104.0F), _CMP_NLT_UQ);
    float lanes[VEC_LANES];
    float whole[VEC_LANES];
    vec_store(lanes, x);
    SIMD
    for (int lane = 0; lane < VEC_LANES; lane++) {
        whole[lane] = maths_exp_shifted(lanes[lane]) - MATHS_ROUNDER;
        lanes[lane] = maths_exp_series(lanes[lane], whole[lane]);
    }
    return _mm512_maskz_scalef_ps(stays, vec_load(lanes), vec_load(whole));
#else
    float lanes[VEC_LANES];
    vec_store(lanes, x);
    SIMD
    for (int lane = 0; lane < VEC_LANES; lane++)
        lanes[lane] = maths_exp(lanes[lane]);
    return vec_load(lanes);
#endif
}

ALWAYS_INLINE void vec_transpose(vec rows[VEC_LANES]) {
#ifdef CAIRN_FOR_AVX2
    /* Only the last of the three rounds crosses a vector's halves, which is slow. */
    vec pairs[8];
    vec fours[8];
    UNROLLED for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLLED for (int i = 0; i < 8; i += 2) {
        int from = i / 4 * 4 + i % 4 / 2;
        fours[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        fours[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
#else
    /* Interleaving the two halves, once for each halving of the lanes, transposes a square. */
    UNROLLED for (int round = 0; round < __builtin_ctz(VEC_LANES); round++) {
        vec mixed[VEC_LANES];
        UNROLLED for (size_t i = 0; i < VEC_LANES / 2; i++) {
            mixed[2 * i] = VEC_SHUFFLE(rows[i], rows[i + VEC_LANES / 2], VEC_LOW_HALVES);
            mixed[2 * i + 1] = VEC_SHUFFLE(rows[i], rows[i + VEC_LANES / 2], VEC_HIGH_HALVES);
        }
        UNROLLED for (int i = 0; i < VEC_LANES; i++) rows[i] = mixed[i];
    }
#endif
}

/* Both halves of each lane's 64-bit product with `factor`. */
ALWAYS_INLINE void vec_multiply_wide(vec_bits value, uint32_t factor, vec_bits *high,
                                     vec_bits *low) {
#if defined(CAIRN_FOR_AVX512)
    __m512i by = _mm512_set1_epi64(factor);
    __m512i even = _mm512_mul_epu32((__m512i)value, by);
    __m512i odd = _mm512_mul_epu32(_mm512_shuffle_epi32((__m512i)value, _MM_PERM_DDBB), by);
    *high = (vec_bits)_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB);
    *low = (vec_bits)_mm512_mask_shuffle_epi32(even, 0xAAAA, odd, _MM_PERM_CCAA);
#elif defined(CAIRN_FOR_AVX2)
    __m256i by = _mm256_set1_epi64x(factor);
    __m256i even = _mm256_mul_epu32((__m256i)value, by);
    __m256i odd = _mm256_mul_epu32(_mm256_shuffle_epi32((__m256i)value, 0xF5), by);
    *high = (vec_bits)_mm256_blend_epi32(_mm256_shuffle_epi32(even, 0xF5), odd, 0xAA);
    *low = (vec_bits)_mm256_blend_epi32(even, _mm256_shuffle_epi32(odd, 0xA0), 0xAA);
#else
    typedef uint64_t wide __attribute__((vector_size(VEC_LANES * 8)));
    *high = __builtin_convertvector(__builtin_convertvector(value, wide) * factor >> 32, vec_bits);
    *low = value * factor;
#endif
}

/* The functions below take float32, bfloat16 or float16, which should be a constant. */

ALWAYS_INLINE int64_t float_bytes(cairn_dtype dtype) {
    return dtype == CAIRN_FLOAT32 ? 4 : 2;
}

ALWAYS_INLINE float scalar_load_as(const void *from, cairn_dtype dtype) {
    if (dtype == CAIRN_FLOAT32)
        return *(const float *)from;
    uint16_t bits = *(const uint16_t *)from;
    return dtype == CAIRN_BFLOAT16 ? maths_from_bf16(bits) : maths_from_f16(bits);
}

ALWAYS_INLINE void scalar_store_as(void *to, float value, cairn_dtype dtype) {
    if (dtype == CAIRN_FLOAT32)
        *(float *)to = value;
    else
        *(uint16_t *)to = dtype == CAIRN_BFLOAT16 ? maths_to_bf16(value) : maths_to_f16(value);
}

#if VEC_LANES == 4 && !defined(__aarch64__)
/* Not inlined: copies of it in every unrolled tile are slow to compile. */
static __attribute__((noinline, unused, const)) vec vec_widen_float16(vec_halves halves) {
    return (vec){maths_from_f16(halves[0]), maths_from_f16(halves[1]), maths_from_f16(halves[2]),
                 maths_from_f16(halves[3])};
}
#endif

ALWAYS_INLINE vec vec_widen(vec_halves halves, cairn_dtype dtype) {
#if defined(CAIRN_FOR_AVX512)
    if (dtype == CAIRN_FLOAT16)
        return _mm512_cvtph_ps((__m256i)halves);
    return (vec)((vec_bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#elif defined(CAIRN_FOR_AVX2)
    if (dtype == CAIRN_FLOAT16)
        return _mm256_cvtph_ps((__m128i)halves);
    return (vec)((vec_bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
    if (dtype == CAIRN_BFLOAT16)
        return (vec)(__builtin_convertvector(halves, vec_bits) << 16);
#ifdef __aarch64__
    return vcvt_f32_f16((float16x4_t)halves);
#else
    return vec_widen_float16(halves);
#endif
#endif
}

ALWAYS_INLINE vec_halves vec_narrow(vec value, cairn_dtype dtype) {
    if (dtype == CAIRN_BFLOAT16) {
        vec_bits bits = (vec_bits)value;
        vec_bits is_nan = (vec_bits)((bits & 0x7FFFFFFF) > 0x7F800000);
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        return __builtin_convertvector((bits & ~is_nan) | (0x7FC0 & is_nan), vec_halves);
    }
#if defined(CAIRN_FOR_AVX512)
    return (vec_halves)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(CAIRN_FOR_AVX2)
    return (vec_halves)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return (vec_halves)vcvt_f16_f32(value);
#else
    return (vec_halves){maths_to_f16(value[0]), maths_to_f16(value[1]), maths_to_f16(value[2]),
                        maths_to_f16(value[3])};
#endif
}

ALWAYS_INLINE vec vec_load_as(const void *from, cairn_dtype dtype) {
    if (dtype == CAIRN_FLOAT32)
        return vec_load(from);
    vec_halves halves;
    memcpy(&halves, from, sizeof halves);
    return vec_widen(halves, dtype);
}

ALWAYS_INLINE void vec_store_as(void *to, vec value, cairn_dtype dtype) {
    if (dtype == CAIRN_FLOAT32) {
        vec_store(to, value);
    } else {
        vec_halves halves = vec_narrow(value, dtype);
        memcpy(to, &halves, sizeof halves);
    }
}

/* Not inlined: copies of this loop in every unrolled tile take minutes to compile. */
static __attribute__((noinline, unused, pure)) vec vec_load_few(const void *from, int64_t count,
                                                                cairn_dtype dtype) {
    float values[VEC_LANES] = {0};
    for (int64_t i = 0; i < count; i++)
        values[i] = scalar_load_as((const char *)from + i * float_bytes(dtype), dtype);
    return vec_load(values);
}

/* Touches only the first `count` elements, if that is fewer than all. The other lanes are 0. */
ALWAYS_INLINE vec vec_load_some(const void *from, int64_t count, cairn_dtype dtype) {
    if (count >= VEC_LANES)
        return vec_load_as(from, dtype);
#ifdef CAIRN_FOR_AVX512
    __mmask16 mask = (__mmask16)(count > 0 ? (1U << count) - 1 : 0);
    return dtype == CAIRN_FLOAT32
               ? (vec)_mm512_maskz_loadu_ps(mask, from)
               : vec_widen((vec_halves)_mm256_maskz_loadu_epi16(mask, from), dtype);
#else
#ifdef CAIRN_FOR_AVX2
    if (dtype == CAIRN_FLOAT32)
        return _mm256_maskload_ps(from,
                                  _mm256_cmpgt_epi32(_mm256_set1_epi32((int)count),
                                                     _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
#endif
    return vec_load_few(from, count, dtype);
#endif
}

ALWAYS_INLINE void vec_store_some(void *to, vec value, int64_t count, cairn_dtype dtype) {
    if (count >= VEC_LANES) {
        vec_store_as(to, value, dtype);
        return;
    }
#ifdef CAIRN_FOR_AVX512
    __mmask16 mask = (__mmask16)((1U << count) - 1);
    if (dtype == CAIRN_FLOAT32)
        _mm512_mask_storeu_ps(to, mask, value);
    else
        _mm256_mask_storeu_epi16(to, mask, (__m256i)vec_narrow(value, dtype));
#else
    for (int64_t i = 0; i < count; i++)
        scalar_store_as((char *)to + i * float_bytes(dtype), value[i], dtype);
#endif
}

static __attribute__((noinline, unused, pure)) vec_bits vec_load_few_bytes(const void *from,
                                                                           int64_t count) {
    vec_bits bytes = {0};
    memcpy(&bytes, from, (size_t)count);
    return bytes;
}

/* These three touch only the first `count` elements, at least one, and take the others for 0. */

ALWAYS_INLINE vec_bits vec_load_bytes(const void *from, int64_t count) {
    vec_bits bytes;
    if (count >= (int64_t)sizeof bytes) {
        memcpy(&bytes, from, sizeof bytes);
        return bytes;
    }
#ifdef CAIRN_FOR_AVX512
    return (vec_bits)_mm512_maskz_loadu_epi8((UINT64_C(1) << count) - 1, from);
#else
    return vec_load_few_bytes(from, count);
#endif
}

/* Widens int8 to int16. */
ALWAYS_INLINE vec_bits vec_load_to_shorts(const void *from, int64_t count) {
    vec_bits few;
    if (count < 2 * (int64_t)VEC_LANES) {
        few = vec_load_bytes(from, count);
        from = &few;
    }
#if defined(CAIRN_FOR_AVX512)
    return (vec_bits)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
#elif defined(CAIRN_FOR_AVX2)
    return (vec_bits)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#else
    int8_t __attribute__((vector_size(8))) bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (vec_bits) __builtin_convertvector(bytes, int16_t __attribute__((vector_size(16))));
#endif
}

/* Gives a lane to each unsigned element of 1 or 2 bytes. */
ALWAYS_INLINE vec_bits vec_load_to_lanes(const void *from, int64_t count, int64_t bytes) {
    vec_bits few;
    if (count < VEC_LANES) {
        few = vec_load_bytes(from, count * bytes);
        from = &few;
    }
#if defined(CAIRN_FOR_AVX512)
    return (vec_bits)(bytes == 1 ? _mm512_cvtepu8_epi32(_mm_loadu_si128(from))
                                 : _mm512_cvtepu16_epi32(_mm256_loadu_si256(from)));
#elif defined(CAIRN_FOR_AVX2)
    return (vec_bits)(bytes == 1 ? _mm256_cvtepu8_epi32(_mm_loadl_epi64(from))
                                 : _mm256_cvtepu16_epi32(_mm_loadu_si128(from)));
#else
    const uint8_t *ones = from;
    const uint16_t *twos = from;
    return bytes == 1 ? (vec_bits){ones[0], ones[1], ones[2], ones[3]}
                      : (vec_bits){twos[0], twos[1], twos[2], twos[3]};
#endif
}

/* Calls function(arguments..., dtype) with the dtype as a constant, so that it is specialised. */
#define WITH_FLOAT_DTYPE(dtype, function, ...)                                                     \
    ((dtype) == CAIRN_FLOAT32    ? function(__VA_ARGS__, CAIRN_FLOAT32)                            \
     : (dtype) == CAIRN_BFLOAT16 ? function(__VA_ARGS__, CAIRN_BFLOAT16)                           \
                                 : function(__VA_ARGS__, CAIRN_FLOAT16))

#endif
