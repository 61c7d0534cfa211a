/* An event is a ticket on a stream's timeline, so each record stands by itself: waiting on one is
 * not disturbed by the next. Only a timed event adds a task. Under capture it is a
 * reading of the stream's clock instead, and once that capture has ended it counts as done. On a
 * held stream it has no ticket yet, and an external event stands in for it until it has. */
#include <stdlib.h>

#include "base/process.h"
#include "graph/recorder.h"
#include "graph/sanitizing.h"
#include "stream/deferred_op.h"
#include "stream/external_event.h"
#include "stream/markers.h"
#include "stream/startup.h"

typedef struct record {
    cairn_stream *stream; /* NULL until the first record */
    uint64_t ticket;
    uint64_t capture; /* 0 unless it was recorded under capture, when it has no stream */
    bool is_held;     /* it has no ticket yet */
} record;

struct cairn_event {
    pthread_mutex_t lock;
    bool timed;
    record latest;
    cairn_stamp *stamp;
    cairn_clock clock;         /* under the captures' lock */
    cairn_vector_clock order;  /* under the sanitizer's */
    cairn_event_step stand_in; /* with no event, unless `latest` was on a held stream */
};

cairn_status cairn_event_create(bool timed, cairn_event **out) {
    CAIRN_REQUIRE_POINTER(out);
    cairn_event *event = calloc(1, sizeof *event);
    if (!event)
        return CAIRN_NO_HEAP("an event");
    pthread_mutex_init(&event->lock, NULL);
    event->timed = timed;
    *out = event;
    return CAIRN_OK;
}

static void drop_stand_in(cairn_event *event) {
    if (event->stand_in.event)
        cairn_event_step_drop(event->stand_in);
    event->stand_in.event = NULL;
}

void cairn_event_destroy(cairn_event *event) {
    if (!event)
        return;
    drop_stand_in(event);
    cairn_stamp_drop(event->stamp);
    cairn_vector_clock_clear(&event->order);
    pthread_mutex_destroy(&event->lock);
    free(event);
}

static void set_latest(cairn_event *event, record latest, cairn_stamp *stamp) {
    pthread_mutex_lock(&event->lock);
    cairn_stamp_drop(event->stamp);
    event->stamp = stamp;
    event->latest = latest;
    drop_stand_in(event);
    pthread_mutex_unlock(&event->lock);
}

static cairn_status record_when_released(cairn_event *event, cairn_stream *stream,
                                         cairn_stamp *stamp) {
    CAIRN_TRY(stamp ? cairn_defer_stamp(stream, stamp) : CAIRN_OK);
    cairn_external_event *stand_in = NULL;
    CAIRN_TRY(cairn_external_event_create(&stand_in));
    cairn_status status = cairn_queue_event_action(stream, CAIRN_EVENT_RECORD, stand_in);
    if (status == CAIRN_OK) {
        pthread_mutex_lock(&event->lock);
        cairn_stamp_drop(event->stamp);
        event->stamp = stamp;
        drop_stand_in(event);
        event->stand_in = cairn_event_step_hold(stand_in, CAIRN_EVENT_WAIT);
        event->latest = (record){.stream = stream, .is_held = true};
        pthread_mutex_unlock(&event->lock);
    }
    cairn_external_event_destroy(stand_in);
    return status;
}

/* After success the event has the stamp, which is NULL unless it is timed. */
static cairn_status record_with(cairn_event *event, cairn_stream *stream, cairn_stamp *stamp) {
    if (cairn_backlog_holds(&stream->backlog))
        return record_when_released(event, stream, stamp);
    if (stamp) {
        CAIRN_TRY(cairn_stream_catch_up(stream));
        CAIRN_TRY(
            cairn_queue_stamp(stream->queue, &stream->client, stamp, cairn_runtime_queue_mode()));
    }
    set_latest(event, (record){stream, atomic_load(&stream->client.last_ticket), 0, false}, stamp);
    return CAIRN_OK;
}

static cairn_status record_on(cairn_event *event, cairn_stream *stream) {
    cairn_capture *capture = cairn_recording_lock(stream);
    if (capture) {
        event->clock = *cairn_recording_clock(capture, stream);
        set_latest(event, (record){.capture = capture->number}, NULL);
        return cairn_captures_unlock(CAIRN_OK);
    }
    cairn_stamp *stamp = NULL;
    if (event->timed) {
        stamp = malloc(sizeof *stamp);
        if (!stamp)
            return CAIRN_NO_HEAP("an event's time");
        *stamp = (cairn_stamp){.holds = 1};
    }
    const cairn_status status = record_with(event, stream, stamp);
    if (status != CAIRN_OK)
        cairn_stamp_drop(stamp);
    return status;
}

cairn_status cairn_event_record(cairn_event *event, cairn_stream *stream) {
    CAIRN_REQUIRE_POINTER(event);
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(record_on(event, stream));
    if (cairn_is_sanitizing())
        cairn_order_record(&event->order, cairn_strand_of(stream));
    return CAIRN_OK;
}

/* Takes the event's lock, and gives a held record its ticket if it now has one. */
static void lock_latest(cairn_event *event) {
    pthread_mutex_lock(&event->lock);
    if (event->latest.is_held && event->stand_in.event->stream) {
        event->latest.ticket = event->stand_in.event->ticket;
        event->latest.is_held = false;
        if (cairn_is_sanitizing())
            cairn_order_merge(&event->order, &event->stand_in.event->order);
    }
}

static cairn_status latest_record(cairn_event *event, record *out) {
    CAIRN_REQUIRE(event, "the event is NULL");
    CAIRN_TRY(cairn_check_may_wait());
    lock_latest(event);
    *out = event->latest;
    pthread_mutex_unlock(&event->lock);
    return CAIRN_OK;
}

/* The record of an event that is to be waited for on the host. */
static cairn_status awaitable_record(cairn_event *event, record *out) {
    CAIRN_TRY(latest_record(event, out));
    const cairn_capture *capture = cairn_capture_lock_numbered(out->capture);
    if (!capture)
        return CAIRN_OK;
    return cairn_captures_unlock(cairn_records_streams(capture)
                                     ? cairn_refuse_under_capture(capture->recorder->members[0],
                                                                  "wait for or query an event")
                                     : CAIRN_OK);
}

bool cairn_event_is_captured(cairn_event *event) {
    record point;
    const cairn_capture *capture = latest_record(event, &point) == CAIRN_OK
                                       ? cairn_capture_lock_numbered(point.capture)
                                       : NULL;
    bool is_captured = capture && cairn_records_streams(capture);
    if (capture)
        cairn_captures_unlock(CAIRN_OK);
    return is_captured;
}

static bool is_done(record point) {
    return !point.stream ||
           (!point.is_held &&
            cairn_timeline_reached(cairn_queue_timeline(point.stream->queue), point.ticket));
}

cairn_status cairn_event_query(cairn_event *event, bool *done) {
    record point;
    CAIRN_REQUIRE_POINTER(done);
    CAIRN_TRY(awaitable_record(event, &point));
    *done = is_done(point);
    if (!point.stream)
        return CAIRN_OK;
    if (cairn_is_sanitizing() && *done)
        cairn_order_host_after(&event->order);
    return *done ? cairn_take_error_or_notice(&point.stream->client.errors)
                 : cairn_queue_check_pause(point.stream->queue);
}

cairn_status cairn_event_synchronize(cairn_event *event) {
    record point;
    CAIRN_TRY(awaitable_record(event, &point));
    while (point.is_held) {
        const cairn_status status = cairn_backlog_await(&point.stream->backlog);
        CAIRN_TRY(awaitable_record(event, &point));
        CAIRN_TRY(point.is_held ? status : CAIRN_OK);
    }
    if (!point.stream)
        return CAIRN_OK;
    CAIRN_TRY(cairn_queue_finish(point.stream->queue, point.ticket));
    if (cairn_is_sanitizing())
        cairn_order_host_after(&event->order);
    return cairn_take_error_or_notice(&point.stream->client.errors);
}

static cairn_status wait_for_stand_in(cairn_stream *stream, cairn_event *event) {
    pthread_mutex_lock(&event->lock);
    const cairn_event_step own = event->stand_in;
    if (own.event)
        cairn_event_step_hold(own.event, own.action);
    pthread_mutex_unlock(&event->lock);
    if (!own.event) /* another thread has just recorded it again */
        return CAIRN_OK;
    const cairn_status status = cairn_queue_event_action(stream, own.action, own.event);
    cairn_event_step_drop(own);
    return status;
}

static cairn_status wait_for_record(cairn_stream *stream, cairn_event *event) {
    record point;
    CAIRN_TRY(cairn_stream_check(stream));
    CAIRN_TRY(latest_record(event, &point));
    cairn_capture *capture = cairn_capture_lock_numbered(point.capture);
    if (capture)
        return cairn_captures_unlock(cairn_records_streams(capture)
                                         ? cairn_recording_join(capture, stream, &event->clock)
                                         : CAIRN_OK);
    /* The end of a capture waits for all earlier work. */
    if (!point.stream || point.stream == stream || cairn_stream_is_capturing(stream))
        return CAIRN_OK;
    if (point.is_held)
        return wait_for_stand_in(stream, event);
    return cairn_queue_wait(stream->queue, &stream->client,
                            (cairn_point){cairn_queue_timeline(point.stream->queue), point.ticket},
                            cairn_runtime_queue_mode());
}

/* The wait may make the stream part of a capture, and so decides which strand it is. */
cairn_status cairn_stream_wait_event(cairn_stream *stream, cairn_event *event) {
    CAIRN_TRY(wait_for_record(stream, event));
    if (cairn_is_sanitizing())
        cairn_order_wait(cairn_strand_of(stream), &event->order);
    return CAIRN_OK;
}

static cairn_status time_of(cairn_event *event, int64_t *nanoseconds) {
    CAIRN_REQUIRE(event, "the event is NULL");
    CAIRN_REQUIRE(event->timed, "both events must be created with timing enabled");
    CAIRN_TRY(cairn_refuse_forked_child());
    lock_latest(event);
    bool known = event->stamp && is_done(event->latest);
    bool captured = event->latest.capture != 0;
    *nanoseconds = known ? event->stamp->nanoseconds : 0;
    pthread_mutex_unlock(&event->lock);
    if (captured)
        return CAIRN_FAIL(CAIRN_BAD_STATE, "an event that was recorded under capture has no time");
    if (!known)
        return CAIRN_FAIL(CAIRN_BAD_STATE,
                          "both events must be recorded and done; synchronize them first");
    return CAIRN_OK;
}

cairn_status cairn_event_elapsed(cairn_event *start, cairn_event *end, double *milliseconds) {
    int64_t began = 0;
    int64_t ended = 0;
    CAIRN_REQUIRE_POINTER(milliseconds);
    CAIRN_TRY(time_of(start, &began));
    CAIRN_TRY(time_of(end, &ended));
    *milliseconds = (double)(ended - began) * 1e-6;
    return CAIRN_OK;
}
