/* Dot products within each lane of a vector.
 *
 * VNNI and bf16 instructions are written as assembly, so that one file can hold a kernel both with
 * and without them. With CAIRN_EMULATED_DOTS they are plain C, which lets a test run those kernels
 * on a CPU that lacks the instructions. */
#ifndef CAIRN_CPU_SIMD_DOTS_H
#define CAIRN_CPU_SIMD_DOTS_H

#include "cpu/simd/microkernels.h"
#include "cpu/simd/vec.h"

typedef int32_t vec_ints __attribute__((vector_size(VEC_LANES * 4)));
typedef int16_t vec_shorts __attribute__((vector_size(VEC_LANES * 4)));
typedef int8_t vec_bytes __attribute__((vector_size(VEC_LANES * 4)));

/* The feature that vec_dot_bytes needs, where an instruction set has it at all. */
#if defined(CAIRN_FOR_AVX512)
#define VEC_VNNI CAIRN_AVX512_VNNI
#elif defined(CAIRN_FOR_AVX2)
#define VEC_VNNI CAIRN_AVX_VNNI
#endif

#if defined(CAIRN_EMULATED_DOTS) || !defined(VEC_VNNI)
static __attribute__((noinline, unused)) vec_ints vec_dot_bytes(vec_ints sum, vec_bits unsigneds,
                                                                vec_bits signeds) {
    for (int shift = 0; shift < 32; shift += 8)
        sum = (vec_ints)((vec_bits)sum + (unsigneds >> shift & 0xFF) *
                                             (vec_bits)((vec_ints)(signeds << (24 - shift)) >> 24));
    return sum;
}
#else
/* Adds the four products of each lane's unsigned and signed bytes, exactly. */
ALWAYS_INLINE vec_ints vec_dot_bytes(vec_ints sum, vec_bits unsigneds, vec_bits signeds) {
#ifdef CAIRN_FOR_AVX512
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigneds), "v"(signeds));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigneds), "x"(signeds));
#endif
    return sum;
}
#endif

/* The sum of each two neighbouring products of unsigned and signed bytes, which must fit int16. */
ALWAYS_INLINE vec_shorts vec_dot_byte_pairs(vec_bits unsigneds, vec_bits signeds) {
#if defined(CAIRN_FOR_AVX512)
    return (vec_shorts)_mm512_maddubs_epi16((__m512i)unsigneds, (__m512i)signeds);
#elif defined(CAIRN_FOR_AVX2)
    return (vec_shorts)_mm256_maddubs_epi16((__m256i)unsigneds, (__m256i)signeds);
#else
    return (vec_shorts)(unsigneds & 0x00FF00FF) * ((vec_shorts)(signeds << 8) >> 8) +
           (vec_shorts)(unsigneds >> 8 & 0x00FF00FF) * ((vec_shorts)signeds >> 8);
#endif
}

/* The sum of each lane's two products. */
ALWAYS_INLINE vec_ints vec_dot_shorts(vec_shorts a, vec_shorts b) {
#if defined(CAIRN_FOR_AVX512)
    return (vec_ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(CAIRN_FOR_AVX2)
    return (vec_ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
    return __builtin_ia32_pmaddwd128(a, b);
#else
    return ((vec_ints)((vec_bits)a << 16) >> 16) * ((vec_ints)((vec_bits)b << 16) >> 16) +
           ((vec_ints)a >> 16) * ((vec_ints)b >> 16);
#endif
}

/* Makes the compiler finish a sum here. It would otherwise reorder integer additions, keep every
 * product until the end, and spill them. */
#ifdef VEC_VNNI
#define VEC_KEEP(value) __asm__ volatile("" : "+v"(value))
#else
#define VEC_KEEP(value) (void)0
#endif

/* A byte in memory for each lane. */
ALWAYS_INLINE vec_ints vec_load_signed_bytes(const void *from) {
#if defined(CAIRN_FOR_AVX512)
    return (vec_ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
#elif defined(CAIRN_FOR_AVX2)
    return (vec_ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
#else
    const int8_t *bytes = from;
    return (vec_ints){bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

ALWAYS_INLINE vec_ints vec_load_unsigned_bytes(const void *from) {
    return vec_load_signed_bytes(from) & 0xFF;
}

/* Stores each lane's low byte. */
ALWAYS_INLINE void vec_store_bytes(int8_t *to, vec_ints values) {
#if defined(CAIRN_FOR_AVX512)
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)values));
#elif defined(CAIRN_FOR_AVX2)
    values &= 0xFF;
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                     _mm256_extracti128_si256((__m256i)values, 1));
    _mm_storel_epi64((__m128i *)to, _mm_packus_epi16(shorts, shorts));
#else
    for (int i = 0; i < VEC_LANES; i++)
        to[i] = (int8_t)values[i];
#endif
}

/* The same, added to a sum in its own register; see vec_accumulate. */
ALWAYS_INLINE vec_bits vec_add_dot_shorts(vec_bits sum, vec_shorts a, vec_shorts b) {
#if defined(CAIRN_FOR_AVX512) || defined(CAIRN_FOR_AVX2)
    vec_bits products;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(products)
                     : "v"(a), "v"(b));
    return sum;
#else
    return sum + (vec_bits)vec_dot_shorts(a, b);
#endif
}

#if defined(CAIRN_EMULATED_DOTS) || !defined(CAIRN_FOR_AVX512)
ALWAYS_INLINE vec vec_flush_denormals(vec_bits value) {
    return (vec)(value & ((vec_bits)((value & 0x7F800000) != 0) | 0x80000000));
}

static __attribute__((noinline, unused)) vec vec_dot_bfloat16(vec sum, vec_bits a, vec_bits b) {
    for (int shift = 0; shift <= 16; shift += 16)
        sum = vec_flush_denormals((vec_bits)vec_fma(vec_flush_denormals(a << shift & 0xFFFF0000),
                                                    vec_flush_denormals(b << shift & 0xFFFF0000),
                                                    vec_flush_denormals((vec_bits)sum)));
    return sum;
}
#else
/* Adds the products of each lane's upper and then its lower bfloat16, with denormals taken for 0.
 */
ALWAYS_INLINE vec vec_dot_bfloat16(vec sum, vec_bits a, vec_bits b) {
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#endif

/* Negates each byte whose place in `signs` is negative. Where that is 0, the result is open. */
ALWAYS_INLINE vec_bits vec_flip_bytes(vec_bits bytes, vec_bits signs) {
#if defined(CAIRN_FOR_AVX512)
    return (vec_bits)_mm512_mask_sub_epi8((__m512i)bytes, _mm512_movepi8_mask((__m512i)signs),
                                          _mm512_setzero_si512(), (__m512i)bytes);
#elif defined(CAIRN_FOR_AVX2)
    return (vec_bits)_mm256_sign_epi8((__m256i)bytes, (__m256i)signs);
#else
    typedef uint8_t wrapping __attribute__((vector_size(VEC_LANES * 4)));
    wrapping negative = (wrapping)((vec_bytes)signs < 0);
    return (vec_bits)(((wrapping)bytes ^ negative) - negative);
#endif
}

#endif
