/* Weights of 4 to 8 bits, and products with them. */
#ifndef CAIRN_QUANTIZED_H
#define CAIRN_QUANTIZED_H

#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* Each weight is an unsigned code. With s = scale * subscale and o = offset * suboffset in float32,
 * it stands for s * (code - 2^(bits - 1)), or for s * code + o if the format has offsets. */
typedef struct cairn_weight_format {
    int bits;  /* 4, 5, 6 or 8 */
    int group; /* the columns that share a scale and an offset: a multiple of 32 */
    /* 0, or the columns that share an int8 subscale and suboffset: 32, or 16 with 6 bits and no
     * offsets. */
    int subgroup;
    cairn_dtype scale_dtype; /* float32, float16 or bfloat16 */
    bool has_offsets;
    /* The codes stand for each 32 columns after a fixed Hadamard transform, which a product also
     * applies to its input. That spreads outliers, so both lose less when they are rounded. */
    bool is_rotated;
} cairn_weight_format;

/* A matrix W[rows, columns], with a row for each output of a linear layer. `packed` is uint8
 * [panels, panel bytes], and each panel of 16 rows is contiguous. Its bytes are the same on every
 * CPU, and may be stored; docs/quantization.md has the layout. */
typedef struct cairn_quantized {
    cairn_tensor packed;
    cairn_weight_format format;
    int64_t rows, columns;
} cairn_quantized;

/* Checks the format, and gives the shape that `packed` must have. */
CAIRN_API cairn_status cairn_packed_shape(const cairn_weight_format *format, int64_t rows,
                                          int64_t columns, int64_t out_shape[2]);

/* Fills `out` from float32, bfloat16 or float16 values[rows, columns], and searches for each
 * group's scale with the least squared error. The format may not have subgroups of 16. It fails
 * with CAIRN_BAD_VALUE when it runs if a value is not finite, or is too large for the scales'
 * dtype. */
CAIRN_API cairn_status cairn_quantize(cairn_stream *stream, const cairn_quantized *out,
                                      const cairn_tensor *values);

/* A matrix that something else has quantised. What the format lacks is NULL. */
typedef struct cairn_weight_codes {
    const cairn_tensor *codes;                  /* uint8 [rows, columns] */
    const cairn_tensor *scales, *offsets;       /* the scales' dtype, [rows, groups] */
    const cairn_tensor *subscales, *suboffsets; /* int8 [rows, subgroups] */
} cairn_weight_codes;

/* Fills `out` with exactly these values. The format may not be rotated. It fails with
 * CAIRN_BAD_VALUE when it runs if a code has too many bits, or a scale or offset is not finite. */
CAIRN_API cairn_status cairn_pack_codes(cairn_stream *stream, const cairn_quantized *out,
                                        const cairn_weight_codes *codes);

/* out[i] = W[indices[i]], as in an embedding. `indices` is one row of int64 or int32, or NULL for
 * all of W. A bad index fails with CAIRN_OUT_OF_RANGE when the op runs. */
CAIRN_API cairn_status cairn_dequantize(cairn_stream *stream, const cairn_tensor *out,
                                        const cairn_quantized *weight, const cairn_tensor *indices);

/* out[M, rows] = x[M, columns] W^T + bias[rows]. `x` and `out` are float32, bfloat16 or float16.
 * `bias` has out's dtype, and may be NULL.
 *
 * Each 32 values of a row of x are first rounded to int8 with a scale of their own, and are then
 * summed exactly. So a row's bits depend on neither the other rows nor the threads.
 *
 * With `ends`, this is a grouped product as in cairn_grouped_matmul: `packed` has a leading axis
 * with a matrix for each group, and there is no bias. Otherwise `ends` is NULL. */
CAIRN_API cairn_status cairn_quantized_matmul(cairn_stream *stream, const cairn_tensor *out,
                                              const cairn_tensor *x, const cairn_quantized *weight,
                                              const cairn_tensor *bias, const cairn_tensor *ends);

/* grad_x[M, columns] = grad[M, rows] W, with W rounded to their dtype. */
CAIRN_API cairn_status cairn_quantized_matmul_backward(cairn_stream *stream,
                                                       const cairn_tensor *grad_x,
                                                       const cairn_tensor *grad,
                                                       const cairn_quantized *weight,
                                                       const cairn_tensor *ends);

CAIRN_END_DECLS
#endif
