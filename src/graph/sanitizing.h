/* Streams, captures and replays, as the sanitizer sees them. Call these only while it is on, and
 * without the captures' lock. */
#ifndef CAIRN_GRAPH_SANITIZING_H
#define CAIRN_GRAPH_SANITIZING_H

#include "graph/capture.h"
#include "sanitizer/sanitizer.h"
#include "stream/stream.h"

/* Where the work that this thread gives the stream is ordered. NULL while the thread traces, since
 * a trace runs in one order, on whichever stream calls it. */
cairn_strand *cairn_strand_of(cairn_stream *stream);

/* For work that is not recorded. If the stream is held, this first waits for its release. */
cairn_status cairn_sanitize_on(cairn_stream *stream, const cairn_submission *call);

/* An op on a held stream is checked when that is released, and any report becomes the stream's
 * error. Only then is it known what the op follows. */
cairn_status cairn_sanitize_op(cairn_stream *stream, const cairn_op *op);

/* The uses of every recorded op, but for those of temporaries. The bindings have been checked.
 * `site` is NULL, or that of the call, for a replay that comes from a backlog. */
cairn_status cairn_sanitize_replay(cairn_stream *stream, const cairn_capture *capture,
                                   const cairn_binding *bindings, const cairn_call_site *site);

#endif
