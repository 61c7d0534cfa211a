/* Matrix products. */
#ifndef CAIRN_MATMUL_H
#define CAIRN_MATMUL_H

#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* out[..., M, N] = alpha * a[..., M, K] b[..., K, N] + beta * bias.
 *
 * All have one dtype: float32, bfloat16 or float16. Sums are kept in float32. Leading axes and
 * `bias` broadcast to `out`. `bias` may be NULL, and is not read when beta is 0. */
CAIRN_API cairn_status cairn_matmul(cairn_stream *stream, const cairn_tensor *out,
                                    const cairn_tensor *a, const cairn_tensor *b,
                                    const cairn_tensor *bias, double alpha, double beta);

CAIRN_END_DECLS
#endif
