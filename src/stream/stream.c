#include "stream/stream.h"

#include <stdlib.h>

#include "base/process.h"
#include "stream/markers.h"
#include "stream/startup.h"

static pthread_mutex_t streams_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(cairn_stream *) streams;
static _Atomic(cairn_stream *) default_streams[CAIRN_MAX_DEVICES];

cairn_stream *cairn_streams(void) {
    return atomic_load(&streams);
}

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
    stream->device = stream->strand.device = stream->captured_strand.device = device;
    stream->strand.stream = stream->captured_strand.stream = stream;
    stream->queue = queue_to_share(device);
    stream->owns_queue = !stream->queue;
    cairn_status status = cairn_pool_create(device, CAIRN_POOL_TENSORS, &stream->pool);
    if (status == CAIRN_OK && stream->owns_queue)
        status = cairn_queue_create(device, &stream->queue);
    if (status != CAIRN_OK) {
        free(stream);
        return status;
    }
    cairn_pool_label(stream->pool, stream, 0);
    pthread_mutex_init(&stream->client.errors.lock, NULL);
    atomic_store(&streams, stream);
    *out = stream;
    return CAIRN_OK;
}

void cairn_stream_set_id(cairn_stream *stream, int64_t id) {
    atomic_store_explicit(&stream->strand.id, id, memory_order_relaxed);
    atomic_store_explicit(&stream->captured_strand.id, id, memory_order_relaxed);
}

static cairn_status open_stream(int device, int64_t id, cairn_stream **out) {
    cairn_stream *stream = atomic_load(&streams);
    while (stream && (stream->device != device || atomic_load(&stream->in_use)))
        stream = stream->next;
    if (!stream)
        CAIRN_TRY(add_stream(device, &stream));
    cairn_stream_set_id(stream, id);
    atomic_store(&stream->waits_for_device, true);
    atomic_store(&stream->in_use, true);
    *out = stream;
    return CAIRN_OK;
}

cairn_status cairn_device_stream_create(int device, cairn_stream **out) {
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(cairn_start_device(device));
    pthread_mutex_lock(&streams_lock);
    cairn_status status = open_stream(device, CAIRN_NO_ID, out);
    pthread_mutex_unlock(&streams_lock);
    return status;
}

cairn_status cairn_stream_create(cairn_stream **out) {
    return cairn_device_stream_create(0, out);
}

cairn_status cairn_device_default_stream(int device, cairn_stream **out) {
    CAIRN_REQUIRE_POINTER(out);
    CAIRN_TRY(cairn_start_device(device));
    cairn_stream *stream = atomic_load(&default_streams[device]);
    cairn_status status = CAIRN_OK;
    if (!stream) {
        pthread_mutex_lock(&streams_lock);
        stream = atomic_load(&default_streams[device]);
        if (!stream)
            status = open_stream(device, 0, &stream);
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

cairn_status cairn_stream_check(const cairn_stream *stream) {
    CAIRN_REQUIRE(stream, "the stream is NULL");
    CAIRN_REQUIRE(atomic_load_explicit(&stream->in_use, memory_order_relaxed),
                  "the stream has been destroyed");
    return cairn_check_may_wait();
}

cairn_status cairn_stream_wait_device(cairn_stream *stream) {
    CAIRN_TRY(cairn_stream_check(stream));
    atomic_store(&stream->waits_for_device, true);
    return CAIRN_OK;
}

cairn_status cairn_stream_catch_up(cairn_stream *stream) {
    CAIRN_TRY(cairn_backlog_await(&stream->backlog));
    if (!atomic_load(&stream->waits_for_device))
        return CAIRN_OK;
    for (cairn_timeline *other = cairn_timelines(); other; other = other->next)
        CAIRN_TRY(cairn_queue_wait(stream->queue, &stream->client,
                                   (cairn_point){other, atomic_load(&other->issued)},
                                   cairn_runtime_queue_mode()));
    atomic_store(&stream->waits_for_device, false);
    return CAIRN_OK;
}

cairn_status cairn_while_queues_rest(cairn_status (*change)(void *), void *context) {
    cairn_status status = CAIRN_OK;
    pthread_mutex_lock(&streams_lock);
    const cairn_stream *first = atomic_load(&streams);
    const cairn_stream *end = first;
    for (; end && status == CAIRN_OK; end = end->next) {
        if (!end->owns_queue)
            continue;
        cairn_queue_lock(end->queue);
        status = cairn_queue_drain_locked(end->queue);
    }
    if (status == CAIRN_OK)
        status = change(context);
    for (const cairn_stream *stream = first; stream != end; stream = stream->next)
        if (stream->owns_queue)
            cairn_queue_unlock(stream->queue);
    pthread_mutex_unlock(&streams_lock);
    return status;
}
