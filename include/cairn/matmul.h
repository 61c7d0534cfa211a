/* Matrix products. */
#ifndef CAIRN_MATMUL_H
#define CAIRN_MATMUL_H

#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* out[..., M, N] = alpha * a[..., M, K] b[..., K, N] + beta * bias.
 *
 * The factors have one dtype: float32, bfloat16 or float16. Sums are kept in float32. `out` has the
 * factors' dtype or is float32, and `bias` has that of `out`. Leading axes and `bias` broadcast to
 * `out`. `bias` may be NULL, and is not read when beta is 0.
 *
 * The factors may also be int8, with an int32 `out` and `bias`. Then alpha must be 1, and beta 0 or
 * 1. The result is exact; a sum that int32 cannot hold wraps round.
 *
 * On AMD CPUs with bfloat16 instructions, a product of bfloat16 factors may take values below
 * 2^-126 for 0.
 *
 * At deterministic level 3, the product is rounded before the bias is added, so that it does not
 * matter whether the caller adds that separately; and float64 works too, slowly. */
CAIRN_API cairn_status cairn_matmul(cairn_stream *stream, const cairn_tensor *out,
                                    const cairn_tensor *a, const cairn_tensor *b,
                                    const cairn_tensor *bias, double alpha, double beta);

/* Says that the buffer holds a weight, which Cairn may pack where it lies, to multiply faster and
 * with the same bits. It does so for a row-major [N, K] matrix that products with over 24 rows, or
 * convolutions, keep reading. Any other op and cairn_host_begin unpack it first, so it shows only
 * to code that touches device memory at other times. Unless the buffer is a weight already, this
 * waits for all queued work. */
CAIRN_API cairn_status cairn_buffer_allow_packing(cairn_buffer *buffer);

/* In these two, `ends` is int64 or int32 [groups]: group g runs from where g - 1 ended, or from 0,
 * to ends[g]. It is read when the op runs, which fails with CAIRN_OUT_OF_RANGE unless the ends are
 * in order and inside the axis. `out` may not overlap an input. Dtypes are the floating ones above.
 */

/* out[M, N] = a[M, K] weights[g][K, N] + biases[g][N], where g is the row's group. Rows after the
 * last group are 0. `biases` may be NULL. This one also takes int8 factors, as above. */
CAIRN_API cairn_status cairn_grouped_matmul(cairn_stream *stream, const cairn_tensor *out,
                                            const cairn_tensor *a, const cairn_tensor *weights,
                                            const cairn_tensor *biases, const cairn_tensor *ends);

/* out[g][M, N] = a[M, K] b[K, N], summed over group g of K. It gives the weights' gradients. */
CAIRN_API cairn_status cairn_grouped_matmul_by_depth(cairn_stream *stream, const cairn_tensor *out,
                                                     const cairn_tensor *a, const cairn_tensor *b,
                                                     const cairn_tensor *ends);

CAIRN_END_DECLS
#endif
