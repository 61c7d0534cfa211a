/* The types of a kernel's values. A pointer is an I64 that holds the address. */
#ifndef CAIRN_TRITON_TYPES_H
#define CAIRN_TRITON_TYPES_H

#include <stdbool.h>
#include <stdint.h>

/* Floats below F32 are only stored and converted. C holds their bits. */
typedef enum tt_element {
    TT_I1,
    TT_I8,
    TT_I16,
    TT_I32,
    TT_I64,
    TT_E4M3FN,
    TT_E5M2,
    TT_E4M3FNUZ,
    TT_E5M2FNUZ,
    TT_F16,
    TT_BF16,
    TT_F32,
    TT_F64,
    TT_ELEMENT_COUNT
} tt_element;

typedef struct tt_element_info {
    const char *name; /* in Triton's IR */
    const char *c_type;
    int size; /* of the C type */
} tt_element_info;

/* sort() reshapes a block so that each axis has two elements. */
enum { TT_MAX_RANK = 24, TT_MAX_BLOCK = 1 << 24 };

/* A block's sizes are powers of two. A scalar has rank 0. */
typedef struct tt_type {
    tt_element element;
    int rank;
    int32_t shape[TT_MAX_RANK];
} tt_type;

static inline tt_element_info tt_info(tt_element element) {
    static const tt_element_info elements[TT_ELEMENT_COUNT] = {
        {"i1", "I32", 4},    {"i8", "I8", 1},         {"i16", "I16", 2},
        {"i32", "I32", 4},   {"i64", "I64", 8},       {"f8E4M3FN", "U8", 1},
        {"f8E5M2", "U8", 1}, {"f8E4M3FNUZ", "U8", 1}, {"f8E5M2FNUZ", "U8", 1},
        {"f16", "U16", 2},   {"bf16", "U16", 2},      {"f32", "F32", 4},
        {"f64", "F64", 8}};
    return elements[element];
}

static inline bool tt_is_float(tt_element element) {
    return element > TT_I64;
}

static inline bool tt_is_narrow_float(tt_element element) {
    return element > TT_I64 && element < TT_F32;
}

static inline tt_element tt_integer_like(tt_element element) {
    int size = tt_info(element).size;
    return size == 1 ? TT_I8 : size == 2 ? TT_I16 : size == 4 ? TT_I32 : TT_I64;
}

/* The elements along the axes from `first` on, which is also the stride of the axis before. */
static inline int64_t tt_count_from(const tt_type *type, int first) {
    int64_t count = 1;
    for (int axis = first; axis < type->rank; axis++)
        count *= type->shape[axis];
    return count;
}

static inline int64_t tt_count(const tt_type *type) {
    return tt_count_from(type, 0);
}

static inline int64_t tt_bytes(const tt_type *type) {
    return tt_count(type) * tt_info(type->element).size;
}

static inline bool tt_same_shape(const tt_type *a, const tt_type *b) {
    bool same = a->rank == b->rank;
    for (int axis = 0; same && axis < a->rank; axis++)
        same = a->shape[axis] == b->shape[axis];
    return same;
}

static inline bool tt_same_type(const tt_type *a, const tt_type *b) {
    return a->element == b->element && tt_same_shape(a, b);
}

#endif
