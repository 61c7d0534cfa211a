/* A user's own spans in the timeline. This header is not installed, and anything in it may
 * change. */
#ifndef CAIRN_PRIVATE_RANGES_H
#define CAIRN_PRIVATE_RANGES_H

#include "cairn/stream.h"

CAIRN_BEGIN_DECLS

typedef struct cairn_range cairn_range;

/* Gives NULL if no profile is open. With a stream that is not being captured, the work that is
 * queued there until the range ends gets a span too. The stream must outlive the range. */
CAIRN_API cairn_status cairn_range_begin(const char *name, cairn_stream *stream, cairn_range **out);

/* Writes the span on this thread's track, and ends the range even if it fails. Accepts NULL. */
CAIRN_API cairn_status cairn_range_end(cairn_range *range);

CAIRN_END_DECLS
#endif
