#include "stream/stream.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/process.h"
#include "stream/generator.h"
#include "stream/queue.h"
#include "stream/runtime.h"

static pthread_mutex_t streams_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(cairn_stream *) streams; /* only grows, so it may be walked with no lock */
static _Atomic(cairn_stream *) default_streams[CAIRN_MAX_DEVICES];

static cairn_queue *queue_to_share(int device) {
    if (cairn_runtime_settings()->per_stream_queue)
        return NULL;
    const cairn_stream *stream = atomic_load(&streams);
    while (stream && stream->device != device)
        stream = stream->next;
    return stream ? stream->queue : NULL;
}

static cairn_status add_stream(int device, cairn_stream **out) {
    cairn_stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return CAIRN_NO_HEAP("a stream");
    stream->next = atomic_load(&streams);
    stream->device = device;
    stream->queue = queue_to_share(device);
    stream->owns_queue = !stream->queue;
    cairn_status status = cairn_pool_create(device, CAIRN_POOL_TENSORS, &stream->pool);
    if (status == CAIRN_OK && stream->owns_queue)
        status = cairn_queue_create(device, &stream->queue);
    if (status != CAIRN_OK) {
        free(stream);
        return status;
    }
    pthread_mutex_init(&stream->error_lock, NULL);
    atomic_store(&streams, stream);
    *out = stream;
    return CAIRN_OK;
}

static cairn_status open_stream(int device, cairn_stream **out) {
    cairn_stream *stream = atomic_load(&streams);
    while (stream && (stream->device != device || atomic_load(&stream->in_use)))
        stream = stream->next;
    if (!stream)
        CAIRN_TRY(add_stream(device, &stream));
    atomic_store(&stream->waits_for_device, true);
    atomic_store(&stream->in_use, true);
    *out = stream;
    return CAIRN_OK;
}

static cairn_status check_device(int device) {
    CAIRN_TRY(cairn_runtime_start());
    return cairn_check_device(device);
}

cairn_status cairn_device_stream_create(int device, cairn_stream **out) {
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(check_device(device));
    pthread_mutex_lock(&streams_lock);
    cairn_status status = open_stream(device, out);
    pthread_mutex_unlock(&streams_lock);
    return status;
}

cairn_status cairn_stream_create(cairn_stream **out) {
    return cairn_device_stream_create(0, out);
}

cairn_status cairn_device_default_stream(int device, cairn_stream **out) {
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(check_device(device));
    cairn_stream *stream = atomic_load(&default_streams[device]);
    cairn_status status = CAIRN_OK;
    if (!stream) {
        pthread_mutex_lock(&streams_lock);
        stream = atomic_load(&default_streams[device]);
        if (!stream)
            status = open_stream(device, &stream);
        atomic_store(&default_streams[device], stream);
        pthread_mutex_unlock(&streams_lock);
    }
    *out = stream;
    return status;
}

cairn_status cairn_default_stream(cairn_stream **out) {
    return cairn_device_default_stream(0, out);
}

bool cairn_stream_is_default(const cairn_stream *stream) {
    return stream == atomic_load(&default_streams[stream->device]);
}

cairn_status cairn_stream_destroy(cairn_stream *stream) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE(!cairn_stream_is_default(stream), "the default stream cannot be destroyed");
    CAIRN_TRY(cairn_refuse_under_capture(stream, "destroy a stream"));
    CAIRN_TRY(cairn_queue_finish(stream->queue, atomic_load(&stream->last_ticket)));
    cairn_status status = cairn_stream_take_error(stream);
    atomic_store(&stream->in_use, false);
    return status;
}

cairn_status cairn_stream_check(const cairn_stream *stream) {
    CAIRN_REQUIRE(stream, "the stream is NULL");
    CAIRN_REQUIRE(atomic_load_explicit(&stream->in_use, memory_order_relaxed),
                  "the stream has been destroyed");
    return cairn_check_may_wait();
}

cairn_status cairn_refuse_under_capture(cairn_stream *stream, const char *deed) {
    if (cairn_stream_is_capturing(stream))
        return CAIRN_FAIL(CAIRN_BAD_STATE,
                          "Cannot %s during NPU graph capture: the stream is capturing, and its "
                          "work runs only when the graph is replayed",
                          deed);
    return CAIRN_OK;
}

static void keep(cairn_stream *stream, cairn_status status, bool is_notice) {
    pthread_mutex_lock(&stream->error_lock);
    if (atomic_load(&stream->error) == CAIRN_OK || (stream->is_notice && !is_notice)) {
        snprintf(stream->message, sizeof stream->message, "%s", cairn_last_error());
        stream->is_notice = is_notice;
        atomic_store(&stream->error, status);
    }
    pthread_mutex_unlock(&stream->error_lock);
}

void cairn_stream_keep_error(cairn_stream *stream, cairn_status status) {
    keep(stream, status, false);
}

void cairn_stream_keep_notice(cairn_stream *stream, cairn_status status) {
    keep(stream, status, true);
}

void cairn_stream_drop_notice(cairn_stream *stream) {
    pthread_mutex_lock(&stream->error_lock);
    if (stream->is_notice)
        atomic_store(&stream->error, CAIRN_OK);
    pthread_mutex_unlock(&stream->error_lock);
}

static cairn_status take(cairn_stream *stream, bool notices_too) {
    if (atomic_load(&stream->error) == CAIRN_OK)
        return CAIRN_OK;
    pthread_mutex_lock(&stream->error_lock);
    cairn_status status =
        notices_too || !stream->is_notice ? atomic_exchange(&stream->error, CAIRN_OK) : CAIRN_OK;
    if (status != CAIRN_OK)
        cairn_set_error("%s. That op was queued by an earlier call; set ASCEND_LAUNCH_BLOCKING=1 "
                        "to get its error from that call",
                        stream->message);
    pthread_mutex_unlock(&stream->error_lock);
    return status;
}

cairn_status cairn_stream_take_error(cairn_stream *stream) {
    return take(stream, true);
}

cairn_status cairn_stream_take_failure(cairn_stream *stream) {
    return take(stream, false);
}

cairn_status cairn_stream_wait_device(cairn_stream *stream) {
    CAIRN_TRY(cairn_stream_check(stream));
    atomic_store(&stream->waits_for_device, true);
    return CAIRN_OK;
}

cairn_status cairn_stream_settle(cairn_stream *stream) {
    if (!atomic_load(&stream->waits_for_device))
        return CAIRN_OK;
    for (cairn_timeline *other = cairn_timelines(); other; other = other->next)
        CAIRN_TRY(cairn_queue_wait(stream, other, atomic_load(&other->issued),
                                   cairn_runtime_queue_mode()));
    atomic_store(&stream->waits_for_device, false);
    return CAIRN_OK;
}

cairn_status cairn_stream_submit(cairn_stream *stream, cairn_op *op, cairn_generator *generator) {
    cairn_recording *recording = cairn_recording_lock(stream);
    if (recording)
        return cairn_recording_unlock(cairn_recording_add(recording, stream, op, generator));
    CAIRN_TRY(cairn_stream_take_failure(stream));
    CAIRN_TRY(cairn_stream_settle(stream));
    int mode = cairn_runtime_queue_mode();
    for (int i = 0; i < op->operand_count; i++) {
        cairn_buffer *buffer = op->operands[i].tensor.buffer;
        if (!buffer)
            continue;
        if (buffer->home == CAIRN_HOME_CALLER)
            mode = 0;
        if (buffer->home == CAIRN_HOME_PINNED)
            CAIRN_TRY(cairn_buffer_record_stream(buffer, stream));
        CAIRN_TRY(cairn_note_unrecorded_use(buffer));
    }
    if (mode == 0)
        CAIRN_TRY(cairn_queue_drain(stream->queue));
    int draws = cairn_op_draw_count(op);
    if (draws > 0)
        CAIRN_TRY(cairn_generator_draw(generator, draws, &op->random));
    return cairn_queue_op(stream, op, mode);
}

cairn_status cairn_stream_synchronize(cairn_stream *stream) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(cairn_refuse_under_capture(stream, "wait for a stream"));
    CAIRN_TRY(cairn_queue_finish(stream->queue, atomic_load(&stream->last_ticket)));
    return cairn_stream_take_error(stream);
}

cairn_status cairn_stream_query(cairn_stream *stream, bool *idle) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(idle);
    CAIRN_TRY(cairn_refuse_under_capture(stream, "query a stream"));
    *idle = cairn_timeline_reached(cairn_queue_timeline(stream->queue),
                                   atomic_load(&stream->last_ticket));
    /* A caller that polls goes on to read the results, just as one that waits does. */
    return *idle ? cairn_stream_take_error(stream) : cairn_queue_check_pause(stream->queue);
}

static bool is_on(const cairn_stream *stream, int device) {
    return device == CAIRN_ALL_DEVICES || stream->device == device;
}

cairn_status cairn_device_synchronize(int device) {
    CAIRN_TRY(cairn_check_may_wait());
    CAIRN_TRY(device == CAIRN_ALL_DEVICES ? CAIRN_OK : check_device(device));
    CAIRN_TRY(cairn_check_may_synchronize());
    for (cairn_stream *stream = atomic_load(&streams); stream; stream = stream->next)
        if (is_on(stream, device))
            CAIRN_TRY(cairn_queue_finish(stream->queue, atomic_load(&stream->last_ticket)));
    for (cairn_stream *stream = atomic_load(&streams); stream; stream = stream->next)
        if (is_on(stream, device))
            CAIRN_TRY(cairn_stream_take_error(stream));
    return CAIRN_OK;
}

cairn_status cairn_synchronize(void) {
    return cairn_device_synchronize(CAIRN_ALL_DEVICES);
}

cairn_status cairn_while_queues_rest(cairn_status (*change)(void)) {
    cairn_status status = CAIRN_OK;
    pthread_mutex_lock(&streams_lock);
    const cairn_stream *first = atomic_load(&streams);
    const cairn_stream *end = first;
    for (; end && status == CAIRN_OK; end = end->next)
        status = end->owns_queue ? cairn_queue_rest(end->queue) : CAIRN_OK;
    if (status == CAIRN_OK)
        status = change();
    for (const cairn_stream *stream = first; stream != end; stream = stream->next)
        if (stream->owns_queue)
            cairn_queue_resume(stream->queue);
    pthread_mutex_unlock(&streams_lock);
    return status;
}

cairn_status cairn_buffer_allocate(cairn_stream *stream, size_t size, cairn_buffer **out) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(out);
    const cairn_recording *recording = cairn_recording_lock(stream);
    if (!recording)
        return cairn_pool_allocate(stream->pool, size, out);
    /* Waiting here would keep the recorder's lock from every other thread. */
    cairn_status status = cairn_pool_allocate_at_once(recording->pool, size, out);
    if (status == CAIRN_OK)
        atomic_store(&(*out)->made_in, recording->number);
    return cairn_recording_unlock(status);
}

cairn_status cairn_buffer_record_stream(cairn_buffer *buffer, cairn_stream *stream) {
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_REQUIRE_POINTER(buffer);
    return cairn_buffer_note_use(buffer, stream->pool, cairn_queue_timeline(stream->queue));
}
