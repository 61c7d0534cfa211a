/* Temporary tensors that last for one call of an operator. */
#ifndef CAIRN_OPS_SCRATCH_H
#define CAIRN_OPS_SCRATCH_H

#include "base/status.h"
#include "cairn/tensor.h"
#include "ir/op.h"

/* Zero is its initial state. */
typedef struct cairn_scratch {
    int count;
    cairn_buffer *buffers[CAIRN_MAX_KERNEL_OPERANDS];
} cairn_scratch;

cairn_status cairn_scratch_tensor(cairn_scratch *scratch, cairn_stream *stream, cairn_dtype dtype,
                                  int rank, const int64_t *shape, cairn_tensor *out);

/* Frees the tensors, and passes `status` on. */
cairn_status cairn_scratch_end(cairn_scratch *scratch, cairn_status status);

#endif
