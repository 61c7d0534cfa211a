#include "ops/scratch.h"

cairn_status cairn_scratch_tensor(cairn_scratch *scratch, cairn_stream *stream, cairn_dtype dtype,
                                  int rank, const int64_t *shape, cairn_tensor *out) {
    CAIRN_TRY(cairn_tensor_allocate(stream, dtype, rank, shape, out));
    scratch->buffers[scratch->count++] = out->buffer;
    return CAIRN_OK;
}

cairn_status cairn_scratch_end(cairn_scratch *scratch, cairn_status status) {
    while (scratch->count > 0)
        cairn_buffer_free(scratch->buffers[--scratch->count]);
    return status;
}
