/* Streams order work, and events mark a point in a stream.
 *
 * When a queued op fails, its stream's next launch or wait returns that error, once. What the op
 * would have written is invalid, as is anything computed from it, until it is overwritten. All
 * other work runs.
 *
 * Work that needs a memory tier which is down pauses instead, as cairn/placement.h describes. */
#ifndef CAIRN_STREAM_H
#define CAIRN_STREAM_H

#include <stdbool.h>

#include "cairn/status.h"

CAIRN_BEGIN_DECLS

typedef struct cairn_stream cairn_stream;
typedef struct cairn_event cairn_event;

/* The stream that always exists. The first call that needs the runtime reads the settings. */
CAIRN_API cairn_status cairn_default_stream(cairn_stream **out);

/* The new stream's first op waits for all work that is on the device by then. */
CAIRN_API cairn_status cairn_stream_create(cairn_stream **out);

/* Those two are for device 0. ASCEND_RT_VISIBLE_DEVICES may ask for more devices, each with its own
 * streams, queue and memory figures. They share the cores and the address space, so any stream may
 * use any buffer. The count follows that setting until the runtime starts, and does not start it.
 */
enum { CAIRN_MAX_DEVICES = 16, CAIRN_ALL_DEVICES = -1 };
CAIRN_API cairn_status cairn_device_count(int *count);
CAIRN_API cairn_status cairn_device_default_stream(int device, cairn_stream **out);
CAIRN_API cairn_status cairn_device_stream_create(int device, cairn_stream **out);

/* Waits as cairn_stream_synchronize does, then ends the stream even if that reports a failed op.
 * Buffers allocated on the stream stay usable. */
CAIRN_API cairn_status cairn_stream_destroy(cairn_stream *stream);

/* Waits for the work queued so far. The waiting thread may run some of it. */
CAIRN_API cairn_status cairn_stream_synchronize(cairn_stream *stream);
CAIRN_API cairn_status cairn_stream_query(cairn_stream *stream, bool *idle);

/* Later work on `stream` waits for the event's latest record. With none, this does nothing. */
CAIRN_API cairn_status cairn_stream_wait_event(cairn_stream *stream, cairn_event *event);

/* Waits for every stream, and returns the first error that any of them holds. */
CAIRN_API cairn_status cairn_synchronize(void);
CAIRN_API cairn_status cairn_device_synchronize(int device);

CAIRN_API cairn_status cairn_event_create(bool timed, cairn_event **out);

/* Allowed while the event is still pending. Accepts NULL. */
CAIRN_API void cairn_event_destroy(cairn_event *event);

/* Marks the work queued on `stream` so far, in place of any earlier record. */
CAIRN_API cairn_status cairn_event_record(cairn_event *event, cairn_stream *stream);

/* An event that was never recorded counts as done. */
CAIRN_API cairn_status cairn_event_query(cairn_event *event, bool *done);
CAIRN_API cairn_status cairn_event_synchronize(cairn_event *event);

/* Both events must be timed, recorded and done. */
CAIRN_API cairn_status cairn_event_elapsed(cairn_event *start, cairn_event *end,
                                           double *milliseconds);

CAIRN_END_DECLS
#endif
