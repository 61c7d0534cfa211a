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
    CAIRN_DROPOUT_BACKWARD,    /* (gradient, mask, scale) */
    /* (x) */
    CAIRN_HARDSIGMOID,
    CAIRN_HARDSWISH,
    CAIRN_LOG_SIGMOID,
    CAIRN_MISH,
    CAIRN_TAN,
    CAIRN_ASIN,
    CAIRN_ACOS,
    CAIRN_ATAN,
    CAIRN_SINH,
    CAIRN_COSH,
    CAIRN_ASINH,
    CAIRN_ACOSH,
    CAIRN_ATANH,
    CAIRN_SINC,
    CAIRN_EXP2,
    CAIRN_LOG2,
    CAIRN_LOG10,
    CAIRN_ERFC,
    CAIRN_ERFINV, /* not of float64 */
    CAIRN_LGAMMA,
    CAIRN_DIGAMMA,
    CAIRN_ENTR,
    CAIRN_FRAC,
    CAIRN_SIGNBIT,
    /* (x, y) */
    CAIRN_ATAN2,
    CAIRN_HYPOT,
    CAIRN_XLOGY,
    CAIRN_XLOG1PY,
    CAIRN_LOGADDEXP,
    CAIRN_LOGADDEXP2,
    CAIRN_COPYSIGN,
    CAIRN_NEXTAFTER, /* not of 16-bit floats */
    CAIRN_FMOD,
    CAIRN_FMAX,
    CAIRN_FMIN,
    CAIRN_HEAVISIDE,
    CAIRN_LEFT_SHIFT,
    CAIRN_RIGHT_SHIFT,
    CAIRN_GLU,        /* (x, gate): x * sigmoid(gate) */
    CAIRN_HARDSHRINK, /* (x, lambda) */
    CAIRN_SOFTSHRINK, /* (x, lambda) */
    CAIRN_LOGIT,      /* (x, epsilon), where a negative epsilon stands for none */
    CAIRN_THRESHOLD,  /* (x, threshold, value) */
    CAIRN_SOFTPLUS,   /* (x, beta, threshold) */
    CAIRN_ELU,        /* (x, alpha, scale, input scale), which also gives SELU and CELU */
    /* (gradient, the forward op's inputs) */
    CAIRN_HARDSIGMOID_BACKWARD,
    CAIRN_HARDSWISH_BACKWARD,
    CAIRN_LOG_SIGMOID_BACKWARD,
    CAIRN_MISH_BACKWARD,
    CAIRN_SHRINK_BACKWARD,
    CAIRN_LOGIT_BACKWARD,
    CAIRN_SOFTPLUS_BACKWARD,
    CAIRN_ELU_BACKWARD,
    CAIRN_GLU_GATE_BACKWARD,    /* x's gradient is CAIRN_GLU of (gradient, gate) */
    CAIRN_ELU_OUTPUT_BACKWARD,  /* as CAIRN_ELU_BACKWARD, with the output in the place of x */
    CAIRN_HARDTANH_BACKWARD,    /* (gradient, x, low, high), for CAIRN_CLAMP */
    CAIRN_PRELU_SLOPE_BACKWARD, /* (gradient, x), for the slope of CAIRN_LEAKY_RELU */
    CAIRN_NAN_TO_NUM,           /* (x, and what replaces NaN, infinity and -infinity) */
    CAIRN_ROUND_DECIMALS        /* (x, decimals) */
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

/* PyTorch's 8-bit floats. A tensor of them is a uint8 tensor of their codes. */
typedef enum cairn_float8_format {
    CAIRN_FLOAT8_E4M3FN,
    CAIRN_FLOAT8_E5M2,
    CAIRN_FLOAT8_E4M3FNUZ,
    CAIRN_FLOAT8_E5M2FNUZ,
    CAIRN_FLOAT8_E8M0FNU
} cairn_float8_format;

/* Both go through float32. Encoding rounds to the nearest code. Too large a value becomes the
 * largest in E4M3FN, infinity in E5M2 and NaN in the rest. E8M0FNU drops the sign. */
CAIRN_API cairn_status cairn_float8_encode(cairn_stream *stream, cairn_float8_format format,
                                           const cairn_tensor *codes, const cairn_tensor *input);
CAIRN_API cairn_status cairn_float8_decode(cairn_stream *stream, cairn_float8_format format,
                                           const cairn_tensor *out, const cairn_tensor *codes);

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
