/* Streams, as the rest of the library sees them. Nothing here knows about capture. */
#ifndef CAIRN_STREAM_STREAM_H
#define CAIRN_STREAM_STREAM_H

#include "sanitizer/order.h"
#include "stream/backlog.h"
#include "stream/queue.h"

/* Never freed: a destroyed stream is kept for the next cairn_stream_create, with its pool. So
 * events, tasks and blocks may point at one for as long as they like. */
struct cairn_stream {
    cairn_queue *queue;
    cairn_pool *pool;
    int device;
    bool owns_queue; /* it was the first to use it */
    atomic_bool in_use;
    atomic_bool waits_for_device;            /* before its next op */
    _Atomic(struct cairn_capture *) capture; /* that records it */
    struct cairn_stream *next;
    cairn_queue_client client;
    cairn_strand strand, captured_strand; /* the sanitizer's */
    cairn_backlog backlog;
};

/* The head of the list of all streams, which only grows and may be walked with no lock. */
cairn_stream *cairn_streams(void);

/* Fails for a stream that is NULL or destroyed, and wherever the runtime cannot be used. */
cairn_status cairn_stream_check(const cairn_stream *stream);

bool cairn_stream_is_default(const cairn_stream *stream);

/* A new stream first waits for the work already on the device; this queues that wait, if it is
 * still to be queued. If the stream is held, it first waits for its release. */
cairn_status cairn_stream_catch_up(cairn_stream *stream);

/* Waits for the stream's work so far, and leaves any error in its slot. */
static inline cairn_status cairn_stream_finish(cairn_stream *stream) {
    CAIRN_TRY(cairn_backlog_await(&stream->backlog));
    return cairn_queue_finish(stream->queue, atomic_load(&stream->client.last_ticket));
}

/* Calls `change` while no queue has a task, or can take one. */
cairn_status cairn_while_queues_rest(cairn_status (*change)(void *), void *context);

#endif
