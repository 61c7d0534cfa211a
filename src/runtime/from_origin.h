/* Giving a tensor an origin's bytes. */
#ifndef CAIRN_RUNTIME_FROM_ORIGIN_H
#define CAIRN_RUNTIME_FROM_ORIGIN_H

#include "cairn/tensor.h"
#include "memory/pager/backings.h"

/* Overwrites a contiguous tensor of device memory with the origin's bytes from `offset` on. It
 * waits for the stream. Under a RAM budget the bytes are read only when they are needed, and the
 * tensor takes its own references to the origin. With none they are read now. */
cairn_status cairn_fill_from_origin(cairn_stream *stream, const cairn_tensor *out,
                                    cairn_origin *origin, int64_t offset);

/* Waits for the stream, and reports its errors. */
cairn_status cairn_await_overwrite(cairn_stream *stream, cairn_buffer *buffer);

/* After that wait, cairn_back_with_runs for runs that cover just the tensor. */
cairn_status cairn_overwrite_with_runs(const cairn_tensor *out, const cairn_run_list *runs);

#endif
