/* The one point that every op passes, on its way to a queue or to a capture. */
#ifndef CAIRN_RUNTIME_SUBMIT_H
#define CAIRN_RUNTIME_SUBMIT_H

#include "cairn/random.h"
#include "ir/opcode.h"
#include "stream/stream.h"

/* Queues a copy of a valid op behind the stream's earlier work; the caller may free its buffers at
 * once. An op that draws random numbers gets its key from `generator`. Blocks while the ring is
 * full. On failure nothing was queued; an op that ran on this thread returns its own failure.
 * While the stream is being recorded, the op is added to the capture instead. */
cairn_status cairn_stream_submit(cairn_stream *stream, cairn_op *op, cairn_generator *generator);

/* Runs the op here if it is a short kernel, which needs no validation, and nothing comes before it.
 * False leaves it to be submitted, as the sanitizer needs every op to be. */
bool cairn_run_if_short(cairn_stream *stream, const cairn_op *op);

#endif
