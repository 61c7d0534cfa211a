/* Ops and time stamps that are launched on a held stream. */
#ifndef CAIRN_STREAM_DEFERRED_OP_H
#define CAIRN_STREAM_DEFERRED_OP_H

#include "ir/op.h"
#include "stream/markers.h"
#include "stream/stream.h"

/* Adds a copy of the op to the stream's backlog. It keeps its buffers' memory until it is queued,
 * as nothing outside the ring is waited for before memory is reused. None may be the caller's. */
cairn_status cairn_defer_op(cairn_stream *stream, const cairn_op *op);

/* It takes a hold of its own on the stamp. */
cairn_status cairn_defer_stamp(cairn_stream *stream, cairn_stamp *stamp);

#endif
