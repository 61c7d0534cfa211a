/* A tensor is a strided view of a buffer. It is plain data: it owns nothing, and may be copied or
 * filled in by hand. Every op checks its tensors against their buffers.
 *
 * An output may overlap an input, unless a function says otherwise: the op behaves as if it read
 * all inputs first. */
#ifndef CAIRN_TENSOR_H
#define CAIRN_TENSOR_H

#include "cairn/memory.h"

CAIRN_BEGIN_DECLS

#define CAIRN_MAX_RANK 12

typedef enum cairn_dtype {
    CAIRN_BOOL = 0,
    CAIRN_UINT8 = 1,
    CAIRN_INT8 = 2,
    CAIRN_INT16 = 3,
    CAIRN_INT32 = 4,
    CAIRN_INT64 = 5,
    CAIRN_FLOAT16 = 6,
    CAIRN_BFLOAT16 = 7,
    CAIRN_FLOAT32 = 8,
    CAIRN_FLOAT64 = 9
} cairn_dtype;

/* The offset and strides count elements. Strides may be zero or negative. A tensor with no
 * elements needs no buffer. */
typedef struct cairn_tensor {
    cairn_buffer *buffer;
    int64_t offset;
    cairn_dtype dtype;
    int rank;
    int64_t shape[CAIRN_MAX_RANK];
    int64_t strides[CAIRN_MAX_RANK];
} cairn_tensor;

/* Bytes an element; 0 for an unknown dtype. */
CAIRN_API size_t cairn_dtype_size(cairn_dtype dtype);

/* A row-major tensor in a new buffer, which the caller ends with cairn_buffer_free. */
CAIRN_API cairn_status cairn_tensor_allocate(cairn_stream *stream, cairn_dtype dtype, int rank,
                                             const int64_t *shape, cairn_tensor *out);

/* Views of the same buffer. `out` may be `tensor`. */
CAIRN_API cairn_status cairn_tensor_transpose(const cairn_tensor *tensor, int axis, int other_axis,
                                              cairn_tensor *out);
CAIRN_API cairn_status cairn_tensor_slice(const cairn_tensor *tensor, int axis, int64_t start,
                                          int64_t length, cairn_tensor *out);

/* Copy to and from `size` bytes of row-major host memory, which must be the tensor's own size. The
 * memory is the caller's again on return. Reading invalid data gives CAIRN_INVALID_DATA. */
CAIRN_API cairn_status cairn_tensor_write(cairn_stream *stream, const cairn_tensor *tensor,
                                          const void *data, size_t size);
CAIRN_API cairn_status cairn_tensor_read(cairn_stream *stream, const cairn_tensor *tensor,
                                         void *data, size_t size);

CAIRN_END_DECLS
#endif
