/* Reading and writing through tensors of int64 or int32 indices. An index outside its axis fails
 * the op, with CAIRN_OUT_OF_RANGE, when it runs. */
#ifndef CAIRN_INDEX_H
#define CAIRN_INDEX_H

#include "cairn/tensor.h"

CAIRN_BEGIN_DECLS

/* Sums of 16-bit floats are kept in float32, and each element is rounded once. That takes temporary
 * memory in proportion to the values, however large the target is. */
enum {
    CAIRN_INDEX_WRAP = 1,      /* a negative index counts from the end */
    CAIRN_INDEX_ACCUMULATE = 2 /* writes add, in row-major order; without it the last one wins */
};

/* out = input[:, ..., indices[0], indices[1], ...], where the first index applies to `axis`. The
 * indices broadcast together, and their shape takes the place of the axes that they index. */
CAIRN_API cairn_status cairn_take(cairn_stream *stream, const cairn_tensor *out,
                                  const cairn_tensor *input, int axis, const cairn_tensor *indices,
                                  int count, unsigned flags);

/* The reverse of cairn_take. `values` broadcasts to the shape that it would give. */
CAIRN_API cairn_status cairn_put(cairn_stream *stream, const cairn_tensor *target,
                                 const cairn_tensor *values, int axis, const cairn_tensor *indices,
                                 int count, unsigned flags);

/* out[i][j] = input[i][index[i][j]] for axis 1, and so on. `out` has the index's shape. */
CAIRN_API cairn_status cairn_gather(cairn_stream *stream, const cairn_tensor *out,
                                    const cairn_tensor *input, int axis, const cairn_tensor *index,
                                    unsigned flags);

/* The reverse of cairn_gather. `values` broadcasts to the index's shape. */
CAIRN_API cairn_status cairn_scatter(cairn_stream *stream, const cairn_tensor *target,
                                     const cairn_tensor *values, int axis,
                                     const cairn_tensor *index, unsigned flags);

/* Sets `*out` to a tensor with so many rows, which stays the caller's. It may call Cairn. */
typedef cairn_status (*cairn_provide_output)(void *context, int64_t rows, cairn_tensor *out);

/* The coordinates of the elements that are not 0, in row-major order. It waits for the stream to
 * count them, so it cannot be captured. Before it returns it calls `provide` once, for an int64
 * [count, the input's rank] that does not overlap the input, and passes on any failure of that. */
CAIRN_API cairn_status cairn_nonzero(cairn_stream *stream, cairn_provide_output provide,
                                     void *context, const cairn_tensor *input);

CAIRN_END_DECLS
#endif
