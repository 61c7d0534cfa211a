/* An external event is set and cleared when a stream's work is queued up to that action, and not
 * when it runs. A wait that finds it set is then an ordinary wait for queued work. */
#ifndef CAIRN_STREAM_EXTERNAL_EVENT_H
#define CAIRN_STREAM_EXTERNAL_EVENT_H

#include "cairn/private_updates.h"
#include "stream/stream.h"

struct cairn_external_event {
    atomic_int holds;
    atomic_int recorders; /* of those holds, the ones that may yet record it */

    /* Its record, which changes under the backlogs' lock. `stream` is NULL while it is clear, and
     * is set last. */
    _Atomic(cairn_stream *) stream;
    uint64_t ticket;

    cairn_vector_clock order, captured_order; /* under the sanitizer's lock */
};

typedef struct cairn_event_step {
    cairn_external_event *event;
    cairn_event_action action;
} cairn_event_step;

cairn_event_step cairn_event_step_hold(cairn_external_event *event, cairn_event_action action);

/* It takes the backlogs' lock, unless this thread has that. */
void cairn_event_step_drop(cairn_event_step step);

/* With the backlogs' lock. False for a wait that must go on. */
bool cairn_event_step_advance(cairn_event_step step, cairn_stream *stream);

/* Puts the action behind the stream's earlier work. */
cairn_status cairn_queue_event_action(cairn_stream *stream, cairn_event_action action,
                                      cairn_external_event *event);

#endif
