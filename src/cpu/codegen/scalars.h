/* The types and the maths that all generated source has, though it includes nothing. */
typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
#define INT32_MAX __INT32_MAX__
#define INT64_MAX __INT64_MAX__
#define UINT64_C(digits) digits##ULL

#include "cpu/simd/maths.h"

typedef int32_t I32;
typedef int64_t I64;
typedef float F32;
typedef double F64;

#define SIMD _Pragma("omp simd")
