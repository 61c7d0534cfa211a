/* How each dtype is loaded and stored, for both the interpreter and generated code. */
#ifndef CAIRN_CPU_SIMD_DTYPES_H
#define CAIRN_CPU_SIMD_DTYPES_H

/* ROW(dtype, C type in memory, C type in a register, how x is loaded, how x is stored) */
#define DTYPES(ROW)                                                                                \
    ROW(BOOL, uint8_t, int32_t, x != 0, x != 0)                                                    \
    ROW(UINT8, uint8_t, int32_t, x, x)                                                             \
    ROW(INT8, int8_t, int32_t, x, x)                                                               \
    ROW(INT16, int16_t, int32_t, x, x)                                                             \
    ROW(INT32, uint32_t, uint32_t, x, x)                                                           \
    ROW(INT64, uint64_t, uint64_t, x, x)                                                           \
    ROW(FLOAT16, uint16_t, float, maths_from_f16(x), maths_to_f16(x))                              \
    ROW(BFLOAT16, uint16_t, float, maths_from_bf16(x), maths_to_bf16(x))                           \
    ROW(FLOAT32, float, float, x, x)                                                               \
    ROW(FLOAT64, double, double, x, x)

#endif
