/* One op as a task. */
#ifndef CAIRN_STREAM_OP_TASK_H
#define CAIRN_STREAM_OP_TASK_H

#include "ir/op.h"
#include "stream/stream.h"

/* Adds a copy of the op to the stream's queue, as queue mode `mode` does. Its outputs end up valid
 * or marked invalid. */
cairn_status cairn_queue_op(cairn_stream *stream, const cairn_op *op, int mode);

/* Runs a short op here, if the queue is idle and all is well. False leaves it to be queued. */
bool cairn_try_running_short(cairn_stream *stream, const cairn_op *op, int64_t points);

#endif
