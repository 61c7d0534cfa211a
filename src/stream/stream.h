/* Streams, as the rest of the library sees them. */
#ifndef CAIRN_STREAM_STREAM_H
#define CAIRN_STREAM_STREAM_H

#include <pthread.h>

#include "cairn/random.h"
#include "ir/op.h"
#include "memory/allocator.h"

/* Never freed: a destroyed stream is kept for the next cairn_stream_create, with its pool. So
 * events, tasks and blocks may point at one for as long as they like. */
struct cairn_stream {
    struct cairn_queue *queue;
    cairn_pool *pool;
    int device;
    bool owns_queue; /* it was the first to use it */
    atomic_bool in_use;
    atomic_bool waits_for_device;                /* before its next op */
    _Atomic uint64_t last_ticket;                /* on its queue's timeline */
    _Atomic(struct cairn_recording *) recording; /* set under the recorder's lock */
    struct cairn_stream *next;

    /* The first error since the last was reported. The lock guards the message. */
    _Atomic cairn_status error;
    bool is_notice;
    pthread_mutex_t error_lock;
    char message[CAIRN_MESSAGE_SIZE];
};

/* Fails for a stream that is NULL or destroyed, and wherever the runtime cannot be used. */
cairn_status cairn_stream_check(const cairn_stream *stream);

bool cairn_stream_is_default(const cairn_stream *stream);

/* Fails if the stream is being captured. `deed` finishes "Cannot ... during capture". */
cairn_status cairn_refuse_under_capture(cairn_stream *stream, const char *deed);

/* Keeps `status`, with this thread's message, for the stream's next launch or wait. */
void cairn_stream_keep_error(cairn_stream *stream, cairn_status status);

/* The same for trouble that lost nothing. Only a wait reports it, so that it cannot stop a program
 * half way through launching a step. An error takes its place. */
void cairn_stream_keep_notice(cairn_stream *stream, cairn_status status);
void cairn_stream_drop_notice(cairn_stream *stream);

/* The first is for a wait. The second is for a launch, and leaves a notice where it is. */
cairn_status cairn_stream_take_error(cairn_stream *stream);
cairn_status cairn_stream_take_failure(cairn_stream *stream);

/* Makes good a wait for the device that the stream owes before its next op. */
cairn_status cairn_stream_settle(cairn_stream *stream);

/* Calls `change` while no queue has a task, or can take one. */
cairn_status cairn_while_queues_rest(cairn_status (*change)(void));

/* Queues a copy of a valid op behind the stream's earlier work; the caller may free its buffers at
 * once. An op that draws random numbers gets its key from `generator`. Blocks while the ring is
 * full. On failure nothing was queued; an op that ran on this thread returns its own failure.
 * While the stream is being recorded, the op is added to the recording instead. */
cairn_status cairn_stream_submit(cairn_stream *stream, cairn_op *op, cairn_generator *generator);

#endif
