/* One loop for each row of the table of primitives. */
#include <math.h>

#include "cpu/simd/parts.h"

typedef int32_t I32;
typedef int64_t I64;
typedef float F32;
typedef double F64;

enum {
#define PRIMITIVE(name, arity) ARITY_##name = (arity),
#include "ir/primitives.def"
};

#define FORM(name, type, result, expression)                                                       \
    static void name##_##type(void *out, const void *first, const void *second, const void *third, \
                              int64_t count) {                                                     \
        const bool selects = CAIRN_P_##name == CAIRN_P_SELECT;                                     \
        SIMD                                                                                       \
        for (int64_t i = 0; i < count; i++) {                                                      \
            const type a = ((const type *)first)[i];                                               \
            const type b = ARITY_##name > 1 ? ((const type *)second)[i] : 0;                       \
            const type c = selects            ? (type)(((const I32 *)third)[i] != 0)               \
                           : ARITY_##name > 2 ? ((const type *)third)[i]                           \
                                              : 0;                                                 \
            (void)b, (void)c;                                                                      \
            ((result *)out)[i] = (result)(expression);                                             \
        }                                                                                          \
    }

#define CALL_1(function, a, b) function(a)
#define CALL_2(function, a, b) function(a, b)

#ifdef USE_SLEEF
#include <sleef.h>

/* The "finz" variants give the same bits at every vector width. */
#ifdef CAIRN_FOR_AVX512
#define VECTOR_F32(function) Sleef_finz_##function##f16_u10avx512f
#define VECTOR_F64(function) Sleef_finz_##function##d8_u10avx512f
#else
#define VECTOR_F32(function) Sleef_finz_##function##f8_u10avx2
#define VECTOR_F64(function) Sleef_finz_##function##d4_u10avx2
#endif

/* SLEEF's names end in their error bound, which is 1.0 unit in the last place for all but these. */
#define Sleef_finz_erfcd8_u10avx512f Sleef_finz_erfcd8_u15avx512f
#define Sleef_finz_erfcd4_u10avx2 Sleef_finz_erfcd4_u15avx2
#define Sleef_finz_hypotd8_u10avx512f Sleef_finz_hypotd8_u05avx512f
#define Sleef_finz_hypotd4_u10avx2 Sleef_finz_hypotd4_u05avx2
#define Sleef_finz_fmodd8_u10avx512f Sleef_finz_fmodd8_avx512f
#define Sleef_finz_fmodd4_u10avx2 Sleef_finz_fmodd4_avx2
#define Sleef_finz_fmodf16_u10avx512f Sleef_finz_fmodf16_avx512f
#define Sleef_finz_fmodf8_u10avx2 Sleef_finz_fmodf8_avx2
#define Sleef_finz_nextafterd8_u10avx512f Sleef_finz_nextafterd8_avx512f
#define Sleef_finz_nextafterd4_u10avx2 Sleef_finz_nextafterd4_avx2
#define Sleef_finz_nextafterf16_u10avx512f Sleef_finz_nextafterf16_avx512f
#define Sleef_finz_nextafterf8_u10avx2 Sleef_finz_nextafterf8_avx2

typedef vec vector_F32;
typedef vec_doubles vector_F64;

ALWAYS_INLINE void copy_vector(void *to, const void *from, size_t bytes) {
    if (bytes >= sizeof(vec))
        memcpy(to, from, sizeof(vec));
    else
        memcpy(to, from, bytes);
}

#define LIBRARY(name, type, arity, function)                                                       \
    static void name##_##type(void *out, const void *first, const void *second, const void *third, \
                              int64_t count) {                                                     \
        (void)third;                                                                               \
        size_t bytes = (size_t)count * sizeof(type);                                               \
        for (size_t done = 0; done < bytes; done += sizeof(vec)) {                                 \
            vector_##type a = {0};                                                                 \
            vector_##type b = {0};                                                                 \
            copy_vector(&a, (const char *)first + done, bytes - done);                             \
            if ((arity) > 1)                                                                       \
                copy_vector(&b, (const char *)second + done, bytes - done);                        \
            a = CALL_##arity(VECTOR_##type(function), a, b);                                       \
            copy_vector((char *)out + done, &a, bytes - done);                                     \
        }                                                                                          \
    }
#else
#define SCALAR_F32(function) function##f
#define SCALAR_F64(function) function
#define LIBRARY(name, type, arity, function)                                                       \
    FORM(name, type, type, CALL_##arity(SCALAR_##type(function), a, b))
#endif

#include "ir/primitives.def"

const cairn_primitive_loops ISA(loops) = {{
#define FORM(name, type, result, expression) [CAIRN_P_##name][CAIRN_##type] = name##_##type,
#define LIBRARY(name, type, arity, function) [CAIRN_P_##name][CAIRN_##type] = name##_##type,
#include "ir/primitives.def"
}};
