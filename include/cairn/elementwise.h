/* Ops that work element by element. Inputs broadcast to the output's shape, as in NumPy. */
#ifndef CAIRN_ELEMENTWISE_H
#define CAIRN_ELEMENTWISE_H

#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* A tensor or, where `tensor` is NULL, a number. A number of a floating dtype is in `real`, and any
 * other is in `integer`. */
typedef struct cairn_value {
    const cairn_tensor *tensor;
    cairn_dtype dtype;
    double real;
    int64_t integer;
} cairn_value;

static inline cairn_value cairn_tensor_value(const cairn_tensor *tensor) {
    cairn_value value = {tensor, CAIRN_BOOL, 0, 0};
    return value;
}

static inline cairn_value cairn_real_value(double real) {
    cairn_value value = {NULL, CAIRN_FLOAT32, real, 0};
    return value;
}

static inline cairn_value cairn_integer_value(int64_t integer) {
    cairn_value value = {NULL, CAIRN_INT64, 0, integer};
    return value;
}

/* Each follows PyTorch's function of the same name. New ones go at the end. */
typedef enum cairn_function {
    /* (x) */
    CAIRN_ABS,
    CAIRN_NEG,
    CAIRN_SIGN,
    CAIRN_FLOOR,
    CAIRN_CEIL,
    CAIRN_ROUND,
    CAIRN_TRUNC,
    CAIRN_RECIPROCAL,
    CAIRN_SQRT,
    CAIRN_RSQRT,
    CAIRN_EXP,
    CAIRN_EXPM1,
    CAIRN_LOG,
    CAIRN_LOG1P,
    CAIRN_SIN,
    CAIRN_COS,
    CAIRN_TANH,
    CAIRN_ERF,
    CAIRN_SIGMOID,
    CAIRN_RELU,
    CAIRN_SILU,
    CAIRN_GELU,
    CAIRN_GELU_TANH,
    CAIRN_ISNAN,
    CAIRN_LOGICAL_NOT,
    CAIRN_BITWISE_NOT,
    /* (x, y) */
    CAIRN_ADD,
    CAIRN_SUB,
    CAIRN_MUL,
    CAIRN_DIV,
    CAIRN_DIV_TRUNC,
    CAIRN_DIV_FLOOR,
    CAIRN_REMAINDER,
    CAIRN_POW,
    CAIRN_MAXIMUM,
    CAIRN_MINIMUM,
    CAIRN_EQ,
    CAIRN_NE,
    CAIRN_LT,
    CAIRN_LE,
    CAIRN_GT,
    CAIRN_GE,
    CAIRN_LOGICAL_AND,
    CAIRN_LOGICAL_OR,
    CAIRN_LOGICAL_XOR,
    CAIRN_BITWISE_AND,
    CAIRN_BITWISE_OR,
    CAIRN_BITWISE_XOR,
    /* (x, y, factor): x + factor * y, and x - factor * y */
    CAIRN_ADD_SCALED,
    CAIRN_SUB_SCALED,
    CAIRN_WHERE,      /* (bool condition, x, y) */
    CAIRN_CLAMP,      /* (x, low, high) */
    CAIRN_LERP,       /* (start, end, weight) */
    CAIRN_ADDCMUL,    /* (x, y, z, factor) */
    CAIRN_ADDCDIV,    /* (x, y, z, factor) */
    CAIRN_LEAKY_RELU, /* (x, slope) */
    /* (gradient, the forward op's output) */
    CAIRN_TANH_BACKWARD,
    CAIRN_SIGMOID_BACKWARD,
    /* (gradient, the forward op's input) */
    CAIRN_SILU_BACKWARD,
    CAIRN_GELU_BACKWARD,
    CAIRN_GELU_TANH_BACKWARD,
    CAIRN_THRESHOLD_BACKWARD,  /* (gradient, x, threshold) */
    CAIRN_LEAKY_RELU_BACKWARD, /* (gradient, x, slope) */
    CAIRN_DROPOUT_BACKWARD     /* (gradient, mask, scale) */
} cairn_function;

/* out = function(inputs). The inputs are promoted to one dtype by PyTorch's rules, and the result
 * is converted to `out`'s, which may not be of a lower kind (floating, integer, bool). */
CAIRN_API cairn_status cairn_map(cairn_stream *stream, cairn_function function,
                                 const cairn_tensor *out, const cairn_value *inputs, int count);

/* The output that suits cairn_map, with no buffer yet: the promoted dtype, the broadcast shape, and
 * dense strides in the order that the inputs have. */
CAIRN_API cairn_status cairn_map_describe(cairn_function function, const cairn_value *inputs,
                                          int count, cairn_tensor *out);

/* Both convert to `out`'s dtype, whatever it is. */
CAIRN_API cairn_status cairn_copy(cairn_stream *stream, const cairn_tensor *out,
                                  const cairn_tensor *input);
CAIRN_API cairn_status cairn_fill(cairn_stream *stream, const cairn_tensor *out, cairn_value value);

/* Joins the inputs along `axis`. None may share a buffer with `out`. */
CAIRN_API cairn_status cairn_concat(cairn_stream *stream, const cairn_tensor *out,
                                    const cairn_tensor *inputs, int count, int axis);

/* Element i, in row-major order, becomes start + i * step. Both are numbers. */
CAIRN_API cairn_status cairn_arange(cairn_stream *stream, const cairn_tensor *out,
                                    cairn_value start, cairn_value step);

/* Keeps each matrix's upper or lower triangle from `diagonal` on, and zeroes the rest. */
CAIRN_API cairn_status cairn_triangle(cairn_stream *stream, const cairn_tensor *out,
                                      const cairn_tensor *input, bool upper, int64_t diagonal);

CAIRN_END_DECLS
#endif
