/* What the PyTorch adapter asks about a trace that is still open. This header is not installed,
 * and anything in it may change. */
#ifndef CAIRN_PRIVATE_TRACE_H
#define CAIRN_PRIVATE_TRACE_H

#include "cairn/graph.h"

CAIRN_BEGIN_DECLS

typedef struct cairn_buffer_use {
    cairn_buffer *buffer;
    bool is_new; /* it was allocated during the trace */
    bool is_written;
} cairn_buffer_use;

/* The buffers that the ops recorded so far use, without those that have been freed. The caller
 * ends the list with free(). */
CAIRN_API cairn_status cairn_trace_list_uses(cairn_stream *stream, cairn_buffer_use **out,
                                             int *out_count);

CAIRN_END_DECLS
#endif
