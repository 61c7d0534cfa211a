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

cairn_status cairn_sanitize_op(cairn_stream *stream, const cairn_op *op);

/* The uses of every recorded op, but for those of temporaries. The bindings have been checked. */
cairn_status cairn_sanitize_replay(cairn_stream *stream, const cairn_capture *capture,
                                   const cairn_binding *bindings);

#endif
