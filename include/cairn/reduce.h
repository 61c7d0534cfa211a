/* Ops along axes: reductions, scans and sorts. */
#ifndef CAIRN_REDUCE_H
#define CAIRN_REDUCE_H

#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* Maxima and minima pass NaN on. Their indices are int64, count through the reduced axes in
 * row-major order, and name the first of equals. */
typedef enum cairn_reduction {
    CAIRN_SUM,
    CAIRN_PRODUCT,
    CAIRN_MEAN,
    CAIRN_MAX,
    CAIRN_MIN,
    CAIRN_ARGMAX,
    CAIRN_ARGMIN,
    CAIRN_ANY,
    CAIRN_ALL,
    CAIRN_NORM_1,
    CAIRN_NORM_2,
    CAIRN_NORM_INF
} cairn_reduction;

/* `out` has the input's rank, with size 1 on the axes to reduce and the input's size on the rest.
 * Sums, products, means and norms first convert the input to `out`'s dtype. */
CAIRN_API cairn_status cairn_reduce(cairn_stream *stream, cairn_reduction reduction,
                                    const cairn_tensor *out, const cairn_tensor *input);

/* The squared deviations' sum over (count - correction), or its root. Shapes as in cairn_reduce. */
CAIRN_API cairn_status cairn_variance(cairn_stream *stream, const cairn_tensor *out,
                                      const cairn_tensor *input, double correction, bool root);

/* A running CAIRN_SUM or CAIRN_PRODUCT. `out` has the input's shape. */
CAIRN_API cairn_status cairn_scan(cairn_stream *stream, cairn_reduction reduction,
                                  const cairn_tensor *out, const cairn_tensor *input, int axis);

/* A stable sort in which NaN is largest. Outputs shorter than the input along `axis` get the first
 * k results, which is top-k. `indices` is int64. Either output may be NULL. */
CAIRN_API cairn_status cairn_sort(cairn_stream *stream, const cairn_tensor *values,
                                  const cairn_tensor *indices, const cairn_tensor *input, int axis,
                                  bool descending);

CAIRN_END_DECLS
#endif
