/* A line of a tensor, as scans and sorts read it. */
#ifndef CAIRN_CPU_OPS_LINE_H
#define CAIRN_CPU_OPS_LINE_H

#include "cpu/axes.h"
#include "cpu/simd/isa.h"

enum { STRIP = 256 };

typedef struct line {
    char *data; /* NULL if the operand is left out */
    cairn_dtype dtype;
    int64_t length, stride;
} line;

static inline line line_of(const cairn_op *op, int operand, int64_t number) {
    const cairn_tensor *view = cairn_op_tensor(op, operand);
    if (!cairn_op_has(op, operand) || cairn_view_count(view) == 0)
        return (line){0};
    int last = view->rank - 1;
    int64_t offset = cairn_batch_offset(view, view, last, number);
    return (line){cairn_view_data(view) + offset * cairn_dtype_bytes(view->dtype), view->dtype,
                  view->shape[last], view->strides[last]};
}

static inline char *element(const line *of, int64_t position) {
    return of->data + position * of->stride * cairn_dtype_bytes(of->dtype);
}

/* Reads up to a STRIP of elements, as int64 or as double. */
static inline void read_wide(const line *from, int64_t start, int64_t count, cairn_word *out) {
    cairn_type type = cairn_dtype_type(from->dtype);
    cairn_grid grid = cairn_run_of(count, from->stride);
    int32_t narrow[STRIP];
    bool wide = cairn_type_bytes(type) == 8;
    cairn_cpu_isa->transfers->load[from->dtype](wide ? (void *)out : narrow, element(from, start),
                                                &grid);
    if (!wide)
        cairn_cpu_isa->loops->of[type == CAIRN_F32 ? CAIRN_P_TO_F64 : CAIRN_P_TO_I64][type](
            out, narrow, NULL, NULL, count);
}

/* A number that orders as the value does, with both zeros equal and NaN above all. */
static inline uint64_t key_of(cairn_word word, bool is_float) {
    const uint64_t top = UINT64_C(1) << 63;
    if (!is_float)
        return (uint64_t)word.integer ^ top;
    uint64_t magnitude = (uint64_t)word.integer & ~top;
    if (word.real != word.real)
        return UINT64_C(0xFFF8) << 48;
    return word.integer < 0 ? top - magnitude : top + magnitude;
}

#endif
