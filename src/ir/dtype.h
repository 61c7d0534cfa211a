/* Facts about dtypes. Only cairn_dtype_is_known and cairn_dtype_name take unchecked values. */
#ifndef CAIRN_IR_DTYPE_H
#define CAIRN_IR_DTYPE_H

#include "cairn/tensor.h"

enum { CAIRN_DTYPE_COUNT = CAIRN_FLOAT64 + 1 };

/* In the order in which they promote. */
typedef enum cairn_kind { CAIRN_KIND_BOOL, CAIRN_KIND_INTEGER, CAIRN_KIND_FLOAT } cairn_kind;

/* What a value is held as inside a kernel. Small integers and bools are I32, 16-bit floats F32. */
typedef enum cairn_type { CAIRN_I32, CAIRN_I64, CAIRN_F32, CAIRN_F64, CAIRN_TYPE_COUNT } cairn_type;

/* A scalar of a 64-bit type. */
typedef union cairn_word {
    int64_t integer;
    double real;
} cairn_word;

static inline bool cairn_dtype_is_known(cairn_dtype dtype) {
    return (unsigned)dtype < CAIRN_DTYPE_COUNT;
}

static inline int64_t cairn_dtype_bytes(cairn_dtype dtype) {
    static const int8_t sizes[CAIRN_DTYPE_COUNT] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
    return (int64_t)sizes[dtype];
}

static inline bool cairn_dtype_is_float(cairn_dtype dtype) {
    return dtype >= CAIRN_FLOAT16;
}

static inline bool cairn_dtype_is_16_bit_float(cairn_dtype dtype) {
    return dtype == CAIRN_FLOAT16 || dtype == CAIRN_BFLOAT16;
}

static inline cairn_kind cairn_dtype_kind(cairn_dtype dtype) {
    if (dtype == CAIRN_BOOL)
        return CAIRN_KIND_BOOL;
    return cairn_dtype_is_float(dtype) ? CAIRN_KIND_FLOAT : CAIRN_KIND_INTEGER;
}

static inline cairn_type cairn_dtype_type(cairn_dtype dtype) {
    if (cairn_dtype_is_float(dtype))
        return dtype == CAIRN_FLOAT64 ? CAIRN_F64 : CAIRN_F32;
    return dtype == CAIRN_INT64 ? CAIRN_I64 : CAIRN_I32;
}

static inline cairn_dtype cairn_type_dtype(cairn_type type) {
    static const cairn_dtype dtypes[] = {CAIRN_INT32, CAIRN_INT64, CAIRN_FLOAT32, CAIRN_FLOAT64};
    return dtypes[type];
}

static inline bool cairn_type_is_float(cairn_type type) {
    return type >= CAIRN_F32;
}

static inline int64_t cairn_type_bytes(cairn_type type) {
    return type == CAIRN_I64 || type == CAIRN_F64 ? 8 : 4;
}

/* The 64-bit type of the same kind, in which reductions accumulate. */
static inline cairn_type cairn_type_widened(cairn_type type) {
    return cairn_type_is_float(type) ? CAIRN_F64 : CAIRN_I64;
}

const char *cairn_dtype_name(cairn_dtype dtype);

/* The smallest dtype that holds both, by PyTorch's table. */
cairn_dtype cairn_dtype_promote(cairn_dtype a, cairn_dtype b);

/* Significant bits of a floating dtype, with the hidden one. */
int cairn_dtype_precision(cairn_dtype dtype);

/* Whether the dtype holds every whole number from low to high exactly. */
bool cairn_dtype_holds_range(cairn_dtype dtype, int64_t low, int64_t high);

#endif
